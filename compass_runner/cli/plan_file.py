"""Reads and checks the plan file or the prompts that `run` was given, before anything starts."""

import logging
from collections.abc import Collection
from pathlib import Path

from attrs import frozen

from ..display.text import edited_note
from ..git.paths import readable
from ..plans import parser
from ..protocol.limits import MiB
from ..protocol.plans import Continuation, PlanOptions
from ..protocol.steps import Plan
from .failures import Refused
from .output import STDERR, STDOUT, write
from .views.preview import headline, preview

log = logging.getLogger(__name__)

# With its escapes, a plan must fit in one message.
_LIMIT = 8 * MiB


@frozen
class PlanInput:
    """A parsed plan, and the Markdown or the prompts that are sent to the server for it."""

    name: str
    plan: Plan
    markdown: str | None = None
    prompts: tuple[str, ...] = ()


def read_plan(
    path: Path | None,
    prompts: tuple[str, ...],
    options: PlanOptions,
    offered: Collection[str] | None,
) -> PlanInput:
    """Parse the plan at `path`, or else make one from `prompts`. This blocks.

    `offered` names the agents that steps may use. It is None for a server's runners, whose agents
    we do not know. Raises `Refused` or `CompassError` for bad input.
    """
    if path is None:
        plan = parser.assign_agents(
            parser.from_prompts(prompts, options), options, offered, "prompts"
        )
        return PlanInput("prompts", plan, prompts=prompts)
    typed = readable(path)
    try:
        with path.open("rb") as file:
            data = file.read(_LIMIT + 1)
    except OSError as error:
        raise Refused(
            f"cannot read the plan {typed}: {error.strerror}; to run a prompt, use -p TEXT"
        ) from None
    if len(data) > _LIMIT:
        raise Refused(f"{typed} is over the limit of {_LIMIT} bytes; split it into several plans")
    markdown = parser.decode(data, typed)
    plan = parser.assign_agents(parser.parse(markdown, typed, options), options, offered, typed)
    return PlanInput(Path(typed).name, plan, markdown)


def announce(work: PlanInput, last: Continuation | None) -> None:
    """Say on stderr how the plan file was read, before it runs."""
    write(STDERR, f"{headline(work.name, work.plan, last.finished if last else ())}\n")
    _warn(work.plan)


def show_dry_run(work: PlanInput, last: Continuation | None, *, as_json: bool) -> None:
    """Print how the plan was read. The warnings come last, where a long plan cannot hide them."""
    write(STDOUT, preview(work.name, work.plan, as_json=as_json, last=last))
    _warn(work.plan)
    if last is not None:
        for step in last.edited:
            log.warning("%s: %s", step, edited_note(last.plan.plan_id, step))


def _warn(plan: Plan) -> None:
    for warning in plan.warnings:
        log.warning("%s", warning)
