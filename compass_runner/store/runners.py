"""The rows of runners: what each has said about itself, and its epoch."""

from collections.abc import Sequence

from attrs import fields, frozen
from sqlalchemy import Connection, bindparam, select, update

from ..protocol.calls import Enroll
from ..protocol.errors import Code, CompassError
from .changes import announce
from .placement import Lease, denied
from .prepared import Prepared
from .schema import runners


@frozen
class RunnerRecord:
    """A runner's row. `schema.runners` explains the columns."""

    id: str
    tenant: str = ""
    boot_id: str = ""
    epoch: int = 0
    server_id: str | None = None
    agents: Sequence[str] | None = None
    max_sessions: int | None = None
    labels: Sequence[str] = ()
    features: Sequence[str] = ()
    lost: bool = False
    draining: bool = False
    # Its column is named `private`.
    is_local: bool = False


_RECORDS = select(
    *(runners.c[field.name] for field in fields(RunnerRecord)[:-1]), runners.c.private
)
_THIS = runners.c.id == bindparam("runner")
_ALL = Prepared(_RECORDS)
_LOCKED = Prepared(_RECORDS.where(_THIS).with_for_update())
_OF_TENANT = Prepared(_RECORDS.where(runners.c.tenant == bindparam("tenant")))
_NAMED = Prepared(_RECORDS.where(runners.c.tenant == bindparam("tenant"), _THIS))


def list_all(db: Connection) -> list[RunnerRecord]:
    """Return the runners of every tenant."""
    return [RunnerRecord(*row) for row in _ALL.all(db)]


def of_tenant(db: Connection, tenant: str, runner_id: str | None = None) -> list[RunnerRecord]:
    """Return a tenant's runners, or only the one that has `runner_id`."""
    if runner_id is None:
        rows = _OF_TENANT.all(db, tenant=tenant)
    else:
        rows = _NAMED.all(db, tenant=tenant, runner=runner_id)
    return [RunnerRecord(*row) for row in rows]


def begin_epoch(
    db: Connection, tenant: str, hello: Enroll, server_id: str, *, is_local: bool
) -> tuple[Lease, RunnerRecord | None]:
    """Store an enroll, and return its lease and the runner's earlier record if it had one.

    This raises `PERMISSION_DENIED` if the runner's id belongs to another tenant.
    """
    row = _LOCKED.first(db, runner=hello.runner_id)
    known = None if row is None else RunnerRecord(*row)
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
        "private": is_local,
    }
    if known is None:
        db.execute(runners.insert().values(id=hello.runner_id, tenant=tenant, **facts))
    else:
        db.execute(update(runners).where(runners.c.id == hello.runner_id).values(facts))
    announce(db, "runners")
    return lease, known


def is_draining(db: Connection, tenant: str, runner_id: str) -> bool:
    """Return whether a runner is closed to new work."""
    return any(each.draining for each in of_tenant(db, tenant, runner_id))


def set_draining(db: Connection, tenant: str, runner_id: str, draining: bool) -> None:
    """Close a runner of the fleet to new work, or open it. Raises `NOT_FOUND` for any other."""
    this = runners.c.id == runner_id, runners.c.tenant == tenant, ~runners.c.private
    if not db.execute(runners.update().where(*this).values(draining=draining)).rowcount:
        raise CompassError(Code.NOT_FOUND, f"no runner {runner_id}; `runners` lists them")
    announce(db, "runners")
