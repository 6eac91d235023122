"""Which servers are alive, and which of them holds each runner's link."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, delete, select, update

from .changes import announce
from .database import insert
from .prepared import Prepared
from .runners import RunnerRecord, list_all
from .schema import relays, runners, servers, sessions

_BEATS = Prepared(select(servers.c.id, servers.c.beat))
_POSTERS = Prepared(select(relays.c.origin).distinct())
_AT_EPOCH = update(runners).where(
    runners.c.id == bindparam("runner"), runners.c.epoch == bindparam("at")
)


def survey(db: Connection) -> tuple[list[RunnerRecord], dict[str, int]]:
    """Return every runner, and each server's count of heartbeats."""
    # A server that dies between its first post and its first heartbeat leaves only relay rows.
    beats = {row.origin: 0 for row in _POSTERS.all(db)} | {
        row.id: row.beat for row in _BEATS.all(db)
    }
    return list_all(db), beats


def holding_unwritten(db: Connection) -> set[str]:
    """Return the runners that hold a session with no entries, which they may not have heard of."""
    query = select(sessions.c.runner_id).where(sessions.c.held, sessions.c.last_seq == 0)
    return set(db.scalars(query))


def beat(db: Connection, server_id: str) -> None:
    """Add one to a server's count of heartbeats."""
    first = insert(db, servers).values(id=server_id, beat=1)
    db.execute(
        first.on_conflict_do_update(index_elements=["id"], set_={"beat": servers.c.beat + 1})
    )


def correct(db: Connection, holders: Mapping[tuple[str, int], str | None]) -> None:
    """Record which server holds each link. A runner that has left the given epoch is skipped."""
    for (runner_id, epoch), server_id in sorted(holders.items()):
        db.execute(_AT_EPOCH, {"runner": runner_id, "at": epoch, "server_id": server_id})
    announce(db, "runners")


def retire(db: Connection, server_id: str) -> None:
    """Forget a server, its links and its relayed commands. If it is alive, it writes them again."""
    db.execute(update(runners).where(runners.c.server_id == server_id).values(server_id=None))
    db.execute(delete(relays).where(relays.c.origin == server_id))
    db.execute(delete(servers).where(servers.c.id == server_id))
    announce(db, "runners")


def mark_lost(db: Connection, runner_id: str, epoch: int) -> bool:
    """Mark a runner as lost, or return false if it has come back since this epoch.

    It gets a new epoch, so that whatever it still sends on its old link is refused.
    """
    away = _AT_EPOCH.where(runners.c.server_id.is_(None))
    lost = {"runner": runner_id, "at": epoch, "epoch": epoch + 1, "lost": True}
    if not db.execute(away, lost).rowcount:
        return False
    announce(db, "runners")
    return True
