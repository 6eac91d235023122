"""The summary of a plan, for people and as JSON."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import attrs
from attrs import frozen

from ...client import Client
from ...display import facts
from ...display.text import strip_colours
from ...protocol.plans import PlanInfo, StepInfo
from ...protocol.text import abbreviate, without_credentials
from .events import how_to_decide
from .hints import Hints

_MAX_NAMES, _MAX_FAILURES, _LAST_LINES, _MAX_LINE_LENGTH = 12, 20, 15, 400
_MAX_NOTES = 40
# Unlike a wait for a slot or a lock, these may not end without a person.
_STUCK = ("provider", "runner", "branch")


def interrupted(info: PlanInfo, command: str) -> PlanInfo:
    """Return a copy of a running plan that says that its `run` or `serve` has ended."""
    reason = f"its `{command}` is not running" + "; start that again" * (command == "serve")
    return attrs.evolve(info, state="interrupted", reason=reason)


@frozen
class PlanSummary:
    """A plan and its steps, as the server last reported them."""

    info: PlanInfo
    steps: list[StepInfo]
    hints: Hints
    # Whether its `serve` is down. It goes on once that is back, and cannot be continued until then.
    awaits_server: bool = False

    @classmethod
    async def read(cls, client: Client, plan_id: str) -> "PlanSummary":
        [info] = await client.list_plans(plan_id)
        return cls(info, await client.plan_steps(plan_id), Hints.for_plan(plan_id))

    def without_process(self, command: str) -> "PlanSummary":
        """Return a copy that says that the plan's `run` or `serve` has ended before the plan."""
        info = interrupted(self.info, command)
        steps = [
            step
            if facts.needs_a_person(step)
            else attrs.evolve(step, waits_for=None, wait_message=None)
            for step in self.steps
        ]
        return attrs.evolve(self, info=info, steps=steps, awaits_server=command == "serve")

    def as_json(self, **more: object) -> str:
        steps = [attrs.asdict(step) for step in self.steps]
        return json.dumps({"plan": attrs.asdict(self.info), "steps": steps, **more}) + "\n"

    def plan_report(self) -> str:
        """Return the steps by state, the failures, and how to review the work. This blocks."""
        closing = [*self._notes(), *self.closing()]
        lines = [*self.opening(), *([""] if closing else []), *closing]
        return "".join(f"{line}\n" for line in lines)

    def opening(self) -> list[str]:
        """Return the lines with the steps by state, and what needs attention. This blocks."""
        info = self.info
        reason = f" ({info.reason})" if info.reason and info.state not in info.reason else ""
        lines = [f"Plan {info.name} ({info.plan_id}): {info.state}{reason}"]
        groups: dict[str, list[str]] = {}
        for step in self.steps:
            groups.setdefault(facts.describe_state(step), []).append(step.id)
        width = max(map(len, groups), default=0)
        for name, ids in sorted(groups.items(), key=lambda group: not group[0].startswith("done")):
            lines.append(f"  {name:{width}}  {len(ids)}: {abbreviate(ids, _MAX_NAMES)}")
        troubled = [step for step in self.steps if facts.needs_a_person(step)]
        troubled += [
            step
            for step in self.steps
            if not facts.needs_a_person(step)
            and (step.state == "failed" or step.waits_for in _STUCK or any(self._kept(step)))
        ]
        for step in troubled[:_MAX_FAILURES]:
            lines += ["", *(self._wait_details if step.waits_for else self._failure_details)(step)]
        if (rest := len(troubled) - _MAX_FAILURES) > 0:
            lines += ["", f"For {rest} more: {self.hints.plan('show', '--json')}"]
        return lines

    def prompt_report(self) -> str:
        """Return what prompts left behind, which may be nothing. This blocks.

        Their output is left out, since it has been shown already.
        """
        kept = [f"prompt {step.id}: {line}" for step in self.steps for line in self._kept(step)]
        return "".join(f"{line}\n" for line in (*kept, *self._notes(), *self.closing()))

    def how_to_continue(self, path: Path | None = None) -> str:
        """Return a line with the command that continues the plan, or nothing if it needs none.

        Without the `path` of its file, the plan's name stands for that. Prompts have no file.
        """
        is_prompts = path is None and self.info.name == "prompts"
        if self.info.state == "done" or self.awaits_server or is_prompts:
            return ""
        by_id = path is None or self.hints.on_server
        return f"Continue: {self.hints.run_continue(path or self.info.name, by_id=by_id)}\n"

    def plan_failure(self) -> str:
        """Return the error message for a plan file that did not finish."""
        state = self.info.state
        return "the plan failed" if state == "failed" else f"the plan was {state}"

    def prompt_failures(self) -> str:
        """Return the error message for prompts that did not all finish."""
        failures = [
            f"prompt {step.id}: {(step.result and step.result.message) or step.state}"
            for step in self.steps
            if step.state != "done"
            and not (self.info.reason and step.result and step.result.message == self.info.reason)
        ]
        return "; ".join(filter(None, [self.info.reason, *failures]))

    def _wait_details(self, step: StepInfo) -> Iterator[str]:
        yield f"{step.id} waits: {step.wait_message}"
        if facts.needs_a_person(step):
            yield f"  {how_to_decide(step.id, step.waits_for, step.wait_message, self.hints)}"

    def _failure_details(self, step: StepInfo) -> Iterator[str]:
        tries = f" after {step.attempts} attempts" if step.attempts > 1 else ""
        message = step.result.message if step.result else None
        state = "paused" if (step.state, self.info.state) == ("ready", "paused") else step.state
        why = f": {message}" if message and message != self.info.reason else ""
        if why and state in ("waiting", "ready", "running"):
            why = f"; the last time{why}"
        yield f"{step.id} {state}{tries}{why}"
        output = strip_colours(step.result.output if step.result else "")
        for line in output.splitlines()[-_LAST_LINES:]:
            yield f"  | {line[-_MAX_LINE_LENGTH:]}"
        if step.session_id:
            yield f"  logs: {self.hints.plan('logs', step.id)}"
        yield from (f"  {line}" for line in self._kept(step))

    def _kept(self, step: StepInfo) -> Iterator[str]:
        if step.result and (branch := step.result.kept_branch):
            yield f"its work is kept on {branch}: {self._review(branch)}"
        if step.result and step.result.kept_container:
            yield f"its work is kept in the container {step.result.kept_container}"

    def _notes(self) -> Iterator[str]:
        noted: dict[str, list[str]] = {}
        for step in self.steps:
            for note in facts.notes(step):
                noted.setdefault(note, []).append(step.id)
        notes = [f"Note on {abbreviate(ids, _MAX_NAMES)}: {note}" for note, ids in noted.items()]
        yield from notes[:_MAX_NOTES]
        if (rest := len(notes) - _MAX_NOTES) > 0:
            yield f"For {rest} more notes: {self.hints.plan('show')}"

    def closing(self) -> Iterator[str]:
        """Yield the lines with denials, the cost, and how to review the work. This blocks."""
        results = {step.id: step.result for step in self.steps if step.result}
        denied = [f"{step.id}: {what}" for step in self.steps for what in facts.denials(step)]
        if denied:
            yield f"Denied: {abbreviate(list(dict.fromkeys(denied)), _MAX_NAMES)}"
        if any("--allow-host" not in each for each in denied):
            yield "  Agents may run commands only with --allow-commands or --engine podman."
        if self.info.spent:
            yield f"Spent: {facts.money(self.info.spent, self.info.currency)}"
        if self.info.branch and any(result.commit or result.earlier for result in results.values()):
            yield f"Review: {self._review(self.info.branch)}"

    def _review(self, branch: str) -> str:
        """Return the git command that shows the commits on `branch`, from the current folder."""
        repository, start = self.info.repository or ".", (self.info.start or "HEAD")[:12]
        if not os.path.isdir(repository):
            fetch = shlex.join(["git", "fetch", without_credentials(repository), branch])
            return f"{fetch} && git log -p {start}..FETCH_HEAD"
        where = [] if os.path.samefile(repository, ".") else ["-C", repository]
        return shlex.join(["git", *where, "log", "-p", f"{start}..{branch}"])
