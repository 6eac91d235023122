"""Who is calling, what it may spawn, and which peers it may touch."""

from attrs import frozen
from sqlalchemy import Connection

from ..protocol.errors import Code, CompassError
from ..store import claims, peers, placement, plans, steps
from ..store.placement import Lease
from ..store.prepared import Row


@frozen(kw_only=True)
class Parent:
    """A live session that may have peers."""

    session: Row
    # This is the session at the top of the tree. All peers below it share its limits.
    root: Row
    # The paths of the parent's descendants begin with this.
    prefix: str
    max_peers: int
    max_depth: int
    # These two are set if the root is the session of a step.
    plan: Row | None = None
    step: Row | None = None

    @property
    def depth(self) -> int:
        """Return how far below the root it is."""
        return self.prefix.count("/")


def identify(db: Connection, lease: Lease, session_id: str) -> Parent:
    """Return the caller. Raises `PERMISSION_DENIED` unless this runner holds that session."""
    session = root = placement.find_session(db, lease.tenant, session_id)
    if session is None or not session.held or session.runner_id != lease.runner_id:
        raise placement.denied()
    prefix = ""
    if own := peers.find(db, session_id):
        root, prefix = placement.find_session(db, lease.tenant, own.root_id), f"{own.path}/"
        if own.state not in peers.ACTIVE or not is_in_lifetime(root, own.root_base):
            raise CompassError(Code.FAILED_PRECONDITION, "you are being stopped; end your turn")
    assert root is not None
    limits, plan, step = (root.max_peers or 0, root.peer_depth or 1), None, None
    claim = claims.in_container(db, root.tenant, root.container_name)
    if claim is not None and claim.session_id == root.id:  # A check has another session.
        plan, step = plans.get(db, claim.plan_id), steps.get(db, claim.plan_id, claim.position)
        options = plans.options(plan)
        limits = options.max_peers, options.peer_depth
    max_peers, max_depth = limits
    return Parent(
        session=session,
        root=root,
        prefix=prefix,
        max_peers=max_peers,
        max_depth=max_depth,
        plan=plan,
        step=step,
    )


def is_in_lifetime(session: Row | None, base: int) -> bool:
    """Return whether the session is still in the lifetime that had this base."""
    return session is not None and session.held and session.base == base


def named(db: Connection, parent: Parent, name: str) -> Row:
    """Return the parent's descendant of this name, which may have ended. Raises `NOT_FOUND`."""
    return _require_descendant(db, parent, peers.newest_at(db, parent.root, parent.prefix + name))


def with_id(db: Connection, parent: Parent, peer_id: str) -> Row:
    """Return the parent's descendant that has this session id. Raises `NOT_FOUND`."""
    return _require_descendant(db, parent, peers.find(db, peer_id))


def _require_descendant(db: Connection, parent: Parent, peer: Row | None) -> Row:
    """Raise the same error for another's peer as for none, so that it tells nothing."""
    if peer is None or not _descends(db, peer, parent):
        raise CompassError(Code.NOT_FOUND, "you have no peer of that name; list_peers lists yours")
    return peer


def _descends(db: Connection, peer: Row | None, parent: Parent) -> bool:
    while peer is not None and peer.parent_id != parent.session.id:
        peer = peers.find(db, peer.parent_id)
    return peer is not None and peer.parent_base == parent.session.base


def descendants(db: Connection, parent: Parent) -> list[Row]:
    """Return those that have not ended."""
    return [
        peer
        for peer in peers.live_under(db, parent.root.id)
        if peer.state in peers.ACTIVE and _descends(db, peer, parent)
    ]
