"""Reads from the transcript how a turn ended, what it cost, and the end of its output."""

import json
from typing import Any

from attrs import frozen
from sqlalchemy import Connection

from ..protocol.api import TurnEnd
from ..protocol.text import replace_surrogates
from ..store import archive, placement, turns

_ENTRIES = 64
_CHARACTERS = 4000


@frozen
class Evidence:
    """What is known of a turn that has ended."""

    end: TurnEnd
    output: str
    # This is `runner` if its runner went away, and `auth` or `quota` if its provider refused it.
    cause: str | None
    usage: dict[str, float]
    denied: tuple[str, ...]

    @property
    def reason(self) -> str:
        """Why the turn ended, in words for the user."""
        how = f"exit code {self.end.exit_code}" if self.end.exit_code else self.end.stop_reason
        return self.end.message or how


@frozen
class Progress:
    """How far a turn has got. `evidence` is None until it has ended."""

    # Whether a runner holds the session, so that more may be stored.
    held: bool
    entries: int
    accepted: bool
    runner_id: str = ""
    evidence: Evidence | None = None


def read_progress(db: Connection, tenant: str, session_id: str, turn_id: str) -> Progress:
    """Return what is stored of a turn. An unknown session counts as one that has ended."""
    # The session is read first. If it is over by then, the turn's row is final too.
    if (session := placement.find_session(db, tenant, session_id)) is None:
        return Progress(False, 0, False)
    turn = turns.find(db, session_id, turn_id)
    if turn is None or (end := turns.outcome(turn)) is None:
        return Progress(session.held, session.last_seq, turn is not None, session.runner_id)
    last: dict[str, Any] = {"cause": "runner"}  # Only a lost turn has an outcome and no entry.
    output, through = "", turn.end_seq or 0
    after = max(through - _ENTRIES, turn.prompt_seq or 0)
    while after < through and (page := archive.page(db, session_id, after, through)):
        for stored in page[: through - after]:
            last = json.loads(stored.entry_json)
            if last["type"] in ("output", "message") and isinstance(last.get("text"), str):
                output = (output + last["text"])[-_CHARACTERS:]
        after = page[-1].entry_seq
    output = replace_surrogates(output)
    evidence = Evidence(end, output, last.get("cause"), _usage(last), _denied(last))
    return Progress(session.held, session.last_seq, True, session.runner_id, evidence)


# Any runner may have written the entries, so their types and sizes are checked.
def _usage(entry: dict[str, Any]) -> dict[str, float]:
    usage = entry.get("usage")
    return {
        replace_surrogates(name[:50]): value
        for name, value in (list(usage.items())[:20] if isinstance(usage, dict) else ())
        if type(value) in (int, float) and 0 <= value < 1e12
    }


def _denied(entry: dict[str, Any]) -> tuple[str, ...]:
    if type(denied := entry.get("denied")) is not list:
        return ()
    return tuple(replace_surrogates(str(each)[:200]) for each in denied[:20])
