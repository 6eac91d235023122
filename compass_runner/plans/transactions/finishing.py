"""What a worker stores about its attempt. None of it has any effect once the claim is another's."""

import time

from sqlalchemy import Connection

from ...protocol import codec
from ...store import claims, events, plans, steps
from ...store.events import event
from ..policy.retries import Tally, consequences
from ..states import PlanChange, StepState, read_halt
from ..work import Claim, Verdict
from .graph import release_dependents, skip_dependents
from .stopping import end_if_over, halt


def report_error(db: Connection, claim: Claim, owner: str, message: str) -> None:
    """Store a worker's error as an event of its plan."""
    plans.lock(db)
    if claims.is_owner(db, claim.token, owner):
        events.add(db, claim.plan_id, event("worker.dispatch_error", claim.step.id, message))


def record(db: Connection, token: str, owner: str, verdict: Verdict | None) -> bool:
    """Store a verdict ahead of `finish`, before the container with its evidence is removed.

    Returns whether the claim is still the owner's.
    """
    return claims.set_verdict(db, token, owner, verdict and codec.unstructure(verdict))


def finish(db: Connection, token: str, owner: str, verdict: Verdict) -> None:
    """Free the step's slot, store how its attempt ended, and move the plan on."""
    plans.lock(db)
    if (claim := claims.drop(db, token, owner)) is None:
        return
    plan_id, position, result = claim.plan_id, claim.position, verdict.result
    row = steps.get(db, plan_id, position)
    before = Tally(
        state=StepState(row.state),
        failures=row.failures,
        interruptions=row.setbacks,
        result=steps.result(row),
    )
    then = consequences(steps.definition(row), before, verdict, read_halt(claim.halt), row.blockers)
    state = then.tally.state
    if cost := result.usage.get("cost"):
        plans.add_cost(db, plan_id, cost)
    # An edit may have put new steps before it. Then it passes on the order, as a join does.
    free = state == StepState.DONE and row.blockers != 0
    steps.change(
        db,
        plan_id,
        position,
        state=state,
        failures=then.tally.failures,
        setbacks=then.tally.interruptions,
        result=then.tally.result and codec.unstructure(then.tally.result),
        free=free,
        ended_at=time.time(),
    )
    happened = [event(then.event, row.id, result.message)]
    if then.kept_in:
        notice = f"the work of this attempt is kept in {then.kept_in}"
        happened.append(event("plan.notice", row.id, notice))
    if state == StepState.DONE and not free:
        release_dependents(db, plan_id, position)
    elif state == StepState.FAILED:
        skipped = skip_dependents(db, plan_id, position)
        happened += [event("step.skipped", each, f"{row.id} failed") for each in skipped]
    events.add(db, plan_id, *happened)
    if then.pauses_plan:
        halt(db, plan_id, PlanChange.PAUSE, str(result.message))
    end_if_over(db, plan_id)
