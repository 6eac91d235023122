"""`fail-closed`: which runner has which container and session, and so what it may do."""

import time
from typing import Any

from attrs import frozen
from sqlalchemy import Connection, Row, bindparam, delete, select, update

from ..protocol.errors import Code, CompassError
from .changes import announce
from .database import insert
from .schema import containers, runners, sessions
from .tokens import Identity


@frozen
class Lease:
    """One link of one runner. Its tenant comes from its token, never from a frame."""

    runner_id: str
    tenant: str
    epoch: int


class Superseded(CompassError):
    """A later enroll has ended this lease, so nothing more can be written on its link."""


def denied() -> CompassError:
    """The one answer for every refusal, so that it tells a runner nothing about what exists."""
    return CompassError(Code.PERMISSION_DENIED, "this runner may not act on that session")


_EPOCH = select(runners.c.epoch).where(runners.c.id == bindparam("id")).with_for_update(read=True)
_SESSION = select(sessions).where(
    sessions.c.id == bindparam("id"), sessions.c.tenant == bindparam("tenant")
)
_SESSION_LOCKED = _SESSION.with_for_update()
_CONTAINER = select(containers).where(
    containers.c.tenant == bindparam("tenant"), containers.c.name == bindparam("name")
)
CHANGE_SESSION = update(sessions).where(sessions.c.id == bindparam("session"))


def check_epoch(db: Connection, lease: Lease) -> None:
    """A write that lands late, from a link that has been replaced, must change nothing."""
    if db.scalar(_EPOCH, {"id": lease.runner_id}) != lease.epoch:
        raise Superseded(Code.UNAVAILABLE, "this link has been superseded; enroll again")


def find_session(
    db: Connection, tenant: str, session_id: str, *, lock: bool = False
) -> Row[Any] | None:
    query = _SESSION_LOCKED if lock else _SESSION
    return db.execute(query, {"id": session_id, "tenant": tenant}).first()


def find_container(db: Connection, tenant: str, name: str) -> Row[Any] | None:
    return db.execute(_CONTAINER, {"tenant": tenant, "name": name}).first()


def authorize(
    db: Connection, lease: Lease, container_name: str, session_id: str, *, lock: bool = False
) -> Row[Any]:
    """The session, if the runner has this container and both are of one account, and no other
    runner holds it."""
    session = find_session(db, lease.tenant, session_id, lock=lock)
    container = find_container(db, lease.tenant, container_name)
    if session is None or container is None:
        raise denied()
    if container.runner_id != lease.runner_id or container.account != session.account:
        raise denied()
    if session.held and session.runner_id != lease.runner_id:
        raise denied()
    return session


def authorize_placed(
    db: Connection, lease: Lease, container_name: str, session_id: str
) -> Row[Any]:
    """For reads: the session must also be placed in this very container."""
    session = authorize(db, lease, container_name, session_id)
    if (session.runner_id, session.container_name) != (lease.runner_id, container_name):
        raise denied()
    return session


def bind(db: Connection, lease: Lease, container_name: str, session_id: str) -> None:
    """The only place where a session moves, or its base does."""
    check_epoch(db, lease)
    session = authorize(db, lease, container_name, session_id, lock=True)
    placed = {"runner_id": lease.runner_id, "container_name": container_name}
    held = {"held": True, "errored": False, "base": session.last_seq, "updated_at": time.time()}
    db.execute(CHANGE_SESSION, {"session": session_id, **placed, **held})
    announce(db, f"session:{session_id}")


def place_container(db: Connection, who: Identity, name: str, runner_id: str) -> Row[Any]:
    """Place it here unless it has a place. Returns its row either way."""
    row = {"tenant": who.tenant, "name": name, "account": who.account, "runner_id": runner_id}
    db.execute(insert(db, containers).on_conflict_do_nothing(), row)
    return db.execute(_CONTAINER, {"tenant": who.tenant, "name": name}).one()


_DROP_CONTAINER = delete(containers).where(
    containers.c.tenant == bindparam("t"),
    containers.c.name == bindparam("n"),
    containers.c.runner_id == bindparam("r"),
)


def drop_container(db: Connection, tenant: str, name: str, runner_id: str) -> None:
    db.execute(_DROP_CONTAINER, {"t": tenant, "n": name, "r": runner_id})
