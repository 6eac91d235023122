"""One step's log: its events, each followed by the transcript of the turn that it names."""

import json
from collections.abc import AsyncIterator, Iterable

from attrs import asdict, evolve, frozen

from ...client import Client, Entry
from ...display.events import by_attempt, in_words
from ...display.text import timestamp
from ...protocol.errors import Code, CompassError
from ...protocol.plans import PlanEvent
from .transcript import TranscriptFormatter

_PARTS = {"step.working": "turn", "step.checking": "check", "peer.working": "peer"}


@frozen
class LogItem:
    """An event; or an `entry` of the turn that it names; or a `gap`, which says what is missing."""

    # This is 0 before the first attempt.
    attempt: int
    event: PlanEvent
    entry: Entry | None = None
    gap: str | None = None


async def read(client: Client, events: Iterable[PlanEvent]) -> AsyncIterator[LogItem]:
    """Yield what is stored of a step, given its events, in order."""
    for attempt, event in by_attempt(events):
        yield LogItem(attempt, event)
        if not (event.kind in _PARTS and event.turn_id):
            continue
        gap: str | None = "it has not ended, or its end is not stored"
        try:
            async for entry in client.transcript(str(event.session_id), turn=event.turn_id):
                gap = None if entry.data["type"] == "turn_end" else gap
                yield LogItem(attempt, event, entry)
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
            gap = "its session has been pruned"
        if gap:
            yield LogItem(attempt, event, gap=gap)


def as_json(item: LogItem) -> str:
    """Return one line, whose object has `event`, or else `entry` or `gap` with its turn."""
    if item.entry is None and item.gap is None:
        return json.dumps({"attempt": item.attempt, "event": asdict(item.event)}) + "\n"
    turn = {"part": _PARTS[item.event.kind], "session_id": item.event.session_id}
    turn |= {"peer": item.event.peer} if item.event.peer else {}
    entry = item.entry and {**item.entry.data, "entry_seq": item.entry.seq}
    what = {"entry": entry} if entry else {"gap": item.gap}
    return json.dumps({"attempt": item.attempt, **turn, **what}) + "\n"


class Formatter:
    """Formats a log for people: a heading for each event, and output as it was written."""

    def __init__(self) -> None:
        self._turn = TranscriptFormatter()
        self._mid_line = False

    def format(self, item: LogItem) -> str:
        """Return the text for the next item, which may be empty."""
        if item.entry is not None:
            text = self._turn.format(item.entry)
        else:
            self._turn = TranscriptFormatter()
            text = "\n" * self._mid_line + (f"[{item.gap}]\n" if item.gap else _heading(item))
        if text:
            self._mid_line = not text.endswith("\n")
        return text


def _heading(item: LogItem) -> str:
    event, below = item.event, ""
    if event.kind in _PARTS:
        part = f"turn of the peer {event.peer}" if event.peer else _PARTS[event.kind]
        what = f"{part}, in session {event.session_id}"
    elif event.kind == "step.set_up":
        what, below = "set-up", event.message or ""
    else:  # A failed set-up's output is in the message, and keeps its lines.
        first, _, below = (event.message or "").partition("\n")
        what = in_words(evolve(event, message=first))
    attempt = f"attempt {item.attempt}: " if item.attempt else ""
    return f"=== {timestamp(event.time)} {attempt}{what}\n{below}"
