"""`fail-closed`: which runner has each container and session, and so what it may do."""

import time
from collections.abc import Iterable

from attrs import frozen
from sqlalchemy import Connection, bindparam, delete, select, update

from ..protocol.errors import Code, CompassError
from .changes import announce
from .prepared import Prepared, Row
from .schema import containers, runners, sessions
from .tokens import Identity


@frozen
class Lease:
    """The authority of one link of one runner. The tenant comes from its token, not a frame."""

    runner_id: str
    tenant: str
    epoch: int


class Superseded(CompassError):
    """A later enroll has ended this lease, so nothing more can be written on its link."""


def denied() -> CompassError:
    """Return the one error for every refusal, which tells a runner nothing about what exists."""
    return CompassError(Code.PERMISSION_DENIED, "this runner may not act on that session")


_EPOCH = Prepared(
    select(runners.c.epoch).where(runners.c.id == bindparam("id")).with_for_update(read=True)
)
_THIS_SESSION = sessions.c.id == bindparam("id"), sessions.c.tenant == bindparam("tenant")
_SESSION = Prepared(select(sessions).where(*_THIS_SESSION))
_SESSION_LOCKED = Prepared(select(sessions).where(*_THIS_SESSION).with_for_update())
_CONTAINER = Prepared(
    select(containers).where(
        containers.c.tenant == bindparam("tenant"), containers.c.name == bindparam("name")
    )
)
_ADD_CONTAINER = Prepared.insert_unless_there(containers)
_DROP_CONTAINER = Prepared(
    delete(containers).where(
        containers.c.tenant == bindparam("t"),
        containers.c.name == bindparam("n"),
        containers.c.runner_id == bindparam("r"),
    )
)
CHANGE_SESSION = Prepared(update(sessions).where(sessions.c.id == bindparam("session")))


def check_epoch(db: Connection, lease: Lease) -> None:
    """Raise `Superseded` if the link has been replaced, so that its late write changes nothing."""
    runner = _EPOCH.first(db, id=lease.runner_id)
    if runner is None or runner.epoch != lease.epoch:
        raise Superseded(Code.UNAVAILABLE, "this link has been superseded; enroll again")


def find_session(db: Connection, tenant: str, session_id: str, *, lock: bool = False) -> Row | None:
    """Return a tenant's session, or `None`. With `lock`, lock its row for the transaction."""
    query = _SESSION_LOCKED if lock else _SESSION
    return query.first(db, id=session_id, tenant=tenant)


def find_container(db: Connection, tenant: str, name: str) -> Row | None:
    """Return a tenant's container, or `None`."""
    return _CONTAINER.first(db, tenant=tenant, name=name)


def authorize(
    db: Connection, lease: Lease, container_name: str, session_id: str, *, lock: bool = False
) -> Row:
    """Return a session if the runner may act on it in this container, or raise `denied()`.

    The runner must have the container, the container and the session must be of one account, and no
    other runner may hold the session.
    """
    session = find_session(db, lease.tenant, session_id, lock=lock)
    container = find_container(db, lease.tenant, container_name)
    if session is None or container is None:
        raise denied()
    if container.runner_id != lease.runner_id or container.account != session.account:
        raise denied()
    if session.held and session.runner_id != lease.runner_id:
        raise denied()
    return session


def authorize_placed(db: Connection, lease: Lease, container_name: str, session_id: str) -> Row:
    """Return a session that the runner may read. It must be placed in this container."""
    session = authorize(db, lease, container_name, session_id)
    if (session.runner_id, session.container_name) != (lease.runner_id, container_name):
        raise denied()
    return session


def bind(db: Connection, lease: Lease, container_name: str, session_id: str) -> None:
    """Place a session in a container, and number its next entries after the stored ones.

    This is the only code that moves a session or changes its base.
    """
    check_epoch(db, lease)
    session = authorize(db, lease, container_name, session_id, lock=True)
    placed = {"runner_id": lease.runner_id, "container_name": container_name}
    held = {"held": True, "errored": False, "base": session.last_seq, "updated_at": time.time()}
    CHANGE_SESSION.run(db, session=session_id, **placed, **held)
    announce(db, f"session:{session_id}")


def place_container(
    db: Connection, who: Identity, name: str, runner_id: str, labels: tuple[str, ...] = ()
) -> None:
    """Record that a container is on this runner, unless it already has a place."""
    place_containers(db, who, [name], runner_id, labels)


def place_containers(
    db: Connection,
    who: Identity,
    names: Iterable[str],
    runner_id: str,
    labels: tuple[str, ...] = (),
) -> None:
    """Record that a runner has these containers. No other code adds a container's row."""
    row = {"tenant": who.tenant, "account": who.account, "runner_id": runner_id, "labels": labels}
    _ADD_CONTAINER.run_each(db, [{"name": name, **row} for name in names])


def drop_container(db: Connection, tenant: str, name: str, runner_id: str) -> None:
    """Forget a container, unless it has been placed on another runner meanwhile."""
    _DROP_CONTAINER.run(db, t=tenant, n=name, r=runner_id)


def drop_containers_of(db: Connection, runner_id: str) -> None:
    """Forget every container of a runner."""
    db.execute(delete(containers).where(containers.c.runner_id == runner_id))
