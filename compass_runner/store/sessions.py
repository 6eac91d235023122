"""The rows of sessions: making, holding, listing and pruning them."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, delete, desc, false, select, true, tuple_, update

from ..protocol.api import NewSession
from ..protocol.errors import Code, CompassError
from .changes import announce
from .peers import IS_LIVE
from .placement import CHANGE_SESSION, find_container, find_session
from .prepared import Prepared, Row
from .schema import claims, entries, entry_keys, peers, plans, segments, sessions, steps, turns
from .tokens import Identity

_ADD = Prepared.insert_unless_there(sessions)
_HELD_IN = Prepared(
    select(sessions.c.id).where(
        sessions.c.tenant == bindparam("tenant"),
        sessions.c.held == true(),
        sessions.c.container_name == bindparam("container"),
    )
)


def derived_id(*parts: str) -> str:
    """Return an id that is the same each time a request is retried, even on another server."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def id_for(tenant: str, request_id: str) -> str:
    """Return the id of the session that a `start` with this request id makes."""
    return f"s-{derived_id(tenant, request_id)[:16]}"


def held_in(db: Connection, tenant: str, container: str) -> Sequence[str]:
    """Return the ids of the sessions that a runner holds in this container."""
    return [row.id for row in _HELD_IN.all(db, tenant=tenant, container=container)]


def get(db: Connection, tenant: str, session_id: str) -> Row:
    """Return a tenant's session, or raise `NOT_FOUND`."""
    if (session := find_session(db, tenant, session_id)) is None:
        raise CompassError(Code.NOT_FOUND, f"no session {session_id}; `status` lists them")
    return session


def create(db: Connection, who: Identity, session_id: str, new: NewSession) -> Row:
    """Write a session's row, before its runner hears of it. A retry gets the existing row.

    This raises `NOT_FOUND` if the container is unknown.
    """
    if (session := find_session(db, who.tenant, session_id)) is not None:
        return session
    if (container := find_container(db, who.tenant, new.container_name)) is None:
        raise CompassError(Code.NOT_FOUND, f"no container {new.container_name}; provision it first")
    owner = Identity(who.tenant, container.account)
    add(db, owner, session_id, new, container.runner_id, container.labels)
    return get(db, who.tenant, session_id)


def add(
    db: Connection,
    owner: Identity,
    session_id: str,
    new: NewSession,
    runner_id: str,
    labels: Sequence[str],
) -> None:
    """Write a new session's row, given the owner, the runner and the labels of its container."""
    _ADD.run(
        db,
        id=session_id,
        tenant=owner.tenant,
        account=owner.account,
        runner_id=runner_id,
        container_name=new.container_name,
        agent=new.agent,
        env=new.env,
        labels=labels,
        max_peers=new.max_peers,
        peer_depth=new.peer_depth,
        updated_at=time.time(),
    )


def held_by(db: Connection, runner_id: str) -> list[Row]:
    """Lock and return the sessions that a runner holds."""
    query = select(sessions).where(sessions.c.runner_id == runner_id, sessions.c.held == true())
    return list(db.execute(query.order_by(sessions.c.id).with_for_update()))


def container_of(db: Connection, tenant: str, session_id: str) -> str | None:
    """Return the container in which a session is placed, or `None` if the session is unknown."""
    this = sessions.c.tenant == tenant, sessions.c.id == session_id
    name: str | None = db.scalar(select(sessions.c.container_name).where(*this))
    return name


def placed_in(db: Connection, tenant: str, name: str, among: Collection[str] | None) -> set[str]:
    """Return a container's sessions. Without `among`, this has to search all of the tenant's."""
    query = select(sessions.c.id).where(
        sessions.c.tenant == tenant, sessions.c.container_name == name
    )
    return set(db.scalars(query if among is None else query.where(sessions.c.id.in_(among))))


def hold_new(db: Connection, runner_id: str, session_id: str) -> bool:
    """Let a runner hold a session of its own that has no entries. Returns whether it is one.

    An enroll releases a new session if it runs before the runner has heard of that session. This
    undoes the release, once the runner turns out to have started it.
    """
    new = update(sessions).where(
        sessions.c.id == session_id, sessions.c.runner_id == runner_id, sessions.c.last_seq == 0
    )
    return db.execute(new.values(held=True, errored=False)).rowcount > 0


def set_agent(db: Connection, session_id: str, agent: str, env: Mapping[str, str]) -> None:
    """Have later resumes of a session use this agent and environment."""
    db.execute(update(sessions).where(sessions.c.id == session_id).values(agent=agent, env=env))


def step_in(db: Connection, tenant: str, container: str) -> Row | None:
    """Return the `id` and `plan_id` of the step of a running plan that has this container."""
    query = select(steps.c.id, steps.c.plan_id).where(
        claims.c.container == container,
        claims.c.plan_id == plans.c.id,
        claims.c.plan_id == steps.c.plan_id,
        claims.c.position == steps.c.position,
        plans.c.tenant == tenant,
        plans.c.state == "running",
    )
    return db.execute(query.limit(1)).first()


def release_errored(db: Connection, session_id: str) -> None:
    """End a runner's hold on a session whose lifetime failed before it wrote anything."""
    CHANGE_SESSION.run(db, session=session_id, held=False, errored=True)
    announce(db, f"session:{session_id}")


def release_unwritten(db: Connection, session_id: str) -> None:
    """End the hold on a stopped session that has no entries. Any that come are still stored."""
    new = update(sessions).where(sessions.c.id == session_id, sessions.c.last_seq == 0)
    db.execute(new.values(held=False, errored=True))


def drop_unstarted(db: Connection, session_id: str) -> None:
    """Delete a session whose `start` was refused, unless it has entries."""
    db.execute(delete(sessions).where(sessions.c.id == session_id, sessions.c.last_seq == 0))
    announce(db, f"session:{session_id}")


def clear_error(db: Connection, session_id: str) -> None:
    """Have an `ERRORED` session listed as `STOPPED`."""
    CHANGE_SESSION.run(db, session=session_id, errored=False)


def listed(
    db: Connection, tenant: str, recent: int, before: str | None = None
) -> tuple[list[Row], str | None]:
    """Return the newest sessions that are over, then all that are held, each oldest first.

    Also return the `before` of the next page, if there is one. Such a page has only sessions that
    are over.
    """
    age = sessions.c.updated_at, sessions.c.id
    newest = select(sessions).where(sessions.c.tenant == tenant).order_by(*map(desc, age))
    held = [] if before else db.execute(newest.where(sessions.c.held == true())).all()
    if before:
        last = get(db, tenant, before)
        newest = newest.where(tuple_(*age) < (last.updated_at, last.id))
    over = db.execute(newest.where(sessions.c.held == false()).limit(recent + 1)).all()
    rows = list({row.id: row for row in reversed([*held, *over[:recent]])}.values())
    return rows, over[recent - 1].id if 0 < recent < len(over) else None


def prune_some(db: Connection, tenant: str, before: float) -> int:
    """Delete some sessions that were over by `before`, and return how many.

    It deletes only a few, so that its transaction does not hold up the others for long. The
    session of an interrupted step stays, since it shows that the step has work to keep.
    """
    old = select(sessions.c.id).where(
        sessions.c.tenant == tenant,
        ~sessions.c.held,
        sessions.c.updated_at < before,
        sessions.c.id.not_in(select(claims.c.session_id)),
        sessions.c.id.not_in(select(peers.c.id).where(IS_LIVE)),
    )
    ids = db.scalars(old.limit(16).with_for_update()).all()
    for table in (entries, entry_keys, segments, turns):
        db.execute(delete(table).where(table.c.session_id.in_(ids)))
    db.execute(delete(sessions).where(sessions.c.id.in_(ids)))
    return len(ids)
