"""Plans as wholes: submitted, continued, halted and ended."""

import time
from typing import Any

import attrs
from sqlalchemy import Connection, bindparam, delete, func, select, update

from ..protocol import codec
from ..protocol.errors import Code, CompassError
from ..protocol.plans import PlanInfo, PlanOptions, SubmitPlan
from ..protocol.steps import Plan
from . import events, steps
from .changes import announce
from .database import exclusive
from .events import event
from .prepared import Prepared, Row
from .schema import claims, plan_events, plans, step_edges
from .schema import steps as step_rows
from .tokens import Identity

# Announced whenever a supervisor may have something to do.
WORK = "work"
# Announced when there may be claims to take over.
CONTINUED = "continued"

THIS = plans.c.id == bindparam("plan")
FIND = Prepared(select(plans).where(THIS))
CHANGE = Prepared(update(plans).where(THIS))
_STATE = Prepared(
    select(plans.c.tenant, plans.c.state, plans.c.halt, plans.c.last_event).where(THIS)
)
_ANY_CLAIM = Prepared(select(claims.c.token).where(claims.c.plan_id == bindparam("plan")).limit(1))


def lock(db: Connection) -> None:
    """Every change to a plan's state takes this first, so that counts hold across servers."""
    exclusive(db, "plans")


def options(plan: Row) -> PlanOptions:
    return codec.structure(plan.options, PlanOptions, "options")


def state_of(db: Connection, tenant: str, plan_id: str) -> Row:
    plan = _STATE.first(db, plan=plan_id)
    if plan is None or plan.tenant != tenant:
        raise CompassError(Code.NOT_FOUND, f"no plan {plan_id}; `plan list` lists them")
    return plan


def newest(db: Connection, tenant: str, origin: str | None) -> Row | None:
    query = select(plans).where(plans.c.tenant == tenant, plans.c.origin == origin)
    return db.execute(query.order_by(plans.c.created_at.desc()).limit(1)).first()


def listed(db: Connection, tenant: str, plan_id: str | None) -> list[PlanInfo]:
    query = select(plans.c.id).where(plans.c.tenant == tenant).order_by(plans.c.created_at.desc())
    ids = [plan_id] if plan_id else db.scalars(query.limit(100)).all()[::-1]
    return [info(db, tenant, each) for each in ids]


def info(db: Connection, tenant: str, plan_id: str) -> PlanInfo:
    state_of(db, tenant, plan_id)
    plan = FIND.one(db, plan=plan_id)
    counts = (
        select(step_rows.c.state, func.count())
        .where(step_rows.c.plan_id == plan_id, step_rows.c.definition.is_not(None))
        .group_by(step_rows.c.state)
    )
    workspace = options(plan).workspace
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
    )


def _settings(db: Connection, scope: str, plan: Plan, chosen: PlanOptions) -> dict[str, object]:
    rivals = plans.c.scope == scope, plans.c.state == "running"
    return {
        # At the back of the queue, or a stream of new plans would starve the old ones.
        "served": (db.scalar(select(func.max(plans.c.served)).where(*rivals)) or 0) + 1,
        "scope": scope,
        "state": "running",
        "halt": None,
        "waiting": None,
        "ended_at": None,
        "reason": None,
        "options": codec.unstructure(chosen),
        "context": plan.context,
        "max_parallel": chosen.max_parallel,
        "spend_cap": chosen.spend_cap,
        "time_left": chosen.deadline,
    }


def create(
    db: Connection, who: Identity, plan_id: str, scope: str, asked: SubmitPlan, plan: Plan
) -> PlanInfo:
    """A retry has the same `plan_id`, and gets the plan that is there."""
    lock(db)
    if _STATE.first(db, plan=plan_id) is None:
        row = {
            "id": plan_id,
            "tenant": who.tenant,
            "account": who.account,
            "name": asked.name,
            "origin": asked.origin,
            # Prompts reserve no branch: most change nothing, and would leave one behind.
            "branch": asked.options.workspace.branch if asked.prompts else None,
            "created_at": time.time(),
        }
        db.execute(plans.insert(), row | _settings(db, scope, plan, asked.options))
        steps.lay_out(db, plan_id, plan, {}, ())
        events.add(db, plan_id, event("plan.started"))
        settle(db, plan_id)
    return info(db, who.tenant, plan_id)


def continue_plan(
    db: Connection, who: Identity, scope: str, asked: SubmitPlan, plan: Plan
) -> PlanInfo:
    """Continue the newest plan of this origin, which may have been edited."""
    lock(db)
    if (old := newest(db, who.tenant, asked.origin)) is None:
        raise CompassError(
            Code.INVALID_ARGUMENT, f"{asked.name} has not run here; run it without --continue"
        )
    if old.state == "running":
        raise CompassError(
            Code.ALREADY_RUNNING,
            f"{asked.name} is still running; wait for it, or use `plan cancel {old.id}`",
        )
    was, now = options(old).workspace, asked.options.workspace
    if (was.repository, was.in_place) != (now.repository, now.in_place):
        where = "in place" if was.in_place else was.repository or "in empty workspaces"
        raise CompassError(
            Code.INVALID_ARGUMENT, f"{asked.name} ran elsewhere ({where}); continue it there"
        )
    chosen = attrs.evolve(asked.options, workspace=attrs.evolve(was, copy=now.copy))
    change = {"plan": old.id, "first_event": old.last_event + 1}
    CHANGE.run(db, **change | _settings(db, scope, plan, chosen))
    events.add(db, old.id, event("plan.continued"), *_carry_over(db, old, scope, plan))
    announce(db, CONTINUED)
    settle(db, old.id)
    return info(db, who.tenant, old.id)


def _carry_over(db: Connection, old: Row, scope: str, plan: Plan) -> list[dict[str, Any]]:
    """Lay out the new steps with what the old ones had reached. Returns what to tell the user."""
    earlier = steps.recognize(plan.steps, steps.all_of(db, old.id))
    of_plan = claims.c.plan_id == old.id
    held = {each.position: each for each in db.execute(select(claims).where(of_plan))}
    db.execute(delete(claims).where(of_plan))
    notices, resumed = [], set()
    for position, step in enumerate(plan.steps):
        if (row := earlier.get(step.id)) is None:
            continue
        edited = steps.definition(row).text != step.text
        if row.state == "done" and edited and row.result and not step.ticked:
            notices.append(event("plan.notice", step.id, "edited, but done: it is not run again"))
        elif row.state == "running" and scope == old.scope:  # Or its container is out of reach.
            claim = held.pop(row.position)
            halt = "edited" if edited or step.ticked or claim.halt == "edited" else None
            moved = {"position": position, "owner": None, "halt": halt}
            db.execute(claims.insert(), claim._asdict() | moved)
            resumed.add(step.id)
    steps.lay_out(db, old.id, plan, earlier, resumed)
    for claim in held.values():
        left = f"the interrupted session {claim.session_id} is not taken up; its container stays"
        notices.append(event("plan.notice", None, left))
    return notices


def halt(db: Connection, plan_id: str, state: str, reason: str) -> None:
    """Begin no more steps. Unless the plan is only `paused`, have the running ones stopped."""
    lock(db)
    plan = _STATE.one(db, plan=plan_id)
    if plan.state != "running" or plan.halt not in (None, "paused") or plan.halt == state:
        return
    CHANGE.run(db, plan=plan_id, halt=state, reason=reason)
    if state != "paused":
        running = update(claims).where(claims.c.plan_id == plan_id, claims.c.halt.is_(None))
        db.execute(running.values(halt="cancelled"))
    settle(db, plan_id)


def cancel(db: Connection, tenant: str, plan_id: str) -> None:
    state_of(db, tenant, plan_id)
    halt(db, plan_id, "cancelled", "it was cancelled")


def interrupt_all(db: Connection, scope: str) -> None:
    """For a `run` process that has this scope to itself: whoever ran these plans is dead."""
    lock(db)
    left = select(plans.c.id, plans.c.origin).where(
        plans.c.scope == scope, plans.c.state == "running"
    )
    for plan_id, origin in db.execute(left).all():
        db.execute(update(claims).where(claims.c.plan_id == plan_id).values(owner=None))
        if origin is None:  # Nobody can continue it, so have its work kept and its containers go.
            halt(db, plan_id, "interrupted", "its process ended")
        else:
            CHANGE.run(db, plan=plan_id, reason="its process ended")
            _end(db, plan_id, "interrupted")


def settle(db: Connection, plan_id: str) -> None:
    """End the plan if nothing of it runs, and nothing more can."""
    announce(db, WORK)

    def has(state: str) -> bool:
        return bool(steps.in_state(db, plan_id, state))

    if _ANY_CLAIM.first(db, plan=plan_id):
        return
    _, state, halted, _ = _STATE.one(db, plan=plan_id)
    if state != "running" or (has("ready") and not halted):
        return
    if not any(map(has, ("ready", "failed", "cancelled"))):
        CHANGE.run(db, plan=plan_id, reason=None)
        halted = "done"
    elif halted not in (None, "paused"):
        unbegun = step_rows.c.plan_id == plan_id, step_rows.c.state.in_(("waiting", "ready"))
        db.execute(update(step_rows).where(*unbegun).values(state="cancelled"))
    _end(db, plan_id, halted or "failed")


def _end(db: Connection, plan_id: str, state: str) -> None:
    CHANGE.run(db, plan=plan_id, state=state, halt=None, ended_at=time.time())
    events.add(db, plan_id, event("plan.ended", None, state))


def prune_one(db: Connection, tenant: str, before: float) -> bool:
    """Delete an old plan. An interrupted one stays, since only it knows of its steps' work."""
    lock(db)
    old = select(plans.c.id).where(
        plans.c.tenant == tenant,
        plans.c.ended_at < before,
        plans.c.id.not_in(select(claims.c.plan_id)),
    )
    if (plan_id := db.scalar(old.limit(1))) is None:
        return False
    for table in (step_rows, step_edges, plan_events):
        db.execute(delete(table).where(table.c.plan_id == plan_id))
    db.execute(delete(plans).where(plans.c.id == plan_id))
    return True


def branch_of(db: Connection, plan_id: str) -> str | None:
    branch: str | None = db.scalar(select(plans.c.branch).where(plans.c.id == plan_id))
    return branch


def set_branch(db: Connection, plan_id: str, branch: str) -> None:
    lock(db)
    unset = plans.c.id == plan_id, plans.c.branch.is_(None)
    db.execute(update(plans).where(*unset).values(branch=branch))
