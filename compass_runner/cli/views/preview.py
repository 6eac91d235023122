"""Shows how a plan was read: in full for `run --dry-run`, and in one line before a real run."""

import json
from collections.abc import Collection

import attrs

from ...plans import parser
from ...protocol.plans import Continuation
from ...protocol.steps import LeftOut, Plan, PlanStep
from ...protocol.text import abbreviate

_IN_JSON = (
    *("id", "title", "line", "run", "check", "agent", "retries", "timeout", "ticked", "after"),
    *("env", "model", "lock", "artifacts", "approve", "text"),
)
_CONTINUES = ("finished", "check_only", "under_way", "edited")
_SHOWN = 12


def headline(name: str, plan: Plan, finished: Collection[str] = ()) -> str:
    """Say in one line which dialect was used, and what that came to."""
    waves = _waves(plan, finished)
    steps = [step for wave in waves for step in wave]
    parts = [f"{_count(len(steps), 'step')} in {_count(len(waves), 'wave')}"]
    if done := len(plan.steps) - len(steps):
        parts.append(f"{done} already done")
    if unchecked := sum(step.check is None for step in steps):
        parts.append(f"{unchecked} unchecked")
    if plan.left_out:
        parts.append(f"{_count(sum(each.items for each in plan.left_out), 'list item')} left out")
    return f"{name}, read as {plan.dialect}: {', '.join(parts)}"


def preview(name: str, plan: Plan, *, as_json: bool, last: Continuation | None = None) -> str:
    """Describe the steps in waves, and then what is done, left out and unchecked.

    With `last`, the waves have only what `--continue` would run.
    """
    finished = set(last.finished if last else ())
    waves = _waves(plan, finished)
    unchecked = [
        step.id
        for step in plan.steps
        if not step.ticked and step.check is None and step.id not in finished
    ]
    if as_json:
        described = {
            "dialect": plan.dialect,
            "steps": [{field: getattr(step, field) for field in _IN_JSON} for step in plan.steps],
            "joins": plan.joins,
            "waves": [[step.id for step in wave] for wave in waves],
            "left_out": [attrs.asdict(each) for each in plan.left_out],
            "unchecked": unchecked,
            "warnings": plan.warnings,
        }
        if last is not None:
            described["continues"] = {
                "plan": attrs.asdict(last.plan),
                **{key: getattr(last, key) for key in _CONTINUES},
            }
        return json.dumps(described) + "\n"
    waits_for = parser.waits_for(plan)
    parts = [[headline(name, plan, finished)]]
    resumed: dict[str, str] = {}
    if last is not None:
        parts[0].append(f"It continues {last.plan.plan_id} ({last.plan.state}).")
        resumed |= dict.fromkeys(last.check_only, "only its check runs, on its kept work")
        resumed |= dict.fromkeys(last.under_way, "it was under way, and goes on or begins again")
    for number, wave in enumerate(waves, 1):
        together = f": {len(wave)} steps side by side" if len(wave) > 1 else ""
        parts.append([f"Wave {number}{together}"])
        for step in wave:
            parts[-1] += _describe(step, waits_for[step.id], resumed.get(step.id))
    if done := [f"  {step.id}: {step.title}" for step in plan.steps if step.id in finished]:
        parts.append(["Finished, so not run again:", *done])
    ticked = (step for step in plan.steps if step.ticked and step.id not in finished)
    if done := [f"  {step.id}: {step.title}" for step in ticked]:
        parts.append(["Ticked, so already done:", *done])
    if plan.left_out:
        parts.append(["Left out, and given to agents as context:", *map(_left_out, plan.left_out)])
    if unchecked:
        fix = 'Give a step "check: COMMAND", or all of them --check COMMAND.'
        parts.append([f"Unchecked: {abbreviate(unchecked, _SHOWN)}", fix])
    return "\n\n".join("\n".join(part) for part in parts) + "\n"


def _waves(plan: Plan, finished: Collection[str]) -> list[list[PlanStep]]:
    """A finished step has no work left, and only passes the order on, as a join does."""
    done = {s.id: () if s.ticked else s.after for s in plan.steps if s.id in finished}
    left = tuple(step for step in plan.steps if step.id not in done)
    return parser.waves(attrs.evolve(plan, steps=left, joins=plan.joins | done))


def _describe(step: PlanStep, waits_for: list[str], resumed: str | None) -> list[str]:
    details = {
        "now": resumed,
        "after": ", ".join(waits_for) or "nothing",
        "run": step.run,
        "agent": None if step.run else step.agent,
        "model": step.model,
        "check": step.check,
        "retries": step.retries,
        "timeout": step.timeout and f"{step.timeout:g}s",
        "env": ", ".join(step.env),
        "lock": step.lock,
        "approve": step.approve,
        "artifacts": ", ".join(step.artifacts),
    }
    lines = [
        f"  {name:8} " + str(value).rstrip("\n").replace("\n", "\n" + " " * 11)
        for name, value in details.items()
        if value
    ]
    return [f"{step.id}: {step.title}", *lines]


def _left_out(found: LeftOut) -> str:
    under = f' under "{found.under}"' if found.under else ""
    first = found.first if len(found.first) <= 50 else f"{found.first[:49]}…"
    return f"  line {found.line}: {_count(found.items, 'item')}{under}: {first}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
