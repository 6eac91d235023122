"""What people decide about steps. Each decision is stored as an event, with who made it."""

import secrets
import time
from collections.abc import Sequence

from attrs import evolve
from sqlalchemy import Connection

from ...display.events import by_account
from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...protocol.plans import Landing, PlanState, Requeued, StepResult
from ...protocol.text import abbreviate
from ...store import artifacts, claims, events, plans, steps
from ...store.changes import announce
from ...store.events import event
from ...store.prepared import Row
from ...store.tokens import Identity
from .. import texts
from ..policy import rounds
from ..stages import Stage, Wait, read_stage, stored_stage
from ..states import (
    HALT,
    PLAN,
    STEP,
    HaltChange,
    PlanChange,
    StepChange,
    StepState,
    read_status,
)
from . import graph
from .stopping import end_if_over, find_step

_ENDED = (StepState.DONE, StepState.FAILED, StepState.SKIPPED, StepState.CANCELLED)


def approve(
    db: Connection, who: Identity, plan_id: str, step_id: str, seen_seq: int | None = None
) -> None:
    """Let a step start or land. Raises `FAILED_PRECONDITION` unless it waits for approval."""
    step = find_step(db, who.tenant, plan_id, step_id)
    claim = _asking_for_approval(db, step)
    _require_current(db, step, "step.needs_approval", seen_seq)
    if read_stage(claim.stage).approved if claim else not step.gated:
        raise _refusal(f"step {step_id} is approved already, and does not ask for approval now")
    if claim is None:
        steps.change(db, plan_id, step.position, gated=False)
    else:
        stage = evolve(read_stage(claim.stage), approved=True)
        claims.change(db, claim.token, stage=stored_stage(stage), parked=Wait.SLOT, reason=None)
    what = "to start" if claim is None else "to land"
    events.add(db, plan_id, event("step.approved", step_id, what, by=who.account))
    announce(db, plans.WORK)


def answer(
    db: Connection, who: Identity, plan_id: str, step_id: str, text: str, seen_seq: int | None
) -> None:
    """Answer a step's question. Raises `FAILED_PRECONDITION` unless it waits for an answer."""
    step = find_step(db, who.tenant, plan_id, step_id)
    if (claim := _waiting_for_answer(db, step)) is None:
        raise _refusal(f"step {step_id} is {step.state}, and has no open question; see `plan show`")
    _require_current(db, step, "step.needs_answer", seen_seq)
    stage = rounds.after_answer(read_stage(claim.stage), text)
    claims.change(db, claim.token, stage=stored_stage(stage), parked=Wait.SLOT, reason=None)
    events.add(db, plan_id, event("step.answered", step_id, text, by=who.account))
    announce(db, plans.WORK)


def _require_current(db: Connection, step: Row, kind: str, seen_seq: int | None) -> None:
    """Raise if the step has asked again, by an event of this kind, since the person looked."""
    if seen_seq is not None:
        later = events.of_step(db, step.plan_id, step.id, after=seen_seq)
        if any(each.kind == kind for each in later):
            raise _refusal(f"step {step.id} has changed since you saw it; look at it again")


def reject(db: Connection, who: Identity, plan_id: str, step_id: str, reason: str) -> None:
    """Fail a step that waits for a person. If it has work, a worker first keeps that."""
    step = find_step(db, who.tenant, plan_id, step_id)
    claim = _waiting_for_answer(db, step) or _asking_for_approval(db, step)
    events.add(db, plan_id, event("step.rejected", step_id, reason or None, by=who.account))
    message = f"it was rejected {by_account(who.account)}" + (
        f": {reason[:2000]}" if reason else ""
    )
    if (before := steps.result(step)) and before.earlier:
        message += "; what it landed before stays, and to go on with that, tick it in the plan"
    if claim is not None:
        claims.change(db, claim.token, halt=HALT.after(None, HaltChange.REJECT), reason=message)
    else:
        result = evolve(before or StepResult(ok=False), ok=False, message=message)
        steps.change(
            db,
            plan_id,
            step.position,
            state=STEP.after(StepState.READY, StepChange.REJECT),
            result=codec.unstructure(result),
            ended_at=time.time(),
        )
        events.add(db, plan_id, event("step.failed", step_id, message))
        graph.skip_dependents(db, step)
    end_if_over(db, plan_id)


def _asking_for_approval(db: Connection, step: Row) -> Row | None:
    """Return the step's claim if it waits to land, or None if it waits to start.

    An approval that nothing has acted on yet counts too, so that it can be taken back.
    """
    _require_no_question(db, step)
    claim = _waiting_to_land(db, step)
    waits_to_start = step.definition.get("approve") == "start" and step.state == StepState.READY
    if claim is None and not waits_to_start:
        state = "still waits for other steps" if step.state == "waiting" else f"is {step.state}"
        raise _refusal(
            f"step {step.id} {state}, and does not ask for approval now; see `plan show`"
        )
    return claim


def _waiting_for_answer(db: Connection, step: Row) -> Row | None:
    claim = claims.of_step(db, step.plan_id, step.position)
    return claim if claim and claim.parked == Wait.ANSWER and claim.halt is None else None


def _require_no_question(db: Connection, step: Row) -> None:
    if _waiting_for_answer(db, step):
        raise _refusal(f"step {step.id} has asked a question; use `plan answer {step.id} TEXT`")


def _waiting_to_land(db: Connection, step: Row) -> Row | None:
    claim = claims.of_step(db, step.plan_id, step.position)
    if claim is None or claim.halt is not None:
        return None
    is_approved = claim.parked == Wait.SLOT and read_stage(claim.stage).approved
    return claim if claim.parked == Wait.APPROVAL or is_approved else None


def revise(
    db: Connection, who: Identity, plan_id: str, step_id: str, text: str, scope: str | None
) -> Requeued:
    """Give feedback to a step that has had an attempt, or that waits to land.

    `scope` is the one that this server supervises, if any.
    """
    step = find_step(db, who.tenant, plan_id, step_id)
    _require_runnable(step)
    if step.definition["agent"] == "shell":
        raise _refusal(f"step {step_id} is a command, which takes no feedback; use `plan redo`")
    _require_no_question(db, step)
    if claim := _waiting_to_land(db, step):
        stage = stored_stage(rounds.after_feedback(read_stage(claim.stage), text))
        claims.change(db, claim.token, stage=stage, parked=Wait.SLOT, reason=None)
        artifacts.discard_unpublished(db, claim.token)
        running = _run_again(db, plan_id, scope)
    elif step.state == StepState.RUNNING:
        raise _refusal(
            f"step {step_id} is running; revise it once it has ended, or during its agent's turn"
            f" steer it with `prompt {step.session_id} TEXT`"
        )
    elif step.state in (StepState.DONE, StepState.FAILED) or step.session_id:
        running = _run_again(db, plan_id, scope)
        _reset(db, step, rounds.revised_opening(read_stage(step.opening), text))
    else:
        raise _refusal(f"step {step_id} is {step.state}, and has no work to revise; edit its text")
    events.add(db, plan_id, event("step.revised", step_id, text, by=who.account))
    return _requeued(db, plan_id, [step], running)


def redo(
    db: Connection, who: Identity, plan_id: str, step_id: str, dependents: bool, scope: str | None
) -> Requeued:
    """Have a step that has ended run again from the start. `scope` is as for `revise`."""
    step = find_step(db, who.tenant, plan_id, step_id)
    _require_runnable(step)
    is_between_attempts = step.state != StepState.RUNNING and step.session_id
    if not (step.state in _ENDED or is_between_attempts):
        raise _refusal(f"step {step_id} is {step.state}; only a step that has ended is redone")
    later = graph.dependents(db, step) if dependents else []
    if busy := [each.id for each in later if each.state == StepState.RUNNING]:
        raise _refusal(f"{abbreviate(busy, 5)} must end first; wait, or use `plan kill`")
    again = [step, *(each for each in later if each.state in _ENDED and not each.ticked)]
    running = _run_again(db, plan_id, scope)
    for each in again:
        _reset(db, each, Stage())
    events.add(db, plan_id, *(event("step.redone", each.id, by=who.account) for each in again))
    return _requeued(db, plan_id, again, running)


def _require_runnable(step: Row) -> None:
    if step.definition["ticked"]:
        raise _refusal(f"step {step.id} is ticked in its plan; untick it, and use `run --continue`")


def _reset(db: Connection, step: Row, opening: Stage) -> None:
    """Put a step back among those that wait. If it was done, its new work gets a new key."""
    result, renewed = steps.result(step), {}
    if step.state == StepState.DONE:
        renewed = {"key": secrets.token_hex(12), "since": None}
    if result is not None and result.commit is not None:
        earlier = (*result.earlier, Landing(result.commit, result.diffstat))
        result = evolve(result, commit=None, diffstat=None, earlier=earlier)
    # If its check was edited after it finished, the new one has not passed.
    if result is not None and "check" in step.result.get("ran", ()):
        result = evolve(result, checked=False)
    if result is not None and opening.kept_branch is None:  # Or `--continue` would offer that work.
        result = evolve(result, kept_branch=None)
    steps.change(
        db,
        step.plan_id,
        step.position,
        state=STEP.after(StepState(step.state), StepChange.RESET),
        free=False,
        failures=0,
        setbacks=0,
        gated=step.definition.get("approve") == "start",
        opening=stored_stage(opening),
        result=result and codec.unstructure(result),
        **renewed,
    )


def _run_again(db: Connection, plan_id: str, scope: str | None) -> bool:
    """Have the plan take up new work, and return whether it does so without being continued.

    Only the fleet's servers outlive their plans. A paused plan has a cause to be fixed first.
    """
    plan = plans.get(db, plan_id)
    status = read_status(plan.state, plan.halt)
    if status.stops_steps:
        raise _refusal(f"{plan.name} is stopping; try again once it has ended")
    # A plan from before schema 0003 works this out from the steps that are done.
    plans.change(db, plan_id, holds=plans.holds_in(db, plan))
    if status.state == PlanState.RUNNING:
        return scope is not None and status.halt is None
    if scope == plan.scope == "" and status.state != PlanState.PAUSED:
        plans.change(
            db,
            plan_id,
            **PLAN.after(status, PlanChange.CONTINUE)._asdict(),
            first_event=plan.last_event + 1,
            time_left=plans.options(plan).deadline,
            ended_at=None,
            reason=None,
        )
        events.add(db, plan_id, event("plan.continued"))
        return True
    if plan.origin is None:
        raise _refusal(f"{plan.name} has ended and cannot be continued; run it anew")
    if (after := PLAN.after(status, PlanChange.REQUEUE)) != status:
        reason = "steps were sent back after it was done; `run --continue` runs them"
        plans.change(db, plan_id, **after._asdict(), reason=reason)
    return False


def _requeued(db: Connection, plan_id: str, again: Sequence[Row], running: bool) -> Requeued:
    later = graph.dependents(db, again[0])
    graph.withdraw_approvals(db, later)
    graph.recount(db, plan_id)
    if steps.get(db, plan_id, again[0].position).state == StepState.SKIPPED:
        raise _refusal(f"step {again[0].id} depends on a step that has not been done; redo that")
    announce(db, plans.WORK)
    return Requeued(tuple(each.id for each in again), running, _mark_outdated(db, again[0], later))


def _mark_outdated(db: Connection, step: Row, later: Sequence[Row]) -> tuple[str, ...]:
    """Warn of the `later` steps that are done or running, and so miss this step's new work.

    A finished one keeps that in its stored result, under `outdated_by`, until it is sent back.
    """
    done = [it for it in later if it.state == StepState.DONE and it.result and not it.ticked]
    if not (stale := done + [each for each in later if each.state == StepState.RUNNING]):
        return ()
    for each in done:
        by = sorted({*each.result.get("outdated_by", ()), step.id})
        steps.change(db, step.plan_id, each.position, result=each.result | {"outdated_by": by})
    first = [each.id for each in graph.topmost(db, step.plan_id, stale)]
    warning = texts.left_behind(step.plan_id, step.id, [each.id for each in stale], first)
    events.add(db, step.plan_id, event("plan.notice", step.id, warning))
    return (warning,)


def _refusal(message: str) -> CompassError:
    return CompassError(Code.FAILED_PRECONDITION, message)
