"""Commands on their way from one server to the one that holds the link, and their replies."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, delete, select, update

from .changes import announce
from .database import insert
from .prepared import Prepared, Row
from .schema import relays, runners

# The server that posted a command, and its number there.
Key = tuple[str, int]

_THIS = relays.c.origin == bindparam("server"), relays.c.seq == bindparam("number")
_INBOUND = Prepared(
    select(relays.c.origin, relays.c.seq)
    .where(relays.c.runner_id == runners.c.id, runners.c.server_id == bindparam("server"))
    .where(relays.c.reply.is_(None))
    .order_by(relays.c.origin, relays.c.seq)
)
_FIND = Prepared(select(relays).where(*_THIS))
_OUTBOUND = Prepared(
    select(relays.c.seq, relays.c.reply).where(relays.c.origin == bindparam("server"))
)


def topic(server_id: str) -> str:
    """Return the topic that wakes a server's relay."""
    return f"relay:{server_id}"


def inbound(db: Connection, server_id: str, taken: Collection[Key]) -> list[Row]:
    """Return the unanswered commands for this server's runners that it has not taken, in order."""
    keys = _INBOUND.all(db, server=server_id)
    new = ({"server": origin, "number": seq} for origin, seq in keys if (origin, seq) not in taken)
    return [row for key in new if (row := _FIND.first(db, **key))]


def outbound(db: Connection, server_id: str) -> dict[int, str | None]:
    """Return the numbers of the commands that this server has posted, each with any reply."""
    return {row.seq: row.reply for row in _OUTBOUND.all(db, server=server_id)}


def exchange(
    db: Connection,
    server_id: str,
    posts: Sequence[Mapping[str, object]],
    withdrawn: Collection[int],
    replies: Mapping[Key, str],
) -> None:
    """Post a server's new commands, delete its `withdrawn` ones, and store replies to others'."""
    if posts:
        db.execute(insert(db, relays).values(origin=server_id).on_conflict_do_nothing(), posts)
        holders = select(runners.c.server_id).where(
            runners.c.id.in_({post["runner_id"] for post in posts})
        )
        for holder in set(db.scalars(holders)):
            announce(db, topic(holder))
    if withdrawn:
        gone = [{"server": server_id, "number": seq} for seq in sorted(withdrawn)]
        db.execute(delete(relays).where(*_THIS), gone)
    for (origin, seq), reply in sorted(replies.items()):
        db.execute(update(relays).where(*_THIS), {"server": origin, "number": seq, "reply": reply})
        announce(db, topic(origin))
