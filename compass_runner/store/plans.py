"""Queries on plans as wholes."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, func, select, tuple_, update

from ..protocol import codec
from ..protocol.errors import Code, CompassError
from ..protocol.plans import ListPlans, PlanInfo, PlanList, PlanOptions
from . import artifacts
from .database import exclusive
from .prepared import Prepared, Row
from .schema import claims, notifications, plan_events, plans, removals, step_edges
from .schema import steps as step_rows
from .tokens import Identity

# This topic is announced whenever a supervisor may have something to do.
WORK = "work"
# This topic is announced when there may be claims to take over.
CONTINUED = "continued"

RUNNING_IN_SCOPE = plans.c.scope == bindparam("of"), plans.c.state == "running"
_THIS = plans.c.id == bindparam("plan")
_GET = Prepared(select(plans).where(_THIS))
_STATE = Prepared(select(*plans.c["tenant", "state", "halt", "last_event"]).where(_THIS))
_WITHOUT_HALT = Prepared(
    select(
        *plans.c["id", "tenant", "scope", "max_parallel", "served"],
        *plans.c["spent", "spend_cap", "turn_cost"],
    ).where(*RUNNING_IN_SCOPE, plans.c.halt.is_(None))
)
_CHANGE = Prepared(update(plans).where(_THIS))


def lock(db: Connection) -> None:
    """Take the lock that every change to a plan takes first, so that counts hold across servers."""
    exclusive(db, "plans")


def options(plan: Row) -> PlanOptions:
    return codec.structure(plan.options, PlanOptions, "options")


def get(db: Connection, plan_id: str) -> Row:
    return _GET.one(db, plan=plan_id)


def exists(db: Connection, plan_id: str) -> bool:
    return _STATE.first(db, plan=plan_id) is not None


def state_and_halt(db: Connection, plan_id: str) -> tuple[str, str | None]:
    plan = _STATE.one(db, plan=plan_id)
    return plan.state, plan.halt


def state_of(db: Connection, tenant: str, plan_id: str) -> Row:
    """Return a plan's state, halt and last event. Raises `NOT_FOUND` unless it is the tenant's."""
    return _require_owned(_STATE.first(db, plan=plan_id), tenant, plan_id)


def find(db: Connection, tenant: str, plan_id: str) -> Row:
    """Return a plan's whole row. Raises `NOT_FOUND` unless it is the tenant's."""
    return _require_owned(_GET.first(db, plan=plan_id), tenant, plan_id)


def _require_owned(plan: Row | None, tenant: str, plan_id: str) -> Row:
    if plan is None or plan.tenant != tenant:
        raise CompassError(Code.NOT_FOUND, f"no plan {plan_id}; `plan list` lists them")
    return plan


def newest(
    db: Connection, tenant: str, origins: Sequence[str], account: str | None = None
) -> Row | None:
    query = select(plans).where(plans.c.tenant == tenant, plans.c.origin.in_(origins))
    query = query if account is None else query.where(plans.c.account == account)
    return db.execute(query.order_by(plans.c.created_at.desc()).limit(1)).first()


def running_in(db: Connection, scope: str) -> Sequence[Row]:
    query = select(*plans.c["id", "origin", "state", "halt"]).where(*RUNNING_IN_SCOPE)
    return db.execute(query, {"of": scope}).all()


def without_halt(db: Connection, scope: str) -> Sequence[Row]:
    """Return the scope's running plans that have no halt, with the columns for scheduling."""
    return _WITHOUT_HALT.all(db, of=scope)


def with_deadline(db: Connection, scope: str) -> Sequence[Row]:
    """Return the id, first event and time left of each running plan that has a deadline."""
    query = select(*plans.c["id", "first_event", "time_left"]).where(
        *RUNNING_IN_SCOPE, plans.c.time_left.is_not(None)
    )
    return db.execute(query, {"of": scope}).all()


def highest_served(db: Connection, scope: str) -> int | None:
    """Return the highest `served` among the scope's running plans, or None if there are none."""
    query = select(func.max(plans.c.served)).where(*RUNNING_IN_SCOPE)
    highest: int | None = db.scalar(query, {"of": scope})
    return highest


def local_scopes_in_use(db: Connection) -> Sequence[str]:
    """Return the scopes of the `run` commands whose plans are stored as running."""
    query = select(plans.c.scope).where(plans.c.scope != "", plans.c.state == "running")
    return db.scalars(query.distinct()).all()


def running_of(db: Connection, tenant: str) -> Sequence[str]:
    """Return the ids of the tenant's running plans, oldest first."""
    query = select(plans.c.id).where(plans.c.tenant == tenant, plans.c.state == "running")
    return db.scalars(query.order_by(plans.c.created_at)).all()


def listed(db: Connection, who: Identity, asked: ListPlans) -> PlanList:
    """Describe one plan, or else a page of the newest ones. Raises `NOT_FOUND` for a plan's id."""
    if asked.plan_id:
        return PlanList((info(db, who.tenant, asked.plan_id),))
    query = select(plans.c.id).where(plans.c.tenant == who.tenant)
    if asked.mine:
        query = query.where(plans.c.account == who.account)
    if asked.state:
        query = query.where(plans.c.state == asked.state)
    if asked.before:
        last = find(db, who.tenant, asked.before)
        query = query.where(tuple_(plans.c.created_at, plans.c.id) < (last.created_at, last.id))
    newest = query.order_by(plans.c.created_at.desc(), plans.c.id.desc())
    ids = db.scalars(newest.limit(asked.limit + 1)).all()
    page = tuple(info(db, who.tenant, each) for each in ids[: asked.limit][::-1])
    return PlanList(page, page[0].plan_id if len(ids) > asked.limit else None)


def info(db: Connection, tenant: str, plan_id: str) -> PlanInfo:
    """Describe a plan for a client. Raises `NOT_FOUND` unless it is the tenant's."""
    plan = find(db, tenant, plan_id)
    counts = (
        select(step_rows.c.state, func.count())
        .where(step_rows.c.plan_id == plan_id, step_rows.c.definition.is_not(None))
        .group_by(step_rows.c.state)
    )
    given = options(plan)
    workspace = given.workspace
    return PlanInfo(
        plan.id,
        plan.name,
        plan.state,
        plan.reason or (plan.waiting if plan.state == "running" else None),
        dict(db.execute(counts).all()),
        plan.spent,
        plan.created_at,
        workspace.repository,
        plan.branch,
        workspace.start,
        plan.first_event,
        workspace.base,
        "compass" if given.dialect == "auto" else given.dialect,
        owner=plan.account,
        currency=plan.currency,
        ended_at=plan.ended_at,
    )


def holds(db: Connection, plan_id: str) -> tuple[str, ...]:
    """Return commits that, with their ancestors, are the work of every finished step."""
    return holds_in(db, get(db, plan_id))


def holds_in(db: Connection, plan: Row) -> tuple[str, ...]:
    """Return the commits that hold the work of the finished steps, given the plan's row."""
    if plan.holds is not None:
        return tuple(plan.holds)
    done = select(step_rows.c.result).where(
        step_rows.c.plan_id == plan.id, step_rows.c.state == "done"
    )
    results = db.scalars(done.order_by(step_rows.c.ended_at))
    return tuple(result["commit"] for result in results if result and result.get("commit"))


def add(db: Connection, **columns: object) -> None:
    db.execute(plans.insert(), columns)


def change(db: Connection, plan_id: str, **columns: object) -> None:
    _CHANGE.run(db, plan=plan_id, **columns)


def prune_one(db: Connection, tenant: str, before: float) -> bool:
    """Delete one plan that ended before this time, and return whether there was one.

    A plan that still has claims stays, since only it knows where its steps' work is.
    """
    lock(db)
    old = select(plans.c.id).where(
        plans.c.tenant == tenant,
        plans.c.ended_at < before,
        plans.c.id.not_in(select(claims.c.plan_id)),
    )
    if (plan_id := db.scalar(old.limit(1))) is None:
        return False
    for table in (step_rows, step_edges, plan_events, notifications, removals):
        db.execute(delete(table).where(table.c.plan_id == plan_id))
    db.execute(delete(plans).where(plans.c.id == plan_id))
    artifacts.discard_orphans(db, plan_id)
    return True
