"""The `plan` commands that show what was done: `logs`, `diff` and `report`."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from ...display.facts import landings
from ...git.reviewing import Patch, kept_patch, landed_patches
from ...protocol.plans import PlanInfo, StepInfo
from .. import options, values
from ..failures import Failed
from ..output import STDOUT, Console, print_line, write, write_bytes
from ..signals import ShutdownSignals, run_command
from ..target import Target
from ..views import history, step_log
from ..views.report import as_markdown
from ..views.review import PlanReview
from ..views.summary import PlanSummary
from . import plan_choice
from .plan_choice import find_plan, find_step
from .plan_liveness import missing_process

log = logging.getLogger(__name__)

_CHUNK = 64 * 1024


def read_review(target: Target, plan_id: str | None) -> PlanReview:
    """Read a plan with its steps and decisions. One whose process has died is interrupted."""

    async def command(signals: ShutdownSignals) -> PlanReview:
        async with target.open_lasting() as client:
            info = await find_plan(client, plan_id)
            summary = await PlanSummary.read(client, info.plan_id)
            if info.state == "running" and (gone := await missing_process(target, info.plan_id)):
                summary = summary.without_process(gone)
            events = client.plan_events(info.plan_id)
            return PlanReview(summary, await history.by_step(events, history.DECISIONS))

    target.require_history()
    return run_command(command)


@click.command()
@plan_choice.argument
@options.as_json
@options.target_or_folder
def report(target: Target, plan_id: str | None, as_json: bool) -> None:
    """Print a plan as Markdown, for the body of a pull request. Needs no running server.

    \b
    Example:
      compass-runner plan report > report.md
    """
    review = read_review(target, plan_id)
    markdown = as_markdown(review)
    write(STDOUT, review.as_json(markdown=markdown) if as_json else markdown)


@click.command()
@plan_choice.step
@plan_choice.option()
@options.as_json
@options.target_or_folder
def logs(target: Target, step: str, plan_id: str | None, as_json: bool) -> None:
    """Show the set-up, turns and checks of every attempt at STEP. Needs no running server.

    \b
    Example:
      compass-runner plan logs parser
    """

    async def command(signals: ShutdownSignals) -> None:
        console = Console()
        async with target.open_lasting() as client:
            info = await find_plan(client, plan_id)
            found = await find_step(client, info, step)
            events = (await history.by_step(client.plan_events(info.plan_id))).get(step, [])
            if not events:
                log.warning("%s has not run in %s; it is %s", step, info.plan_id, found.state)
            format_ = step_log.as_json if as_json else step_log.Formatter().format
            async for item in step_log.read(client, events):
                await console.write(STDOUT, format_(item))

    target.require_history()
    run_command(command)


@click.command()
@click.argument("step", type=values.text, required=False)
@plan_choice.option()
@options.as_json
@options.target_or_folder
def diff(target: Target, step: str | None, plan_id: str | None, as_json: bool) -> None:
    """Show what a plan or its STEP has landed, or the work of STEP that has not landed.

    Needs no running server, and never writes to the repository.

    \b
    Example:
      compass-runner plan diff parser
    """

    async def read(scratch: Path) -> tuple[PlanInfo, str | None, list[Patch]]:
        async with target.open_lasting() as client:
            info = await find_plan(client, plan_id)
            one = None if step is None else await find_step(client, info, step)
            steps = [one] if one else await client.plan_steps(info.plan_id)
        if info.repository is None:
            raise Failed(f"{info.name} ({info.plan_id}) does not work in git, so it has no diff")
        steps.sort(key=lambda each: each.ended_at or 0)
        commits = [landing.commit for each in steps for landing in landings(each.result)]
        kept = one.result.kept_branch if one and one.result else None
        _say_what_is_shown(steps, step, commits, kept)
        if kept:
            return info, kept, [await kept_patch(info.repository, kept, scratch)]
        if not commits:
            return info, None, []
        return info, None, await landed_patches(info.repository, commits, scratch)

    target.require_history()
    with tempfile.TemporaryDirectory(prefix="compass-diff-") as scratch:
        info, kept, patches = run_command(lambda _: read(Path(scratch)))
        if as_json:
            found = [
                {"old": p.old, "new": p.new, "diff": p.path.read_bytes().decode(errors="replace")}
                for p in patches
            ]
            about = {"plan_id": info.plan_id, "step": step, "kept_branch": kept}
            print_line(json.dumps({**about, "patches": found}))
            return
        for patch in patches:
            if len(patches) > 1:
                print_line(f"# {patch.old[:12]}..{patch.new[:12]}")
            _print_file(patch.path)


def _say_what_is_shown(
    steps: Sequence[StepInfo], step: str | None, commits: Sequence[str], kept: str | None
) -> None:
    if kept:
        landed = ", ".join(commit[:12] for commit in commits)
        earlier = f"; what it landed earlier is not shown: {landed}" if commits else ""
        log.warning("this work has not landed, and is kept on %s%s", kept, earlier)
    elif not commits:
        log.warning("%s has landed nothing", step or "the plan")
    for each in steps:
        if each.result and each.result.kept_container:
            where = each.result.kept_container
            log.warning("%s has work that is only in the container %s", each.id, where)
        elif each.result and each.result.kept_branch and not kept:
            log.warning("%s has work that has not landed; see `plan diff %s`", each.id, each.id)


def _print_file(path: Path) -> None:
    """Give a pipe the exact bytes, which `git apply` needs, and a terminal only safe text."""
    if os.isatty(STDOUT):
        with path.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
            while text := file.read(_CHUNK):
                # After a carriage return, the rest of a line would be drawn over its beginning.
                write(STDOUT, text.replace("\r", "\\x0d"))
    else:
        with path.open("rb") as binary:
            while data := binary.read(_CHUNK):
                write_bytes(STDOUT, data)
