"""The `runners` and `drain` commands."""

import click
import trio

from ..._nursery import open_service_nursery
from ...client import Client
from ...protocol.fleet import RunnerInfo
from .. import options, values
from ..output import STDERR, Console, print_line
from ..target import Target
from ..views import tables


@click.command()
@options.as_json
@options.target
def runners(target: Target, as_json: bool) -> None:
    """List the runners: connected, draining, away (it may yet come back) or lost.

    \b
    Example:
      compass-runner runners --json
    """
    found = target.ask(lambda client: client.runners())
    print_line(tables.as_json(found) if as_json else tables.runners(found))


@click.command()
@click.argument("runner", type=values.name)
@click.option("--undo", is_flag=True, help="Let it take work again.")
@options.target
def drain(target: Target, runner: str, undo: bool) -> None:
    """Place nothing more on RUNNER, and wait until it is empty.

    Steps and turns run to their end. Sessions are then stopped, and wake on another runner without
    their files. Ctrl-C leaves it closed to new work; run this again to finish.

    \b
    Example:
      compass-runner drain build-1
    """

    async def empty(client: Client) -> None:
        async with open_service_nursery() as nursery:
            nursery.start_soon(_report_progress, client, runner)
            await client.drain(runner)

    if undo:
        target.ask(lambda client: client.undrain(runner))
        print_line(f"{runner} takes work again")
    else:
        target.ask(empty)
        print_line(f"{runner} is empty, and takes no work until `drain --undo {runner}`")


async def _report_progress(client: Client, runner: str) -> None:
    """Say what the drain is waiting for whenever that changes, until cancelled."""
    console, last_line = Console(), ""
    while True:
        for each in await client.runners():
            if each.runner_id == runner and each.sessions and last_line != _waiting_line(each):
                await console.write(STDERR, last_line := _waiting_line(each))
        await trio.sleep(1)


def _waiting_line(info: RunnerInfo) -> str:
    what = f"{info.sessions} session{'s' * (info.sessions != 1)} on {info.runner_id}"
    if info.state == "away":
        return f"waiting for {what}, which is away, until it comes back or is lost\n"
    return f"waiting for {what}: running turns and steps go on to their end\n"
