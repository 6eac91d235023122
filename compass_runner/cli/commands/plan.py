"""The `plan` group, and its commands that list, show and stop plans and fetch artifacts."""

import json
from pathlib import Path

import click

from ...client import Client
from ...protocol.plans import PlanInfo
from .. import options
from ..failures import Failed
from ..output import STDOUT, print_line, write
from ..target import Target
from ..views import tables
from . import plan_choice
from .plan_choice import find_plan, plan_where
from .plan_decisions import answer, approve, redo, reject, revise
from .plan_liveness import with_real_state
from .plan_review import diff, logs, read_review, report
from .plan_wait import wait


class _Group(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in ("retry", "rerun") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean 'redo'?")
        return super().resolve_command(ctx, args)


@click.group(cls=_Group, commands=[approve, reject, answer, revise, redo, wait, logs, diff, report])
def plan() -> None:
    """Follow, review and stop plans, and approve their steps, answer them or send them back.

    \b
    Example:
      compass-runner plan show
    """


@plan.command("list")
@options.as_json
@options.target_or_folder
def list_(target: Target, as_json: bool) -> None:
    """List the newest hundred plans, oldest first. Needs no running server.

    \b
    Example:
      compass-runner plan list
    """

    async def request(client: Client) -> list[PlanInfo]:
        return [await with_real_state(target, each) for each in await client.list_plans()]

    target.require_history()
    found = target.ask(request, embed=True)
    print_line(tables.as_json(found) if as_json else tables.plans(found))


@plan.command()
@plan_choice.argument
@options.as_json
@options.target_or_folder
def show(target: Target, plan_id: str | None, as_json: bool) -> None:
    """Show what each step of a plan did, and first what needs attention. Needs no running server.

    \b
    Example:
      compass-runner plan show --json
    """
    review = read_review(target, plan_id)
    write(STDOUT, review.as_json() if as_json else review.as_text())


@plan.command()
@plan_choice.argument
@options.as_json
@options.target
def cancel(target: Target, plan_id: str | None, as_json: bool) -> None:
    """Cancel a plan, by default your newest: stop its running steps, and begin no more.

    \b
    Example:
      compass-runner plan cancel
    """

    async def request(client: Client) -> PlanInfo:
        info = await find_plan(client, plan_id)
        if plan_id is None and info.owner is None:
            raise Failed(
                "the server is too old to say which plans are yours; if you mean its newest,"
                f" {info.name}, use `plan cancel {info.plan_id}`"
            )
        await _require_running(target, info)
        await client.cancel_plan(info.plan_id)
        return info

    target.require_history()
    info = target.ask(request, embed=True)
    message = f"cancelling {info.name} ({info.plan_id})"
    print_line(json.dumps({"plan_id": info.plan_id}) if as_json else message)


@plan.command()
@plan_choice.step
@plan_choice.option("the plan in which STEP is running")
@options.as_json
@options.target
def kill(target: Target, step: str, plan_id: str | None, as_json: bool) -> None:
    """Stop the running STEP. It fails and is not tried again; the rest of its plan goes on.

    \b
    Example:
      compass-runner plan kill build-the-wheel
    """

    async def request(client: Client) -> str:
        chosen = plan_id or await _plan_running(client, step)
        await _require_running(target, await find_plan(client, chosen))
        await client.kill_step(chosen, step)
        return chosen

    target.require_history()
    chosen = target.ask(request, embed=True)
    message = f"killing {step} in plan {chosen}"
    print_line(json.dumps({"plan_id": chosen, "step": step}) if as_json else message)


@plan.command()
@plan_choice.step
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), metavar="DIR")
@plan_choice.option()
@options.as_json
@options.target_or_folder
def artifacts(target: Target, step: str, folder: Path, plan_id: str | None, as_json: bool) -> None:
    """Write the artifacts of the finished STEP into DIR. Needs no running server.

    \b
    Example:
      compass-runner plan artifacts build-the-wheel out
    """

    async def fetch(client: Client) -> tuple[str, list[str]]:
        chosen = (await find_plan(client, plan_id)).plan_id
        return chosen, await client.fetch_artifacts(chosen, step, folder)

    target.require_history()
    chosen, paths = target.ask(fetch, embed=True)
    if as_json:
        found = {"plan_id": chosen, "step": step, "folder": str(folder.absolute()), "files": paths}
        print_line(json.dumps(found))
    else:
        files = "1 file" if len(paths) == 1 else f"{len(paths)} files"
        print_line(f"wrote {files} of {step} in plan {chosen} to {folder}")


async def _require_running(target: Target, stored: PlanInfo) -> None:
    if stored.state != "running":
        raise Failed(f"plan {stored.plan_id} has ended ({stored.state}); see `plan list`")
    if (info := await with_real_state(target, stored)).state != "running":
        raise Failed(f"plan {info.plan_id} is {info.state}: {info.reason}")


async def _plan_running(client: Client, step: str) -> str:
    """Return the id of the one plan in which `step` is running."""
    info = await plan_where(client, step, lambda each: each.state == "running", "running")
    if info is None:
        raise Failed(f"no step {step!r} is running; `compass-runner plan show` lists the steps")
    return info.plan_id
