"""The `status` and `logs` commands."""

import click

from .. import options, values
from ..output import STDOUT, Console, print_line
from ..signals import ShutdownSignals, run_command, run_service
from ..target import Target
from ..views import tables, transcript


@click.command()
@click.argument("session", type=values.name, required=False)
@click.option(
    "--recent",
    type=click.IntRange(0, 10_000),
    default=50,
    show_default=True,
    metavar="N",
    help="How many of the sessions that are over to list.",
)
@options.as_json
@options.target_or_folder
def status(target: Target, session: str | None, recent: int, as_json: bool) -> None:
    """Show SESSION, or every live session and the newest of the rest. Needs no running server.

    A state is STARTING, READY, WORKING, ERRORED, STOPPED, or UNREACHABLE while the session's
    runner does not answer.

    \b
    Example:
      compass-runner status --json
    """
    target.require_history()
    found = target.ask(lambda client: client.status(session, recent=recent), embed=True)
    print_line(tables.as_json(found) if as_json else tables.sessions(found))


@click.command()
@options.session
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the session stops.")
@click.option(
    "--after",
    type=click.IntRange(0, 2**53 - 1),
    default=0,
    metavar="N",
    help="Begin after the entry whose entry_seq is N.",
)
@options.as_json
@options.target_or_folder
def logs(target: Target, session: str, follow: bool, after: int, as_json: bool) -> None:
    """Show the transcript of SESSION. Needs no running server.

    With --json, each entry is one line, with its entry_seq.

    \b
    Example:
      compass-runner logs "$session" -f
    """
    target.require_history()
    render = transcript.as_json if as_json else transcript.TranscriptFormatter().format

    async def show(signals: ShutdownSignals) -> None:
        console = Console()
        async with target.open_or_embed() as client:
            async for entry in client.transcript(session, after=after, follow=follow):
                await console.write(STDOUT, render(entry))

    if follow:
        run_service(show)
    else:
        run_command(show)
