"""A plan as Markdown, for the body of a pull request.

Only our own words and numbers are written as they are. Everything else goes through `Quoting`.
"""

import re
from collections import Counter
from collections.abc import Sequence

from attrs import evolve

from ...display import facts
from ...display.events import in_words
from ...display.text import duration, timestamp
from ...protocol.peers import PeerInfo
from ...protocol.plans import PlanEvent, StepInfo
from .markdown import Quoting
from .review import PlanReview

# GitHub takes 65,536 characters. This counts bytes, and leaves room for a few lines of the user's.
_MAX_BYTES = 60_000
_SHARE = _MAX_BYTES // 3
_OUTPUT, _LAST_WORDS, _MAX_ITEMS = 1000, 1500, 10
_PLAIN = re.compile(r"[a-z ,]{1,40}|[0-9.]{1,20}( [A-Z]{3})?")
_HEAD = "| Step | State | Commit | Changes | Check | Time | Cost |\n|---|---|---|---|---|---|---|"


def as_markdown(review: PlanReview) -> str:
    """Return the report. Each section is cut to fit, and says how many steps it leaves out."""
    steps, writer = review.summary.steps, _Writer(review)
    parts = [writer.heading()]
    urgent = sorted(filter(_urgency, steps), key=_urgency, reverse=True)
    if urgent:
        parts += ["### Needs attention", _fit([writer.trouble(s) for s in urgent], _SHARE, "\n\n")]
    parts += ["### Steps", _HEAD + "\n" + _fit([writer.row(s) for s in steps], _SHARE, "\n")]
    # If not all fit, it is the steps with nothing wrong that are left out.
    begun = [s for s in steps if s.attempts or s.id in review.decisions]
    if details := [writer.details(s) for s in sorted(begun, key=_urgency, reverse=True)]:
        room = _MAX_BYTES - sum(len(part.encode()) for part in parts)
        parts += ["### Details", _fit(details, room, "\n\n")]
    return "\n\n".join(parts) + "\n"


def _urgency(step: StepInfo) -> int:
    """Return how much a step needs a person's attention, which is 0 for not at all."""
    result = step.result
    levels = (
        bool(facts.denials(step) or facts.notes(step)),
        step.waits_for in ("provider", "runner", "branch")
        or bool(result and (result.kept_branch or result.kept_container)),
        step.state == "failed",
        facts.needs_a_person(step),
    )
    return max((level for level, holds in enumerate(levels, 1) if holds), default=0)


def _fit(pieces: Sequence[str], room: int, gap: str) -> str:
    """Join as many of the pieces, each of one step, as fit in `room` bytes."""
    for count, piece in enumerate(pieces):
        if (room := room - len(piece.encode()) - len(gap)) < 0:
            rest = f"_Steps left out here for lack of room: {len(pieces) - count}."
            return gap.join(pieces[:count]) + f"\n\n{rest} `compass-runner plan show` has all._"
    return gap.join(pieces)


class _Writer:
    def __init__(self, review: PlanReview) -> None:
        self._review = review
        self._info = review.summary.info
        self._quote = Quoting(self._info.repository)

    def _plain(self, text: str) -> str:
        """Return text that should be only words and numbers: as it is if so, or else quoted."""
        return text if _PLAIN.fullmatch(text) else self._quote.cell(text)

    def heading(self) -> str:
        info, quote = self._info, self._quote.inline
        states = Counter(step.state for step in self._review.summary.steps)
        lines = [f"Steps: {', '.join(f'{n} {self._plain(s)}' for s, n in states.items())}"]
        if info.reason:
            lines.append(f"Reason: {quote(info.reason, 600)}")
        if info.branch:
            start = f", from {self._commit(info.start)}" if info.start else ""
            lines.append(f"Branch: {quote(info.branch)}{start}")
        if info.ended_at is not None:
            lines.append(f"Time: {duration(info.ended_at - info.created_at)}")
        if info.spent:
            lines.append(f"Cost: {self._plain(facts.money(info.spent, info.currency))}")
        if self._review.was_continued:
            lines.append("It was continued, so the counts of attempts may omit earlier runs")
        lines.append(f"Plan id: {quote(info.plan_id)}")
        return f"## Plan {quote(info.name)}: {self._plain(info.state)}\n\n{_bullets(lines)}"

    def trouble(self, step: StepInfo) -> str:
        quote, result = self._quote.inline, step.result
        lines = [quote(step.wait_message)] if step.wait_message else []
        if result is not None:
            if result.message and result.message != self._info.reason and not step.waits_for:
                lines.append(quote(result.message, 600))
            if result.kept_branch:
                lines.append(f"Its work has not landed, and is on {quote(result.kept_branch)}")
            if result.kept_container:
                lines.append("Its work has not landed, and is only in its container")
            lines += _first([f"Denied: {quote(what)}" for what in facts.denials(step)])
            lines += _first([f"Note: {quote(note, 500)}" for note in facts.notes(step)])
        parts = [
            f"**{quote(step.id)}**: {self._plain(facts.describe_state(step))}",
            _bullets(lines),
        ]
        if step.state == "failed" and result and result.output.strip():
            parts.append(self._quote.block(result.output, _OUTPUT, keep_end=True))
        return "\n\n".join(filter(None, parts))

    def row(self, step: StepInfo) -> str:
        landed = facts.landings(step.result)[-_MAX_ITEMS:]
        cells = (
            self._quote.cell(step.id),
            self._plain(facts.describe_state(step)),
            ", ".join(self._commit(each.commit) for each in landed),
            "; ".join(facts.describe_diffstat(each.diffstat) for each in landed if each.diffstat),
            facts.check_outcome(step),
            facts.time_taken(step),
            (cost := facts.cost(step)) and self._plain(cost),
        )
        return f"| {' | '.join(cell or '-' for cell in cells)} |"

    def details(self, step: StepInfo) -> str:
        quote, result = self._quote.inline, step.result
        lines = [f"Attempts: {step.attempts}"]
        if step.agent not in (None, "shell"):
            lines.append(f"Agent: {quote(str(step.agent))}")
        if result and result.diffstat and not result.commit:
            lines.append(f"Not landed: {facts.describe_diffstat(result.diffstat)}")
        if step.check:
            lines.append(f"Check: {quote(step.check)}")
        if tokens := facts.tokens(step):
            lines.append(f"Tokens: {tokens}")
        lines += _first([self._peer(each) for each in step.peers])
        lines += _first(list(map(self._decision, self._review.decisions.get(step.id, ()))))
        parts = [f"#### {quote(step.id)}: {quote(step.title)}", _bullets(lines)]
        if result and result.final_message and result.final_message.strip():
            parts += [
                "The agent's last words:",
                self._quote.block(result.final_message, _LAST_WORDS),
            ]
        return "\n\n".join(parts)

    def _peer(self, peer: PeerInfo) -> str:
        quote, cost = self._quote.inline, facts.peer_cost(peer)
        what = f"Peer {quote(peer.name)} ({quote(peer.agent)}): {self._plain(peer.state)}"
        what += f", {quote(peer.reason, 300)}" if peer.reason else ""
        return what + (f"; cost {self._plain(cost)}" if cost else "")

    def _decision(self, event: PlanEvent) -> str:
        what = in_words(evolve(event, message=None, by=None)).strip().capitalize()
        by = f" by the account {self._quote.inline(event.by)}" if event.by else ""
        said = f": {self._quote.inline(event.message, 500)}" if event.message else ""
        return f"{what}{by} at {timestamp(event.time)}{said}"

    def _commit(self, commit: str) -> str:
        """Leave a commit's id bare, so that GitHub links it."""
        return commit[:12] if re.fullmatch(r"[0-9a-f]+", commit) else self._quote.cell(commit)


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _MAX_ITEMS
    return [*lines[:_MAX_ITEMS], f"And {rest} more, which are left out"] if rest > 0 else lines


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
