"""Transactions that read from the store, ask `policy` what to do, and write the result.

Each is passed to `Store.write`, so it runs in a thread, and may be rolled back and run again.
"""

from collections.abc import Collection

from sqlalchemy import Connection

from ..protocol.calls import Enroll
from ..store import placement, presence, runners, scheduling, sessions, transcripts, turns
from ..store.placement import Lease
from ..store.runners import RunnerRecord
from ..store.scheduling import Needs
from ..store.tokens import Identity
from . import policy
from .scope import FLEET, Scope


def place(db: Connection, who: Identity, name: str, needs: Needs) -> str:
    """Return the runner that has this container, and first choose one if it has none.

    If no runner fits, this raises `NoRunner` before it has written anything.
    """
    scheduling.lock(db)
    if (row := placement.find_container(db, who.tenant, name)) is not None:
        return str(row.runner_id)
    return place_new(db, who, name, needs).id


def place_new(db: Connection, who: Identity, name: str, needs: Needs) -> RunnerRecord:
    """Place a container whose name is surely new. The caller holds the scheduling lock."""
    fit = policy.fitting_runners(runners.of_tenant(db, who.tenant, needs.runner_id), needs)
    chosen = fit[0]
    if len(fit) > 1 or chosen.max_sessions is not None:  # Otherwise no count could matter.
        loads = scheduling.loads(db, who.tenant)
        free = {each.id: each for each in policy.runners_with_room(fit, loads)}
        if not free:  # A step's sessions are not named, since they end by themselves.
            raise policy.no_room(each for one in fit for each in scheduling.stoppable(db, one.id))
        counts = scheduling.container_counts(db, who.tenant)
        chosen = free[policy.least_busy(list(free.values()), loads, counts)]
    placement.place_container(db, who, name, chosen.id, needs.labels)
    return chosen


def leave_if_draining(db: Connection, who: Identity, name: str, needs: Needs) -> None:
    """Place an unused container again if its runner is draining. Its files stay behind."""
    scheduling.lock(db)
    row = placement.find_container(db, who.tenant, name)
    if row is None or sessions.held_in(db, who.tenant, name):
        return
    if runners.is_draining(db, who.tenant, row.runner_id):
        placement.drop_container(db, who.tenant, name, row.runner_id)
        place(db, who, name, needs)


def enroll(
    db: Connection,
    tenant: str,
    hello: Enroll,
    starting: Collection[str],
    server_id: str,
    scope: Scope = FLEET,
) -> tuple[Lease, bool, tuple[str, ...]]:
    """Give a runner a new epoch, and make the store agree with what the runner says it has.

    `starting` are the sessions whose `start` it has not answered. This returns the link's lease,
    whether the runner was known, and the sessions that it must stop.
    """
    lease, known = runners.begin_epoch(db, tenant, hello, server_id, is_local=scope.is_local)
    placement.place_containers(db, Identity(tenant), hello.containers, hello.runner_id)
    restarted = known is not None and known.boot_id != hello.boot_id
    held = {session.id: session for session in sessions.held_by(db, hello.runner_id)}
    for session_id in sorted(policy.missing_sessions(hello, held, starting, restarted=restarted)):
        session = held[session_id]
        if session.last_seq > session.base or turns.unended(db, session_id):
            transcripts.fence(db, session, "its runner came back without it")
        else:  # Its start was cancelled before the agent wrote anything.
            sessions.release_errored(db, session_id)
    unheld = policy.unheld_sessions(hello, held)
    disowned = [each for each in unheld if not sessions.hold_new(db, hello.runner_id, each)]
    return lease, known is not None, tuple(disowned)


def lose(db: Connection, runner_id: str, epoch: int, why: str) -> bool:
    """Fence a runner's sessions and forget its containers. Returns false if it has come back."""
    if not presence.mark_lost(db, runner_id, epoch):
        return False
    for session in sessions.held_by(db, runner_id):
        transcripts.fence(db, session, why)
    # They can now be made elsewhere. If the runner returns first, its enroll lists them again.
    placement.drop_containers_of(db, runner_id)
    return True
