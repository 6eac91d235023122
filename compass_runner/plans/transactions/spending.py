"""Adds up what a plan's agents report, and holds it against the plan's spend cap.

The cost of a running round is on its claim. It moves to the plan when that round ends. The cost
of a peer is added to the plan as it is reported.
"""

from sqlalchemy import Connection

from ...protocol.plans import StepResult
from ...store import claims, events, plans
from ...store.events import event
from ...store.prepared import Row
from ..policy import spending
from ..states import PlanChange
from .stopping import halt


def count(db: Connection, claim: Row, result: StepResult, *, is_whole: bool) -> None:
    """Add the cost of a round that has ended. `is_whole` says that its turn ran to its end."""
    cost = result.usage.get("cost", 0)
    if not cost and claim.cost is None:  # No agent had a turn in it.
        return
    cost, plan = max(cost, claim.cost or 0), plans.get(db, claim.plan_id)
    if not (cost or is_whole):
        return
    if plan.spend_cap is not None and plan.turn_cost is None and "cost" not in result.usage:
        notice = "an agent has reported no cost, so --spend-cap cannot count its turns"
        events.add(db, plan.id, event("plan.notice", None, notice))
    add(db, plan, cost, result.currency, turn_cost=max(cost, plan.turn_cost or 0))


def add(db: Connection, plan: Row, cost: float, currency: str | None, **columns: object) -> None:
    """Add to what the plan has spent, and change its other `columns` too."""
    plans.change(
        db, plan.id, spent=plan.spent + cost, currency=plan.currency or currency, **columns
    )
    if currency and plan.currency not in (None, currency):
        notice = f"a cost in {currency} is added to a total in {plan.currency} as it is"
        events.add(db, plan.id, event("plan.notice", None, notice))


def note_running(db: Connection, token: str, cost: float) -> None:
    """Store what a claim's round has cost so far."""
    plans.lock(db)
    claims.set_running_cost(db, token, cost)


def total(db: Connection, plan_id: str) -> float:
    """Return what the plan has spent, with its running rounds."""
    # In this order, a round that ends between the two reads is not counted twice.
    spent = plans.get(db, plan_id).spent
    return float(spent + sum(claims.running_costs(db, plan_id)))


def has_room(db: Connection, plan: Row) -> bool:
    """Return whether the cap leaves room for an agent's turn beside those that run."""
    if plan.spend_cap is None:
        return True
    running = claims.running_costs(db, plan.id)
    return spending.has_room(plan.spent, plan.spend_cap, running, plan.turn_cost)


def pause_at_cap(db: Connection, plan: Row, step_id: str) -> bool:
    """If the cap is reached, pause the plan instead of beginning this step, and return true."""
    if why := spending.refusal(plan.spent, plan.spend_cap):
        events.add(db, plan.id, event("plan.spend_refused", step_id, why))
        halt(db, plan.id, PlanChange.PAUSE, spending.how_to_go_on(why))
    return why is not None
