"""An index of turns, so that nobody has to search a transcript for how one ended."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from ..protocol.api import TurnEnd
from .placement import find_session
from .prepared import Prepared, Row
from .schema import turns

_THIS = (turns.c.session_id == bindparam("session"), turns.c.turn_id == bindparam("turn"))
_FIND = Prepared(select(turns).where(*_THIS))
_ADD = Prepared.insert_unless_there(turns)
_CHANGE = Prepared(update(turns).where(*_THIS))


def find(db: Connection, session_id: str, turn_id: str) -> Row | None:
    return _FIND.first(db, session=session_id, turn=turn_id)


def first_known(db: Connection, session_id: str, turn_ids: Sequence[str]) -> str | None:
    return next((each for each in turn_ids if find(db, session_id, each) is not None), None)


def outcome(turn: Row) -> TurnEnd | None:
    if turn.outcome is None:
        return None
    stop_reason, exit_code, message = turn.outcome
    return TurnEnd(_sendable(stop_reason), exit_code, message and _sendable(message))


def _sendable(text: str) -> str:
    """An entry's JSON may escape a lone surrogate, which no frame can carry."""
    return text.encode(errors="replace").decode()


def note_accepted(db: Connection, tenant: str, session_id: str, turn_id: str) -> None:
    """So that the turn gets its end even if its runner is lost before sending any of it."""
    session = find_session(db, tenant, session_id, lock=True)
    if session is not None:
        lost = None if session.held else ["error", None, "its runner was lost"]
        _ADD.run(db, session_id=session_id, turn_id=turn_id, outcome=lost)


def note_entry(db: Connection, session_id: str, seq: int, entry: dict[str, Any]) -> None:
    """Take note of a `prompt` or a `turn_end`."""
    turn_id = entry.get("turn_id")
    if not isinstance(turn_id, str) or len(turn_id) > 128:
        return
    change: dict[str, object] = {"prompt_seq": seq}
    if entry["type"] == "turn_end":
        code, message = entry.get("exit_code"), entry.get("message")
        end = [str(entry.get("stop_reason")), code if type(code) is int else None]
        change = {"end_seq": seq, "outcome": [*end, message if isinstance(message, str) else None]}
    if not _CHANGE.run(db, session=session_id, turn=turn_id, **change):
        _ADD.run(db, session_id=session_id, turn_id=turn_id, **change)


def unended(db: Connection, session_id: str) -> Sequence[str]:
    query = select(turns.c.turn_id).where(
        turns.c.session_id == session_id, turns.c.outcome.is_(None)
    )
    return db.scalars(query.order_by(turns.c.prompt_seq.nulls_last())).all()
