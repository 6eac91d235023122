"""The writes that add a peer and move it through its phases.

Each takes the scheduling lock first, so the caps hold across servers, and each may be repeated.
"""

from attrs import evolve
from sqlalchemy import Connection

from ..agents.interface import MODEL_VARIABLE
from ..display.facts import money
from ..plans.policy.spending import refusal
from ..plans.transactions import spending
from ..protocol import codec
from ..protocol.api import NewSession
from ..protocol.commands import Begin, PlanSetup
from ..protocol.errors import Code, CompassError
from ..protocol.peers import PEER_CONTAINER, PEER_TOOLS, DespawnPeer, SpawnPeer
from ..protocol.workspaces import Workspace
from ..server.scope import Scope
from ..server.transactions import place_new
from ..store import claims, events, peers, placement, plans, scheduling, sessions, steps, turns
from ..store.changes import announce
from ..store.peers import Phase
from ..store.placement import Lease
from ..store.prepared import Row
from ..store.scheduling import Needs, NoRunner
from ..store.sessions import derived_id
from ..store.tokens import Identity
from . import parents
from .parents import Parent
from .watching import Tally


class CapReached(CompassError):
    """The spend cap allows no further turn to the peers under this root."""

    def __init__(self, root_id: str) -> None:
        super().__init__(
            Code.RESOURCE_EXHAUSTED,
            "the plan has reached its spend cap; take the patches of idle peers and end your turn."
            " Your work is kept, and you go on once the cap is raised",
        )
        self.root_id = root_id


def spawn(db: Connection, lease: Lease, scope: Scope, call: SpawnPeer) -> tuple[Parent, Row]:
    """Add a peer and give it a place on a runner, or return the one that this call has added.

    It never waits for a place. The parents that hold the places may be waiting for their peers.
    """
    scheduling.lock(db)
    parent = parents.identify(db, lease, call.session_id)
    peer_id = sessions.id_for(lease.tenant, f"{call.session_id} {call.key}")
    if repeated := peers.find(db, peer_id):
        return parent, repeated
    agent, path = call.agent or parent.session.agent, parent.prefix + call.name
    digest = derived_id(call.session_id, agent, call.prompt)
    if (same := peers.newest_at(db, parent.root, path)) and same.state in peers.ACTIVE:
        if same.digest == digest:  # The agent itself has repeated its call.
            return parent, same
        raise CompassError(
            Code.ALREADY_RUNNING,
            f"you already have a peer named {call.name}; use message_peer, or another name",
        )
    _require_room(db, parent, scope)
    check_spend_cap(db, parent)
    who = Identity(lease.tenant, parent.session.account)
    begin = _first_command(parent, peer_id, agent, call)
    runner_id = _place(db, who, scope, parent, begin)
    new = NewSession(begin.container_name, agent, begin.env)
    sessions.add(db, who, peer_id, new, runner_id, parent.root.labels)
    peers.add(
        db,
        id=peer_id,
        tenant=who.tenant,
        account=who.account,
        scope=scope.name,
        root_id=parent.root.id,
        root_base=parent.root.base,
        parent_id=parent.session.id,
        parent_base=parent.session.base,
        path=path,
        plan_id=parent.plan and parent.plan.id,
        step_id=parent.step and parent.step.id,
        runner_id=runner_id,
        container=begin.container_name,
        agent=agent,
        digest=digest,
        command=codec.unstructure(begin),
    )
    peer = peers.get(db, peer_id)
    _add_event(db, peer, "peer.spawned", f"{agent}, on the runner {runner_id}")
    return parent, peer


def _require_room(db: Connection, parent: Parent, scope: Scope) -> None:
    if parent.max_peers == 0 or parent.depth >= parent.max_depth:
        raise CompassError(Code.PERMISSION_DENIED, "you may not spawn peers; do the work yourself")
    live = [each for each in peers.live_under(db, parent.root.id) if each.scope == scope.name]
    if len(live) >= parent.max_peers:
        raise CompassError(
            Code.RESOURCE_EXHAUSTED,
            f"the limit of {parent.max_peers} live peers is reached, and idle ones count; free a"
            " place with despawn_peer, reuse a peer with message_peer, or do the work yourself",
        )


def check_spend_cap(db: Connection, parent: Parent) -> None:
    """Raise `CapReached` if the plan's spend cap allows no further turn."""
    plan = parent.plan
    if plan and plan.spend_cap is not None and refusal(spending.total(db, plan.id), plan.spend_cap):
        raise CapReached(parent.root.id)


def note_capped(db: Connection, root_id: str) -> None:
    """Store that a step is not done when its turn ends, since it lacks the work of a peer."""
    plans.lock(db)
    claims.mark_capped(db, root_id)


def _first_command(parent: Parent, peer_id: str, agent: str, call: SpawnPeer) -> Begin:
    env = dict(parent.session.env)
    if agent != parent.session.agent:  # Another agent would not know the model.
        env.pop(MODEL_VARIABLE, None)
    begin = Begin(
        container_name=PEER_CONTAINER + peer_id.removeprefix("s-"),
        session_id=peer_id,
        text=call.prompt,
        commit=call.commit,
        agent=agent,
        env=env,
        workspace=Workspace(),
        gateway=(PEER_TOOLS,) if parent.depth + 1 < parent.max_depth else (),
    )
    if parent.plan is None or parent.step is None:
        return begin
    options = plans.options(parent.plan)
    if options.workspace.repository is not None:
        workspace = evolve(options.workspace, branch=parent.plan.branch)
    else:  # In the parent's own folder, it would change the parent's files.
        workspace = Workspace() if options.workspace.in_place else options.workspace
    # A set-up that is written for the project would fail in an empty folder.
    script = None if options.workspace.in_place else options.setup
    return evolve(
        begin,
        workspace=workspace,
        setup=PlanSetup(script, options.env) if script else None,
        timeout=steps.definition(parent.step).timeout,
    )


def _place(db: Connection, who: Identity, scope: Scope, parent: Parent, begin: Begin) -> str:
    needs = Needs(
        runner_id=scope.runner_id,
        is_local=scope.is_local,
        agent=begin.agent,
        labels=tuple(parent.root.labels),
        workspaces=begin.workspace != Workspace(),
        features=("begin", "repair", "gateway", *(["setup"] if begin.setup else [])),
    )
    try:
        return place_new(db, who, begin.container_name, needs).id
    except NoRunner as error:
        why = error.message.partition(";")[0]  # The rest is advice for an operator.
        raise CompassError(
            Code.RESOURCE_EXHAUSTED,
            f"no runner can take this peer now, since {why}; do the work yourself",
        ) from None


def first_command(peer: Row) -> Begin:
    """Return the command that starts a live peer. Once that has run, it has no text."""
    return codec.structure(peer.command, Begin, "command")


def may_be_starting(peer: Row) -> bool:
    """Return whether the peer's first command may still be under way."""
    return bool(peer.command and peer.command["text"])


def note_started(db: Connection, peer_id: str, turn_id: str) -> None:
    """Store that the peer's runner has accepted its first turn."""
    scheduling.lock(db)
    if (peer := peers.get(db, peer_id)).state == Phase.STARTING:
        # The transcript has the prompt now, with its secrets masked.
        peers.change(db, peer, state=Phase.STARTED, command=peer.command | {"text": ""})
        note_turn(db, peer_id, turn_id)


def note_turn(db: Connection, peer_id: str, turn_id: str) -> None:
    """Store that the peer's runner has accepted a turn."""
    scheduling.lock(db)
    peer = peers.get(db, peer_id)
    turns.note_accepted(db, peer.tenant, peer.id, turn_id)
    peers.change(db, peer, unread=True)
    _add_event(db, peer, "peer.working", None, turn_id)


def note_read(db: Connection, peer_id: str) -> None:
    """Store that an ancestor has the peer's result, or does not want it."""
    scheduling.lock(db)
    peers.change(db, peers.get(db, peer_id), unread=False)


def note_tally(db: Connection, peer_id: str, tally: Tally) -> None:
    """Store what a peer has cost and been denied so far, and add the new cost to its plan."""
    scheduling.lock(db)
    peer = peers.get(db, peer_id)
    if (more := (tally.cost or 0) - (peer.cost or 0)) < 0:  # Another server has counted further.
        return
    peers.change(db, peer, cost=tally.cost, currency=tally.currency, denied=tally.denied)
    if peer.plan_id and plans.exists(db, peer.plan_id):
        new_currency = None if tally.currency == peer.currency else tally.currency
        spending.add(db, plans.get(db, peer.plan_id), more, new_currency)


def despawn(db: Connection, lease: Lease, call: DespawnPeer) -> Row:
    """Have one of the caller's descendants ended, and return it."""
    peer = parents.with_id(db, parents.identify(db, lease, call.session_id), call.peer_id)
    if peer.state in peers.ACTIVE:
        end(db, peer.id, "it was despawned")
        note_read(db, peer.id)
    return peer


def end(db: Connection, peer_id: str, reason: str) -> None:
    """Have a peer and its descendants stopped and removed. The first reason is kept."""
    scheduling.lock(db)
    tree = peers.live_tree(db, peers.get(db, peer_id))
    peers.end(db, [each for each in tree if each.id == peer_id], reason)
    peers.end(db, [each for each in tree if each.id != peer_id], peers.PARENT_ENDED)


def note_ended(db: Connection, peer_id: str, *, is_removed: bool) -> None:
    """Free the peer's place. Unless it `is_removed`, a later task finishes that."""
    scheduling.lock(db)
    peer = peers.get(db, peer_id)
    if peer.state == Phase.ENDING:
        cost = f"; it cost {money(peer.cost, peer.currency)}" if peer.cost else ""
        owed = "" if is_removed else "; its runner has yet to confirm that it is gone"
        _add_event(db, peer, "peer.ended", f"{peer.reason}{cost}{owed}")
    if not turns.unended(db, peer.id):  # It may never have begun. If it has, entries will come.
        sessions.release_unwritten(db, peer.id)
    if is_removed:
        placement.drop_container(db, peer.tenant, peer.container, peer.runner_id)
    if peer.state != Phase.REMOVED:
        peers.change(db, peer, state=Phase.REMOVED if is_removed else Phase.STRANDED, command=None)
        announce(db, plans.WORK)  # A step may have been waiting for that place.


def _add_event(
    db: Connection, peer: Row, kind: str, message: str | None, turn_id: str | None = None
) -> None:
    if peer.plan_id and plans.exists(db, peer.plan_id):
        about = {"peer": peer.path, "session_id": peer.id, "turn_id": turn_id}
        events.add(db, peer.plan_id, events.event(kind, peer.step_id or None, message, **about))
