"""Reads from the transcript how a turn ended, what it cost, and the end of its output."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from attrs import evolve, frozen
from sqlalchemy import Connection

from ..protocol.api import TurnEnd
from ..protocol.peers import QUESTION_FIELD
from ..protocol.plans import MAX_OPTION_BYTES, MAX_OPTIONS, MAX_QUESTION_BYTES, Question
from ..protocol.text import replace_surrogates
from ..store import archive, placement, turns
from ..store.prepared import Row
from ..store.transcripts import Appended

_ENTRIES = 64
_CHARACTERS = 4000
# Among the types of a turn's entries, this stands for those that were not read.
_EARLIER = "…"
# So many of a silent turn's last entries are searched for a tool call that is still running.
_ENTRIES_OF_TOOLS = 512


@frozen
class Evidence:
    """What is known of a turn that has ended."""

    end: TurnEnd
    output: str
    # This is `runner` if its runner went away, and `timeout` if its runner cut it short. If its
    # provider refused it, it is `auth`, `billing`, `quota` or `outage`.
    cause: str | None
    usage: dict[str, float]
    denied: tuple[str, ...]
    currency: str | None = None
    retry_after: float | None = None
    # The types of its last entries.
    types: frozenset[str] = frozenset()
    # What its agent has asked a person.
    question: Question | None = None

    @property
    def is_empty(self) -> bool:
        """Return whether the agent has said nothing and used no tool."""
        return not (self.output.strip() or self.types & {"tool_call", _EARLIER})

    def after(self, earlier: "Evidence | None") -> "Evidence":
        """Return the evidence of this turn and those before it. The first failure counts."""
        if earlier is None:
            return self
        return evolve(
            self if earlier.end.ok else earlier,
            output=(earlier.output + self.output)[-_CHARACTERS:],
            usage=dict(Counter[str](earlier.usage) + Counter[str](self.usage)),
            denied=tuple(dict.fromkeys((*earlier.denied, *self.denied))),
            currency=self.currency or earlier.currency,
            types=self.types | earlier.types,
            question=self.question or earlier.question,
        )

    @property
    def reason(self) -> str:
        """Why the turn ended, in words for the user."""
        return why(self.end)


def why(end: TurnEnd) -> str:
    """Return why a turn ended, in words."""
    return end.message or (f"exit code {end.exit_code}" if end.exit_code else end.stop_reason)


@frozen
class TurnReport:
    """What a turn has cost so far; or if this `is_final`, in all, and what it was denied."""

    cost: float | None
    currency: str | None
    is_final: bool
    denied: tuple[str, ...] = ()


@frozen
class Progress:
    """How far a turn has got. `evidence` is None until it has ended."""

    # Whether a runner holds the session, so that more may be stored.
    held: bool
    # The length of the session's transcript.
    size: int
    accepted: bool
    runner_id: str = ""
    evidence: Evidence | None = None
    # The turn that was queued next, once this one has ended.
    next_turn: str | None = None


def read_progress(db: Connection, tenant: str, session_id: str, turn_id: str) -> Progress:
    """Return what is stored of a turn. An unknown session counts as one that has ended."""
    # The session is read first. If it is over by then, the turn's row is final too.
    return progress_in(db, placement.find_session(db, tenant, session_id), turn_id)


def progress_in(db: Connection, session: Row | None, turn_id: str) -> Progress:
    """Return what is stored of a turn, given its session's row. With none, it has ended."""
    if session is None:
        return Progress(False, 0, False)
    turn = turns.find(db, session.id, turn_id)
    progress = Progress(session.held, session.size, turn is not None, session.runner_id)
    if turn is None or (end := turns.outcome(turn)) is None:
        return progress
    found = _gather(end, _last_entries(db, turn))
    return evolve(progress, evidence=found, next_turn=turns.following(db, turn))


def progress_from_news(news: object, turn_id: str) -> Progress | None:
    """Return the progress of a turn if one commit has brought all of it, and otherwise None."""
    if not isinstance(news, Appended):
        return None
    places = {e["type"]: at for at, e in enumerate(news.entries) if e.get("turn_id") == turn_id}
    if "prompt" not in places or "turn_end" not in places:
        return None
    entries = news.entries[: places["turn_end"] + 1]
    end = turns.outcome_of_entry(entries[-1])
    evidence = _gather(end, entries[places["prompt"] + 1 :][-_ENTRIES:])
    later = (
        e.get("turn_id") for e in news.entries[places["prompt"] + 1 :] if e["type"] == "prompt"
    )
    return Progress(news.held, news.size, True, evidence=evidence, next_turn=next(later, None))


def runs_a_tool(db: Connection, tenant: str, session_id: str, turn_id: str) -> bool:
    """Return whether the agent has begun a tool call in this turn, and has not reported its end."""
    session, turn = (
        placement.find_session(db, tenant, session_id),
        turns.find(db, session_id, turn_id),
    )
    if session is None or turn is None or turn.prompt_seq is None:
        return False
    statuses, after = {}, max(turn.prompt_seq, session.last_seq - _ENTRIES_OF_TOOLS)
    for entry in _entries(db, session_id, after, session.last_seq):
        if entry["type"] == "tool_call" and "status" in entry:
            statuses[str(entry.get("id"))] = entry["status"]
    return any(status in ("pending", "in_progress") for status in statuses.values())


def cost_so_far(
    db: Connection, tenant: str, session_id: str, turn_id: str, after: int
) -> tuple[float, int]:
    """Return the highest cost that a turn reports after this entry, and the last entry read."""
    session, turn = (
        placement.find_session(db, tenant, session_id),
        turns.find(db, session_id, turn_id),
    )
    if session is None or turn is None or turn.prompt_seq is None:
        return 0, after
    entries = _entries(db, session_id, max(after, turn.prompt_seq), session.last_seq)
    costs = (_amount(e.get("turn_cost")) for e in entries if e.get("turn_id") == turn_id)
    return max(filter(None, costs), default=0), session.last_seq


def turn_reports(db: Connection, session_id: str, after: int, through: int) -> Iterator[TurnReport]:
    """Yield what these entries say about their turns."""
    for entry in _entries(db, session_id, after, through):
        if entry["type"] == "turn_end":
            yield TurnReport(_usage(entry).get("cost"), _currency(entry), True, _denied(entry))
        elif entry["type"] == "usage":
            yield TurnReport(_amount(entry.get("turn_cost")), _currency(entry), is_final=False)


def last_output(db: Connection, session_id: str) -> str:
    """Return the end of what a session's last turn wrote."""
    turn = turns.last(db, session_id)
    return _gather(TurnEnd(""), _last_entries(db, turn)).output if turn else ""


def closing_message(db: Connection, session_id: str) -> str:
    """Return what an agent said last in a session: after its tool calls, or else on its stdout."""
    turn, text = turns.last(db, session_id), ""
    first, through = (turn.prompt_seq or 0, turn.end_seq or 0) if turn else (0, 0)
    while through > first:
        after = max(through - _ENTRIES, first)
        for entry in reversed(list(_entries(db, session_id, after, through))):
            if entry["type"] == "tool_call" and text.strip():
                return _as_body(text)
            said = entry["type"] == "message" or entry.get("stream") == "stdout"
            if said and isinstance(entry.get("text"), str):
                text = entry["text"] + text
            if len(text) > _CHARACTERS:
                tail = text[-_CHARACTERS:]
                return _as_body(f"[...]\n{tail.partition(chr(10))[2].strip() or tail}")
        through = after
    return _as_body(text)


def _as_body(text: str) -> str:
    return replace_surrogates(text).replace("\0", "").strip()


def _last_entries(db: Connection, turn: Row) -> Iterator[dict[str, Any]]:
    through = turn.end_seq or 0
    return _entries(db, turn.session_id, max(through - _ENTRIES, turn.prompt_seq or 0), through)


def _entries(db: Connection, session_id: str, after: int, through: int) -> Iterator[dict[str, Any]]:
    while after < through and (page := archive.page(db, session_id, after, through)):
        for stored in page[: through - after]:
            yield json.loads(stored.entry_json)
        after = page[-1].entry_seq


def _gather(end: TurnEnd, entries: Iterable[dict[str, Any]]) -> Evidence:
    """Sum up the last entries of a turn, which end with its `turn_end`."""
    last: dict[str, Any] = {"cause": "runner"}  # Only a lost turn has an outcome and no entry.
    output, types = "", []
    for last in entries:
        types.append(last["type"])
        if last["type"] in ("output", "message") and isinstance(last.get("text"), str):
            output = (output + last["text"])[-_CHARACTERS:]
    return Evidence(
        end,
        replace_surrogates(output),
        last.get("cause"),
        _usage(last),
        _denied(last),
        currency=_currency(last),
        retry_after=_amount(last.get("retry_after")),
        types=frozenset([*types, _EARLIER] if len(types) >= _ENTRIES else types),
        question=_question(last),
    )


# Any runner may have written the entries, so their types and sizes are checked.
def _amount(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < 1e12 else None


def _currency(entry: dict[str, Any]) -> str | None:
    currency = entry.get("currency")
    return replace_surrogates(currency[:20]) if isinstance(currency, str) else None


def _question(entry: dict[str, Any]) -> Question | None:
    match entry.get(QUESTION_FIELD):
        case {"text": str(text), "options": list(options)}:
            shown = (_as_body(str(each)[:MAX_OPTION_BYTES]) for each in options[:MAX_OPTIONS])
            return Question(_as_body(text[:MAX_QUESTION_BYTES]), tuple(filter(None, shown)))
    return None


def _usage(entry: dict[str, Any]) -> dict[str, float]:
    usage = entry.get("usage")
    return {
        replace_surrogates(name[:50]): value
        for name, value in (list(usage.items())[:20] if isinstance(usage, dict) else ())
        if _amount(value) is not None
    }


def _denied(entry: dict[str, Any]) -> tuple[str, ...]:
    if type(denied := entry.get("denied")) is not list:
        return ()
    return tuple(replace_surrogates(str(each)[:200]) for each in denied[:20])
