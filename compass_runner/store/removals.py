"""Queries on removals: the containers of ended attempts that their runners may still have."""

from attrs import frozen
from sqlalchemy import Connection, bindparam, delete, select, update

from ..protocol import codec
from ..protocol.workspaces import Keep
from .prepared import Prepared
from .schema import plans, removals, runners


@frozen(kw_only=True)
class Removal:
    """A container that is to be removed. `schema.removals` explains the fields."""

    tenant: str
    container: str
    runner_id: str
    plan_id: str
    step_id: str
    keep: Keep | None = None


_THIS = removals.c.tenant == bindparam("of"), removals.c.container == bindparam("name")
_ADD = Prepared(removals.insert())
_DROP = Prepared(delete(removals).where(*_THIS))
_CHANGE = Prepared(update(removals).where(*_THIS))
_MARK_KEPT = Prepared(update(removals).where(*_THIS, removals.c.keep.is_not(None)))
# A plan that is continued in another scope cannot wait for the runner of its old one.
_ANY_AWAITED = Prepared(
    select(removals.c.container)
    .join(plans, (plans.c.id == removals.c.plan_id) & (plans.c.scope == removals.c.scope))
    .where(removals.c.plan_id == bindparam("plan"), removals.c.awaited)
    .limit(1)
)
_DUE = Prepared(
    select(removals)
    .join(runners, runners.c.id == removals.c.runner_id)
    .where(removals.c.scope == bindparam("of"))
    .where(removals.c.awaited | runners.c.server_id.is_not(None))
)


def add(db: Connection, removal: Removal, scope: str) -> None:
    """Store a removal, and have its plan wait for it."""
    _ADD.run(
        db,
        tenant=removal.tenant,
        container=removal.container,
        runner_id=removal.runner_id,
        plan_id=removal.plan_id,
        step_id=removal.step_id,
        scope=scope,
        keep=removal.keep and codec.unstructure(removal.keep),
        awaited=True,
    )


def drop(db: Connection, removal: Removal) -> bool:
    """Delete a removal, and return whether it was still there."""
    return _DROP.run(db, of=removal.tenant, name=removal.container) == 1


def postpone(db: Connection, removal: Removal) -> bool:
    """Let the plan end without it, and return whether the removal is still there."""
    return _CHANGE.run(db, of=removal.tenant, name=removal.container, awaited=False) == 1


def mark_kept(db: Connection, removal: Removal) -> bool:
    """Record that its work is kept, and return whether that was still owed."""
    return _MARK_KEPT.run(db, of=removal.tenant, name=removal.container, keep=None) == 1


def any_awaited(db: Connection, plan_id: str) -> bool:
    return _ANY_AWAITED.first(db, plan=plan_id) is not None


def due(db: Connection, scope: str) -> list[Removal]:
    """Return the scope's removals that a plan waits for, or whose runner is connected."""
    return [
        Removal(
            tenant=row.tenant,
            container=row.container,
            runner_id=row.runner_id,
            plan_id=row.plan_id,
            step_id=row.step_id,
            keep=row.keep and codec.structure(row.keep, Keep, "keep"),
        )
        for row in _DUE.all(db, of=scope)
    ]
