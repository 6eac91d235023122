"""Queries on peers, the agents that other agents have spawned. `schema.peers` has the columns."""

import enum
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, case, delete, func, or_, select, update

from ..protocol.peers import PeerInfo
from .changes import announce
from .prepared import Prepared, Row
from .schema import peers, plans, runners, sessions

# This topic is announced when a peer has been added.
SPAWNED = "peers"
PARENT_ENDED = "its parent has ended"
# A step lists only so many of its newest peers.
_MOST_LISTED = 100


class Phase(enum.StrEnum):
    """A peer passes through these in order, and may skip any but the first and the last."""

    STARTING = "starting"
    STARTED = "started"
    # It is to be stopped and removed, and has its place until then.
    ENDING = "ending"
    # Its place is free, but its runner has yet to remove it or to send its last entries.
    STRANDED = "stranded"
    REMOVED = "removed"


ACTIVE = (Phase.STARTING, Phase.STARTED)
# These count against the cap on peers, and against their runner's places.
LIVE = (*ACTIVE, Phase.ENDING)
# A `Prepared` statement cannot hold the list of an `IN`.
IS_LIVE = or_(*(peers.c.state == each.value for each in LIVE))
IS_REMOVED = peers.c.state == Phase.REMOVED.value

# A peer is `held` while it has a turn, since its session stops once it has none.
_PEERS = select(peers, sessions.c.held).outerjoin(sessions, sessions.c.id == peers.c.id)
_GET = Prepared(_PEERS.where(peers.c.id == bindparam("peer")))
_LIVE_UNDER = Prepared(
    _PEERS.where(peers.c.root_id == bindparam("root"), IS_LIVE).order_by(peers.c.number)
)
_ROOTS_IN = Prepared(
    select(*sessions.c["id", "base"]).where(
        sessions.c.id.in_(select(peers.c.root_id).where(IS_LIVE)),
        sessions.c.tenant == bindparam("tenant"),
        sessions.c.container_name == bindparam("container"),
    )
)
_IS_LINKED = peers.c.runner_id.in_(select(runners.c.id).where(runners.c.server_id.is_not(None)))
_UNFINISHED = Prepared(
    select(peers.c.id, (IS_LIVE | _IS_LINKED).label("is_due")).where(
        peers.c.scope == bindparam("of"), IS_LIVE | (peers.c.state == Phase.STRANDED.value)
    )
)


def topic(root_id: str) -> str:
    """Return the topic that is announced when a peer under this root changes its phase."""
    return f"peers:{root_id}"


def add(db: Connection, **columns: object) -> None:
    """Add a peer that is starting. The caller holds the scheduling lock."""
    number = (db.scalar(select(func.max(peers.c.number))) or 0) + 1
    db.execute(peers.insert(), {**columns, "state": Phase.STARTING, "number": number})
    announce(db, SPAWNED)


def change(db: Connection, peer: Row, **columns: object) -> None:
    db.execute(update(peers).where(peers.c.id == peer.id), columns)
    announce(db, topic(peer.root_id))


def find(db: Connection, peer_id: str) -> Row | None:
    return _GET.first(db, peer=peer_id)


def get(db: Connection, peer_id: str) -> Row:
    return _GET.one(db, peer=peer_id)


def newest_at(db: Connection, root: Row, path: str) -> Row | None:
    """Return the last peer that has had this path during the root session's present lifetime."""
    query = _PEERS.where(
        peers.c.root_id == root.id, peers.c.root_base == root.base, peers.c.path == path
    )
    return db.execute(query.order_by(peers.c.number.desc()).limit(1)).first()


def live_under(db: Connection, root_id: str) -> Sequence[Row]:
    """Return the live peers that descend from this session, oldest first."""
    return _LIVE_UNDER.all(db, root=root_id)


def roots_in(db: Connection, tenant: str, container: str) -> Sequence[Row]:
    """Return the `id` and `base` of each session in this container that has live peers."""
    return _ROOTS_IN.all(db, tenant=tenant, container=container)


def live_tree(db: Connection, peer: Row) -> list[Row]:
    """Return those that are live among this peer and its descendants."""
    tree, ids = [], {peer.id}
    for each in live_under(db, peer.root_id):  # A parent comes before its children.
        if each.id in ids or each.parent_id in ids:
            tree.append(each)
            ids.add(each.id)
    return tree


def end(db: Connection, these: Sequence[Row], reason: str) -> None:
    """Have these peers stopped and removed. The caller holds the scheduling lock."""
    for peer in these:
        if peer.state in ACTIVE:
            is_busy = peer.state == Phase.STARTED and peer.held
            why = f"{reason}; its turn was cut short" if is_busy else reason
            change(db, peer, state=Phase.ENDING, reason=why)


def unfinished(db: Connection, scope: str) -> dict[str, bool]:
    """Map each of the scope's peers that is not removed to whether it can be worked on now."""
    return {row.id: bool(row.is_due) for row in _UNFINISHED.all(db, of=scope)}


def of_steps(db: Connection, plan_id: str, step_ids: Collection[str]) -> dict[str, list[PeerInfo]]:
    """Describe the newest peers of each of these steps that has had any, oldest first."""
    query = _PEERS.where(peers.c.plan_id == plan_id, peers.c.step_id.in_(step_ids))
    found: dict[str, list[PeerInfo]] = {}
    for row in db.execute(query.order_by(peers.c.number)):
        found.setdefault(row.step_id, []).append(info(row))
    return {step: its[-_MOST_LISTED:] for step, its in found.items()}


def keep_steps(db: Connection, plan_id: str, new_ids: Mapping[str, str]) -> None:
    """Follow an edit of the plan. `new_ids` maps the old id of each step that is still there."""
    of_plan = peers.c.plan_id == plan_id
    if old_ids := db.scalars(select(peers.c.step_id).where(of_plan).distinct()).all():
        moves = {old: new_ids.get(old, "") for old in old_ids}
        db.execute(update(peers).where(of_plan).values(step_id=case(moves, value=peers.c.step_id)))


def forget_unlisted(db: Connection) -> None:
    """Delete the removed peers that nothing lists, since their plan or their root is pruned."""
    has_no_root = peers.c.root_id.not_in(select(sessions.c.id))
    has_no_plan = func.coalesce(peers.c.plan_id, "").not_in(select(plans.c.id))
    db.execute(delete(peers).where(IS_REMOVED, has_no_root, has_no_plan))


def info(peer: Row, prefix: str = "") -> PeerInfo:
    """Describe a peer to the ancestor whose own peers' paths begin with `prefix`."""
    states = {Phase.STARTING: "starting", Phase.STARTED: "working" if peer.held else "idle"}
    return PeerInfo(
        name=peer.path.removeprefix(prefix),
        state=states.get(peer.state, "ended"),
        agent=peer.agent,
        session_id=peer.id,
        runner_id=peer.runner_id,
        cost=peer.cost,
        currency=peer.currency,
        denied=tuple(peer.denied or ()),
        unread=bool(peer.unread),
        reason=peer.reason,
    )
