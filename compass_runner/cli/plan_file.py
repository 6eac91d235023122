"""The work that `run` was given, read and checked before anything starts."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from attrs import frozen

from ..plans import parser
from ..protocol.limits import MiB
from ..protocol.steps import Plan, Step
from .failures import Refused

# With its escapes, a plan must fit in one message.
_LIMIT = 8 * MiB


@frozen
class PlanInput:
    name: str
    plan: Plan
    markdown: str | None = None
    prompts: tuple[str, ...] = ()


def read_plan(
    path: Path | None, prompts: tuple[str, ...], agent: str | None, offered: Collection[str] | None
) -> PlanInput:
    """`offered` is `None` when the runners are a server's, whose agents we do not know."""
    if path is None:
        plan = parser.assign_agents(parser.from_prompts(prompts), agent, offered, "prompts")
        return PlanInput("prompts", plan, prompts=prompts)
    typed = os.fsencode(path).decode(errors="replace")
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
    plan = parser.assign_agents(parser.parse(markdown, typed), agent, offered, typed)
    return PlanInput(Path(typed).name, plan, markdown)


def preview(plan: Plan, *, as_json: bool) -> str:
    """For `--dry-run`: each step, what it waits for and who runs it."""
    if as_json:
        fields = ("id", "title", "line", "run", "check", "agent", "retries", "timeout", "ticked")
        steps = [
            {name: getattr(step, name) for name in fields} | {"after": step.after}
            for step in plan.steps
        ]
        return json.dumps({"steps": steps, "joins": plan.joins}) + "\n"
    waits_for = parser.waits_for(plan)
    return "".join(_describe(step, waits_for[step.id]) for step in plan.steps)


def _describe(step: Step, waits_for: list[str]) -> str:
    if step.ticked:
        return f"{step.id}: {step.title}\n  ticked, so already done\n"
    details = {
        "after": ", ".join(waits_for) or "nothing",
        "run": step.run,
        "agent": None if step.run else step.agent,
        "check": step.check or "none",
        "retries": step.retries,
        "timeout": step.timeout and f"{step.timeout:g}s",
    }
    lines = [
        f"  {name:8} " + str(value).rstrip("\n").replace("\n", "\n" + " " * 11)
        for name, value in details.items()
        if value
    ]
    return "".join(f"{line}\n" for line in (f"{step.id}: {step.title}", *lines))
