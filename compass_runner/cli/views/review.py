"""What `plan show` prints: the summary of a plan, and all that is known of each step."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from attrs import asdict, evolve, frozen

from ...display import facts
from ...display.events import in_words
from ...display.text import strip_colours, timestamp
from ...protocol.plans import PlanEvent, StepInfo
from . import tables
from .summary import PlanSummary

_LAST_WORDS_LINES = 12


@frozen
class PlanReview:
    """A plan's summary, and what people have decided about each step."""

    summary: PlanSummary
    decisions: Mapping[str, Sequence[PlanEvent]]

    @property
    def was_continued(self) -> bool:
        """Whether the plan has had several runs. Each counts an unfinished step's attempts anew."""
        return self.summary.info.first_event > 1

    def as_json(self, **more: object) -> str:
        renamed = [evolve(each, step=id_) for id_, its in self.decisions.items() for each in its]
        decisions = [asdict(each) for each in sorted(renamed, key=lambda each: each.seq)]
        return self.summary.as_json(decisions=decisions, **more)

    def as_text(self) -> str:
        """Return what needs attention, a table of the steps, and then each of them. This blocks."""
        summary = self.summary
        parts = ["\n".join(summary.opening()), tables.steps(summary.steps)]
        if self.was_continued:
            parts.append("ATTEMPTS may omit those of earlier runs; `plan logs STEP` has all.")
        for step in summary.steps:
            if step.attempts or step.id in self.decisions:
                parts.append("\n".join([f"{step.id}: {step.title}", *self._details(step)]))
        parts.append("\n".join(summary.closing()))
        if summary.info.state != "running":
            parts.append(summary.how_to_continue().rstrip())
        return "\n\n".join(filter(None, parts)) + "\n"

    def _details(self, step: StepInfo) -> Iterator[str]:
        for name, value in self._fields(step):
            if value:
                yield f"  {name:10} {textwrap.indent(value, ' ' * 13).lstrip()}"

    def _fields(self, step: StepInfo) -> Iterator[tuple[str, str | None]]:
        result = step.result
        yield "agent", None if step.agent == "shell" else step.agent
        for landing in facts.landings(step.result):
            stat = f" ({facts.describe_diffstat(landing.diffstat)})" if landing.diffstat else ""
            yield "commit", landing.commit[:12] + stat
        if result and result.diffstat and not result.commit:
            yield "unlanded", facts.describe_diffstat(result.diffstat)
        outcome = facts.check_outcome(step)
        yield "check", f"{outcome}: {step.check}".removeprefix("-: ") if step.check else outcome
        yield "tokens", facts.tokens(step)
        yield "cost", facts.cost(step)
        yield from (("peer", f"{each.name}: {facts.describe_peer(each)}") for each in step.peers)
        for event in self.decisions.get(step.id, ()):
            yield "decision", f"{timestamp(event.time)} {in_words(event)}"
        if result is None:
            return
        yield from (("denied", what) for what in facts.denials(step))
        yield from (("note", note) for note in facts.notes(step))
        said = strip_colours(result.final_message or "").strip().splitlines()
        if len(said) > _LAST_WORDS_LINES:
            said[_LAST_WORDS_LINES:] = [f"… (`plan logs {step.id}` has the rest)"]
        yield "last words", "\n".join(said)
