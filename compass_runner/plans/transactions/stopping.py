"""Halts steps and plans, and ends a plan once nothing of it runs."""

import time
from collections.abc import Mapping

from sqlalchemy import Connection

from ...protocol.errors import Code, CompassError
from ...protocol.plans import FOR_A_PERSON, PlanState
from ...store import claims, events, leftovers, plans, removals, steps
from ...store.changes import announce
from ...store.events import event
from ...store.prepared import Row
from ...store.tokens import Identity
from ..policy import scheduling
from ..states import (
    HALT,
    PLAN,
    STEP,
    Halt,
    HaltChange,
    PlanChange,
    PlanStatus,
    StepChange,
    StepState,
    read_halt,
    read_status,
)

# One run of a plan: the plan's id, and its first event, which changes each time it is continued.
RunId = tuple[str, int]


def find_step(db: Connection, tenant: str, plan_id: str, step_id: str) -> Row:
    """Take the plans' lock and return a step. Raises `NOT_FOUND` for the plan or the step."""
    plans.lock(db)
    return steps.find(db, tenant, plan_id, step_id)


def kill(db: Connection, who: Identity, plan_id: str, step_id: str) -> None:
    """Have a step stopped. Raises `NOT_FOUND`, or `FAILED_PRECONDITION` if it is not running."""
    step, plan = find_step(db, who.tenant, plan_id, step_id), plans.get(db, plan_id)
    state = step.state if plan.state == PlanState.RUNNING else plan.state
    if state != StepState.RUNNING:
        raise CompassError(Code.FAILED_PRECONDITION, f"step {step_id} is {state}, not running")
    _halt_claims(db, plan_id, HaltChange.KILL, step.position)
    events.add(db, plan_id, event("step.killing", step_id, by=who.account))
    announce(db, plans.WORK)


def cancel(db: Connection, who: Identity, plan_id: str) -> None:
    """Have a plan stopped, unless it has ended. Raises `NOT_FOUND` if the tenant has no such."""
    plans.lock(db)
    plan = plans.state_of(db, who.tenant, plan_id)
    if plan.state == PlanState.RUNNING and not read_status(plan.state, plan.halt).stops_steps:
        events.add(db, plan_id, event("plan.cancelling", by=who.account))
    halt(db, plan_id, PlanChange.CANCEL, "it was cancelled")


def count_down(db: Connection, scope: str, counted: Mapping[RunId, float]) -> dict[RunId, float]:
    """Store and return the seconds that plans have left, and halt those that have none.

    `counted` has the seconds that are left by the calling supervisor's clock.
    """
    plans.lock(db)
    left = {}
    for plan_id, first_event, stored in plans.with_deadline(db, scope):
        run = plan_id, first_event
        left[run] = scheduling.time_left(stored, counted.get(run))
        plans.change(db, plan_id, time_left=left[run])
        if left[run] <= 0:
            halt(db, plan_id, PlanChange.TIME_OUT, "it ran past its deadline")
    return left


def interrupt_all(db: Connection, scope: str) -> None:
    """Mark the scope's running plans as interrupted.

    This is for a `run` process that has the scope to itself, and whose supervisor is not running.
    """
    plans.lock(db)
    for plan in plans.running_in(db, scope):
        claims.disown(db, plan.id)
        status = read_status(plan.state, plan.halt)
        _end(db, plan.id, status, PlanChange.INTERRUPT, reason="its process ended")


def to_abandon(db: Connection, scope: str, older_than: float | None = None) -> dict[str, str]:
    """Return the scope's plans whose interrupted steps will never go on, each with the reason.

    With `older_than`, those that have been interrupted for so many seconds are among them.
    """
    reasons = {}
    for plan in leftovers.interrupted(db, scope):
        if plan.origin is None:
            reasons[plan.id] = "its process ended, and prompts cannot be continued"
        elif plan.replaced:
            reasons[plan.id] = "a newer run has replaced it"
        elif older_than is not None and plan.ended_at <= time.time() - older_than:
            reasons[plan.id] = "it has been interrupted for too long"
    return reasons


def abandon(db: Connection, plan_id: str, reason: str) -> int:
    """Have an interrupted plan's work kept and its containers removed. Return its last event.

    A supervisor works only on running plans, so the plan runs again, with a halt, until that is
    done. It keeps the time of its end, which is what `prune` goes by.
    """
    plans.lock(db)
    plan = plans.get(db, plan_id)
    if plan.state != PlanState.RUNNING:
        status = PLAN.after(read_status(plan.state, plan.halt), PlanChange.CONTINUE)
        plans.change(db, plan_id, **status._asdict())
    halt(db, plan_id, PlanChange.ABANDON, reason)
    announce(db, plans.CONTINUED)
    return int(plan.last_event)


def halt(db: Connection, plan_id: str, change: PlanChange, reason: str) -> None:
    """Begin no more steps. Unless the plan only pauses, have the running ones stopped."""
    plans.lock(db)
    before = read_status(*plans.state_and_halt(db, plan_id))
    if (status := PLAN.after(before, change)) == before:
        return
    plans.change(db, plan_id, halt=status.halt, reason=reason)
    if status.stops_steps:
        _halt_claims(db, plan_id, HaltChange.CANCEL)
    elif any(each.parked in FOR_A_PERSON for each in claims.of_plan(db, plan_id)):
        notice = f"the plan pauses once its approvals and questions are answered: {reason}"
        events.add(db, plan_id, event("plan.notice", None, notice))
    end_if_over(db, plan_id)


def _halt_claims(
    db: Connection, plan_id: str, change: HaltChange, position: int | None = None
) -> None:
    halts: dict[str, Halt | None] = {
        claim.token: HALT.after(read_halt(claim.halt), change)
        for claim in claims.of_plan(db, plan_id)
        if position in (None, claim.position)
    }
    claims.set_halts(db, halts)


def end_if_over(db: Connection, plan_id: str) -> None:
    """Wake the supervisor, and end the plan if it is over."""
    announce(db, plans.WORK)
    conclude(db, plan_id)


def conclude(db: Connection, plan_id: str) -> None:
    """End the plan if none of its steps runs or can begin, and their containers are removed."""
    if claims.any_of_plan(db, plan_id) or removals.any_awaited(db, plan_id):
        return
    status = read_status(*plans.state_and_halt(db, plan_id))
    if status.state != PlanState.RUNNING:
        return
    unfinished = steps.occupied(db, plan_id, scheduling.UNFINISHED)
    change = scheduling.conclusion(status, unfinished)
    if change == PlanChange.SUCCEED:
        _end(db, plan_id, status, change, reason=None)
    elif change is not None:
        if status.stops_steps:
            for state in (StepState.WAITING, StepState.READY):
                steps.move_all(db, plan_id, state, STEP.after(state, StepChange.CANCEL))
        _end(db, plan_id, status, change)


def _end(
    db: Connection, plan_id: str, before: PlanStatus, change: PlanChange, **columns: object
) -> None:
    status = PLAN.after(before, change)
    ended_at = plans.get(db, plan_id).ended_at or time.time()  # See `abandon`.
    plans.change(db, plan_id, ended_at=ended_at, **status._asdict(), **columns)
    events.add(db, plan_id, event("plan.ended", None, status.state))
    announce(db, f"ended:{plan_id}")
