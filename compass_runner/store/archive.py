"""Reads and packs transcripts, which are stored as compressed segments and then a tail of rows."""

import json
import zlib

from sqlalchemy import Connection, bindparam, delete, select

from ..protocol import codec
from ..protocol.calls import StoredEntry
from ..protocol.limits import KiB, MiB
from .prepared import Prepared
from .schema import entries, segments

# Sizes are in characters. A segment is one page, so a read never unpacks more than it sends.
_PAGE_SIZE = 256 * KiB
_PAGE_ENTRIES = 4096
_MAX_TAIL = 4 * MiB

_AFTER = (entries.c.session_id == bindparam("session"), entries.c.seq > bindparam("after"))
_BETWEEN = (*_AFTER, entries.c.seq <= bindparam("through"))
_SIZES = Prepared(select(entries.c.seq, entries.c.size).where(*_BETWEEN).order_by(entries.c.seq))
_ROWS = Prepared(
    select(entries.c.seq, entries.c.entry_json, entries.c.checkpoint)
    .where(*_BETWEEN)
    .order_by(entries.c.seq)
)
_ADD_SEGMENT = Prepared(segments.insert())
_DELETE = Prepared(delete(entries).where(*_BETWEEN))
_SEGMENT = Prepared(
    select(segments.c.first_seq, segments.c.data)
    .where(segments.c.session_id == bindparam("session"), segments.c.last_seq > bindparam("after"))
    .order_by(segments.c.last_seq)
    .limit(1)
)


def _tail(db: Connection, session_id: str, after: int, through: int) -> list[StoredEntry]:
    """Return a page of rows from the tail. It has at least one row, if there is one."""
    span = {"session": session_id, "after": after, "through": min(through, after + _PAGE_ENTRIES)}
    total = 0
    for seq, size in _SIZES.all(db, **span):
        total += size
        if total > _PAGE_SIZE:
            span["through"] = max(seq - 1, after + 1)
            break
    return [StoredEntry(*row) for row in _ROWS.all(db, **span)]


def page(db: Connection, session_id: str, after: int, last_seq: int) -> list[StoredEntry]:
    """Return a page of entries in order, beginning with the one right after `after`."""
    if after >= last_seq:
        return []
    # Entries only ever move from the tail to a segment. So by looking in that order we find them,
    # even if they move in between.
    tail = _tail(db, session_id, after, last_seq)
    if tail and tail[0].entry_seq == after + 1:
        return tail
    return [each for each in _unpack(db, session_id, after) if each.entry_seq > after]


def page_ending_at(db: Connection, session_id: str, through: int) -> list[StoredEntry]:
    """Return up to a page of entries in order, of which the last is number `through`."""
    after, total = through, 0
    span = {"session": session_id, "after": through - _PAGE_ENTRIES, "through": through}
    for seq, size in reversed(_SIZES.all(db, **span)):
        if (total := total + size) > _PAGE_SIZE and after < through:
            break
        after = seq - 1
    if found := _ROWS.all(db, **span | {"after": after}):
        return [StoredEntry(*row) for row in found]
    return [each for each in _unpack(db, session_id, through - 1) if each.entry_seq <= through]


def _unpack(db: Connection, session_id: str, after: int) -> list[StoredEntry]:
    """Return the whole segment that holds the entry right after `after`."""
    segment = _SEGMENT.first(db, session=session_id, after=after)
    if segment is None:  # The session has just been pruned.
        return []
    packed = enumerate(json.loads(zlib.decompress(segment.data)), segment.first_seq)
    return [StoredEntry(seq, text, checkpoint) for seq, (text, checkpoint) in packed]


def compact(
    db: Connection, session_id: str, archived: int, tail_size: int, checkpoint: int
) -> tuple[int, int]:
    """Move entries from the tail into segments, and return the new `archived` and `tail_size`.

    It moves those before the checkpoint, and the oldest of a long tail, in the caller's
    transaction.
    """
    while (behind := archived < checkpoint - 1) or tail_size > _MAX_TAIL:
        through = checkpoint - 1 if behind else archived + _PAGE_ENTRIES
        moving = _tail(db, session_id, archived, through)
        text = codec.dumps([(entry.entry_json, entry.checkpoint) for entry in moving])
        span = {"first_seq": archived + 1, "last_seq": moving[-1].entry_seq}
        data = zlib.compress(text.encode(), level=1)
        _ADD_SEGMENT.run(db, session_id=session_id, data=data, **span)
        _DELETE.run(db, session=session_id, after=archived, through=span["last_seq"])
        archived = span["last_seq"]
        tail_size -= sum(len(entry.entry_json) for entry in moving)
    return archived, tail_size
