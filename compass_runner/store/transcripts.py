"""`gapless` and `one-lifetime`: the only code that adds to a transcript.

A runner numbers each lifetime's entries from 1, and they are stored at the session's base plus that
number. Each entry has a key, by which a repeat is recognized and skipped. The lock on the session's
row orders a commit with a bind, which moves the base.
"""

import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from attrs import frozen
from sqlalchemy import Connection, Text, bindparam, select

from ..protocol import codec
from ..protocol.calls import NewEntry
from ..protocol.errors import Code, CompassError
from ..protocol.limits import MAX_MESSAGE_BYTES, MiB
from . import archive, turns
from .changes import announce
from .placement import CHANGE_SESSION, Lease, check_epoch, denied, find_session
from .prepared import Prepared, Row
from .schema import entries, entry_keys

# A statement that never changes has room for a fixed number of keys. Those not given are NULL.
_KEY_SLOTS = [f"key{number}" for number in range(64)]
_KNOWN_KEYS = Prepared(
    select(entry_keys.c.key).where(
        entry_keys.c.session_id == bindparam("session"),
        entry_keys.c.key.in_([bindparam(slot, type_=Text) for slot in _KEY_SLOTS]),
    )
)
_ADD_KEY = Prepared(entry_keys.insert())
_ADD_ENTRY = Prepared(entries.insert())


@frozen
class Appended:
    """The news of a commit that ends a turn or a lifetime, under the topic `end:SESSION`."""

    entries: Sequence[dict[str, Any]]
    # These are as in the session's row, after the commit.
    held: bool
    size: int


def commit(db: Connection, lease: Lease, session_id: str, offered: Sequence[NewEntry]) -> None:
    """Store those of a runner's entries that are new.

    This raises `Superseded` for a replaced link, `PERMISSION_DENIED` unless the runner holds the
    session, and `INVALID_ARGUMENT` for a gap or a malformed entry.
    """
    check_epoch(db, lease)
    session = find_session(db, lease.tenant, session_id, lock=True)
    if session is None:
        raise denied()
    # Keys come first: a repeat from before a bind would look like a new entry at the new base.
    new = _without_repeats(db, session, offered)
    # A session can move before its old runner hears the last acknowledgement. Only that runner
    # knows the keys, and a refusal would have it set aside entries that are safely stored.
    if session.runner_id != lease.runner_id and (new or not offered):
        raise denied()
    if not new:
        return
    # A reconcile may have released a new session whose `start` was then sent again.
    if not session.held and session.last_seq > 0:
        raise denied()
    for seq, entry in enumerate(new, session.last_seq + 1):
        if session.base + entry.entry_seq != seq:
            raise _invalid(entry, f"the next is {seq - session.base}")
    keys = [{"session_id": session_id, "key": entry.idempotency_key} for entry in new]
    _ADD_KEY.insert_all(db, keys)
    _append(db, session, new)


def fence(db: Connection, session: Row, why: str) -> None:
    """End a runner's hold, and write the ends that it never will. The row must be locked."""
    closing: list[dict[str, object]] = [{"type": "lost", "message": why}]
    for turn_id in turns.unended(db, session.id):
        end = {"stop_reason": "error", "exit_code": None, "cause": "runner", "message": why}
        closing.append({"type": "turn_end", "turn_id": turn_id, **end})
    closing.append({"type": "lifetime_end", "reason": "error", "message": why})
    _append(db, session, [NewEntry(1, codec.dumps(entry), "-", False) for entry in closing])


def _without_repeats(db: Connection, session: Row, offered: Sequence[NewEntry]) -> list[NewEntry]:
    new = {entry.idempotency_key: entry for entry in offered}
    keys = list(new) if session.last_seq else []  # With no entry stored, no key is.
    for at in range(0, len(keys), len(_KEY_SLOTS)):
        some = dict(zip_longest(_KEY_SLOTS, keys[at : at + len(_KEY_SLOTS)]))
        for row in _KNOWN_KEYS.all(db, session=session.id, **some):
            del new[row.key]
    return list(new.values())


def _append(db: Connection, session: Row, new: Sequence[NewEntry]) -> None:
    session_id, rows, parsed, ends = session.id, [], [], False
    change = {"held": True, "checkpoint_seq": session.checkpoint_seq}
    for seq, entry in enumerate(new, session.last_seq + 1):
        if not change["held"]:
            raise _invalid(entry, "nothing may follow lifetime_end")
        parsed.append(fields := _parse(entry))
        if fields["type"] == "lifetime_end":
            change |= {"held": False, "errored": fields.get("reason") == "error"}
        ends = ends or fields["type"] in ("turn_end", "lifetime_end")
        if entry.checkpoint:
            change["checkpoint_seq"] = seq
        rows.append(
            {
                "session_id": session_id,
                "seq": seq,
                "size": len(entry.entry_json),
                "checkpoint": entry.checkpoint,
                "entry_json": entry.entry_json,
            }
        )
    _ADD_ENTRY.insert_all(db, rows)
    turns.note_entries(db, session_id, enumerate(parsed, session.last_seq + 1))
    added = sum(row["size"] for row in rows)
    change["size"], tail_size = session.size + added, session.tail_size + added
    change["archived_seq"], change["tail_size"] = archive.compact(
        db, session_id, session.archived_seq, tail_size, change["checkpoint_seq"]
    )
    change |= {"last_seq": session.last_seq + len(rows), "updated_at": time.time()}
    CHANGE_SESSION.run(db, session=session_id, **change)
    announce(db, f"session:{session_id}")
    if ends:
        announce(db, f"end:{session_id}", Appended(parsed, change["held"], change["size"]))


def _parse(entry: NewEntry) -> dict[str, Any]:
    text = entry.entry_json
    if len(text) > MiB and len(codec.dumps(text).encode()) > MAX_MESSAGE_BYTES - MiB:
        raise _invalid(entry, "it is too large to be read back in one message")
    try:
        fields = codec.loads(text)
    except ValueError as error:
        raise _invalid(entry, f"entry_json is not JSON ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise _invalid(entry, "entry_json must be an object with a type")
    return fields


def _invalid(entry: NewEntry, problem: str) -> CompassError:
    return CompassError(Code.INVALID_ARGUMENT, f"entry_seq {entry.entry_seq}: {problem}")
