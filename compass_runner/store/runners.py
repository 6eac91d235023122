"""Enrolling a runner: a new epoch, and the store brought into line with what the runner has."""

from collections.abc import Collection

from sqlalchemy import Connection, select, true, update

from ..protocol.calls import Enroll
from . import transcripts, turns
from .changes import announce
from .database import insert
from .placement import CHANGE_SESSION, Lease, denied
from .prepared import Row
from .schema import containers, runners, sessions
from .tokens import DEFAULT


def enroll(
    db: Connection,
    tenant: str,
    hello: Enroll,
    starting: Collection[str],
    server_id: str = "",
    private: bool = False,
) -> tuple[Lease, bool, tuple[str, ...]]:
    """The link's lease, whether we knew the runner, and the sessions it must give up.

    `starting` are the sessions whose `start` will be sent again if the process is the same.
    """
    this = runners.c.id == hello.runner_id
    known = db.execute(select(runners).where(this).with_for_update()).first()
    if known is not None and known.tenant != tenant:
        raise denied()
    lease = Lease(hello.runner_id, tenant, known.epoch + 1 if known else 1)
    facts = {
        "boot_id": hello.boot_id,
        "epoch": lease.epoch,
        "agents": hello.agents,
        "max_sessions": hello.max_sessions,
        "labels": hello.labels,
        "features": hello.features,
        "server_id": server_id,
        "lost": False,
        "private": private,
    }
    if known is None:
        db.execute(runners.insert().values(id=hello.runner_id, tenant=tenant, **facts))
    else:
        db.execute(update(runners).where(this).values(facts))
    if hello.containers:
        owner = {"tenant": tenant, "account": DEFAULT, "runner_id": hello.runner_id}
        found = [{"name": name, **owner} for name in hello.containers]
        db.execute(insert(db, containers).on_conflict_do_nothing(), found)
    restarted = known is not None and known.boot_id != hello.boot_id
    disowned = _reconcile(db, hello, () if restarted else starting, restarted)
    announce(db, "runners")
    return lease, known is not None, disowned


def _reconcile(
    db: Connection, hello: Enroll, starting: Collection[str], restarted: bool
) -> tuple[str, ...]:
    live = {status.session_id for status in hello.sessions if status.state != "ERRORED"}
    if hello.spooled is None:
        # We cannot tell what it has yet to send. Only after a restart is silence taken for loss.
        has = {status.session_id for status in hello.sessions}
    else:
        has = live | set(hello.spooled)
    held = held_by(db, hello.runner_id)
    for session in held:
        if session.id in has or session.id in starting or (hello.spooled is None and not restarted):
            continue
        if session.last_seq > session.base or turns.unended(db, session.id):
            transcripts.fence(db, session, "its runner came back without it")
        else:  # Its start was cancelled before the agent wrote anything.
            CHANGE_SESSION.run(db, session=session.id, held=False, errored=True)
            announce(db, f"session:{session.id}")
    # A stopped session's tape is left to its commits: it may lack only the last acknowledgement.
    unheld = sorted(live.difference(session.id for session in held))
    return tuple(each for each in unheld if not _take_back(db, hello.runner_id, each))


def _take_back(db: Connection, runner_id: str, session_id: str) -> bool:
    """An earlier reconcile may have let go of a new session just before its `start` was sent."""
    unwritten = update(sessions).where(
        sessions.c.id == session_id, sessions.c.runner_id == runner_id, sessions.c.last_seq == 0
    )
    return db.execute(unwritten.values(held=True, errored=False)).rowcount > 0


def held_by(db: Connection, runner_id: str) -> list[Row]:
    query = select(sessions).where(sessions.c.runner_id == runner_id, sessions.c.held == true())
    return list(db.execute(query.order_by(sessions.c.id).with_for_update()))
