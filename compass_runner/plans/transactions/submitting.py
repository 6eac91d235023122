"""Starts a new plan, or continues an old one."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve
from sqlalchemy import Connection

from ...display.text import edited_note
from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...protocol.overview import ContinuePlan
from ...protocol.plans import (
    FOR_A_PERSON,
    Continuation,
    PlanInfo,
    PlanOptions,
    PlanState,
    ReadContinuation,
    SubmitPlan,
)
from ...protocol.steps import Plan, PlanStep
from ...protocol.workspaces import Reserved
from ...store import claims, events, peers, plans, steps
from ...store.changes import announce
from ...store.events import event
from ...store.prepared import Row
from ...store.tokens import Identity
from ..policy import continuation
from ..policy.scheduling import back_of_queue
from ..stages import Phase, Stage, Wait, read_stage, stored_stage
from ..states import ACTIVE, PLAN, PlanChange, StepState, read_halt, read_status
from .graph import lay_out, stored_plan, withdraw_approvals
from .stopping import end_if_over

# Given a step's row and its new and old definitions, returns how its next attempt begins.
_Opening = Callable[[Row, PlanStep, PlanStep], Stage]


def create(
    db: Connection, who: Identity, plan_id: str, scope: str, asked: SubmitPlan, plan: Plan
) -> PlanInfo:
    """Store a new plan. A repeat has the same `plan_id`, and gets the plan that is there."""
    plans.lock(db)
    if not plans.exists(db, plan_id):
        workspace = asked.options.workspace
        # Prompts reserve no branch as a rule: most change nothing, and would leave one behind.
        reserves = not asked.prompts or workspace.base or workspace.exact
        plans.add(
            db,
            id=plan_id,
            tenant=who.tenant,
            account=who.account,
            name=asked.name,
            origin=asked.origin,
            branch=None if reserves else workspace.branch,
            holds=[],
            created_at=time.time(),
            **ACTIVE._asdict(),
            **_settings(db, scope, plan, asked.options),
        )
        lay_out(db, plan_id, plan, {}, ())
        events.add(db, plan_id, event("plan.started"))
        end_if_over(db, plan_id)
    return plans.info(db, who.tenant, plan_id)


def set_branch(db: Connection, plan_id: str, reserved: Reserved) -> None:
    """Store the plan's branch and where it starts, unless it has one."""
    plans.lock(db)
    if (plan := plans.get(db, plan_id)).branch is not None:
        return
    options = plans.options(plan)
    start = reserved.commit or options.workspace.start
    options = evolve(options, workspace=evolve(options.workspace, start=start))
    plans.change(db, plan_id, branch=reserved.branch, options=codec.unstructure(options))
    origin = start[:12] if start else "the repository's HEAD"
    origin = f"{reserved.base} ({origin})" if reserved.base else origin
    notice = f"steps start from {origin}, and land on {reserved.branch}"
    events.add(db, plan_id, event("plan.notice", None, notice))


def continue_plan(
    db: Connection, who: Identity, scope: str, asked: SubmitPlan, plan: Plan
) -> PlanInfo:
    """Continue the plan with this id, or the newest of this origin, which may have been edited.

    Raises `ALREADY_RUNNING` if it has not ended, and `INVALID_ARGUMENT` if it has not run here.
    """
    plans.lock(db)
    if (old := _find(db, who, asked.plan_id, [asked.origin or ""])) is None:
        raise CompassError(
            Code.INVALID_ARGUMENT, f"{asked.name} has not run here; run it without --continue"
        )
    _require_ended(old, asked.name)
    continuation.check_dialect(asked, plans.options(old).dialect, plan.dialect)
    options = continuation.continued_options(
        asked.name, plans.options(old), asked.options, old.branch
    )
    columns: dict[str, object] = {"origin": asked.origin or old.origin, "continued_by": who.account}
    columns |= {"holds": []} if asked.accept_branch else {}
    return _continue(db, who, old, scope, plan, options, columns)


def continue_as_stored(db: Connection, who: Identity, scope: str, asked: ContinuePlan) -> PlanInfo:
    """Continue a plan with the steps and options that it has. Raises unless it has ended."""
    plans.lock(db)
    old = plans.find(db, who.tenant, asked.plan_id)
    _require_ended(old, old.name)
    if old.scope or scope:  # The engine, the agents and the source folder were flags of `run`.
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"only `serve` continues a plan this way, and only its own; in the plan's folder, use"
            f" `compass-runner run --continue --plan {old.id} FILE`",
        )
    options = plans.options(old)
    options = evolve(options, spend_cap=asked.spend_cap or options.spend_cap)
    if options.spend_cap is not None and old.spent >= options.spend_cap:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"{old.name} has spent {old.spent:g}, and would pause again; give a higher spend cap",
        )
    return _continue(db, who, old, scope, stored_plan(db, old), options, {})


def _require_ended(plan: Row, name: str) -> None:
    if plan.state == PlanState.RUNNING:
        raise CompassError(
            Code.ALREADY_RUNNING,
            f"{name} is still running; wait for it, or use `plan cancel {plan.id}`",
        )


def _continue(
    db: Connection,
    who: Identity,
    old: Row,
    scope: str,
    plan: Plan,
    options: PlanOptions,
    columns: dict[str, object],
) -> PlanInfo:
    status = PLAN.after(read_status(old.state, old.halt), PlanChange.CONTINUE)
    settings = _settings(db, scope, plan, options) | columns
    if old.state != PlanState.INTERRUPTED:  # The user may have changed a key, or waited.
        settings["refusals"] = None
    plans.change(db, old.id, first_event=old.last_event + 1, **status._asdict(), **settings)
    events.add(db, old.id, event("plan.continued", by=who.account))
    if notices := _carry_over(db, old, scope, plan, options):
        events.add(db, old.id, *notices)
    announce(db, plans.CONTINUED)
    end_if_over(db, old.id)
    return plans.info(db, who.tenant, old.id)


def read_continuation(
    db: Connection, who: Identity, asked: ReadContinuation, plan: Plan | None
) -> Continuation:
    """Describe what a plan would go on with. Raises `NOT_FOUND` if there is no such plan."""
    if (old := _find(db, who, asked.plan_id, asked.origins)) is None:
        raise CompassError(Code.NOT_FOUND, f"{asked.name} has not run here")
    options = plans.options(old)
    finished, check_only, under_way, edited = [], [], [], []
    if plan is not None:
        continuation.check_dialect(asked, options.dialect, plan.dialect)
        rows = steps.all_of(db, old.id)
        old_steps = [steps.definition(row) for row in rows]
        matches = continuation.match_steps(plan.steps, old_steps)
        opening = _openings(old, plan, options)
        for step in plan.steps:
            if (at := matches.get(step.id)) is None:
                continue
            record = _record(rows[at])
            if record.finished:
                finished.append(step.id)
                ran = continuation.as_it_ran(step, old_steps[at], rows[at].result)
                if continuation.edit_is_ignored(ran, ticked=step.ticked):
                    edited.append(step.id)
            elif step.ticked:
                continue
            elif record.state == StepState.RUNNING:
                under_way.append(step.id)
            elif opening(rows[at], step, old_steps[at]).phase == Phase.RESTORE:
                check_only.append(step.id)
    is_own = (old.continued_by or old.account) == who.account
    return Continuation(
        plans.info(db, who.tenant, old.id),
        options if is_own else None,  # Its variables may hold secrets.
        tuple(finished),
        tuple(check_only),
        tuple(under_way),
        tuple(edited),
    )


def _find(db: Connection, who: Identity, plan_id: str | None, origins: Sequence[str]) -> Row | None:
    if plan_id is None:
        # A team's clones of one repository give a plan file the same origin.
        own = plans.newest(db, who.tenant, origins, who.account)
        return own or plans.newest(db, who.tenant, origins)
    return plans.find(db, who.tenant, plan_id)


def _settings(db: Connection, scope: str, plan: Plan, options: PlanOptions) -> dict[str, object]:
    """Return the columns that each run of a plan sets afresh."""
    return {
        "served": back_of_queue(plans.highest_served(db, scope)),
        "scope": scope,
        "waiting": None,
        "ended_at": None,
        "reason": None,
        "options": codec.unstructure(evolve(options, dialect=plan.dialect)),
        "context": plan.context,
        "max_parallel": options.max_parallel,
        "spend_cap": options.spend_cap,
        "time_left": options.deadline,
    }


def _carry_over(
    db: Connection, old: Row, scope: str, plan: Plan, options: PlanOptions
) -> list[dict[str, Any]]:
    """Lay out the new steps with what the old ones had reached. Return notices for the user."""
    rows = steps.all_of(db, old.id)
    old_steps = [steps.definition(row) for row in rows]
    matches = continuation.match_steps(plan.steps, old_steps)
    held = {each.position: each for each in claims.drop_all(db, old.id)}
    opening = _openings(old, plan, options)
    notices, earlier, resumed = [], {}, set()
    # Events name a step by the id that it had at the time.
    if renamed := {new: rows[at].id for new, at in matches.items() if rows[at].id != new}:
        events.add(db, old.id, *(event("step.renamed", *ids) for ids in renamed.items()))
    peers.keep_steps(db, old.id, {rows[at].id: new for new, at in matches.items()})
    for position, step in enumerate(plan.steps):
        if (at := matches.get(step.id)) is None:
            continue
        record = earlier[step.id] = _edited(rows[at], step, old_steps[at], opening)
        if record.finished:
            ran = continuation.as_it_ran(step, old_steps[at], rows[at].result)
            earlier[step.id] = evolve(record, result=rows[at].result | {"ran": ran})
            if continuation.edit_is_ignored(ran, ticked=step.ticked):
                notices.append(event("plan.notice", step.id, edited_note(old.id, step.id)))
        elif continuation.resumes(record, old.scope, scope):
            claim = held.pop(rows[at].position)
            notices += _resume(db, claim, position, step, old_steps[at])
            resumed.add(step.id)
    lay_out(db, old.id, plan, earlier, resumed)
    withdraw_approvals(db, (row for row in steps.all_of(db, old.id) if row.blockers))
    for claim in held.values():
        left = f"the interrupted work in the container {claim.container} is not continued"
        notices.append(event("plan.notice", None, left))
    return notices


def _edited(row: Row, new: PlanStep, old: PlanStep, opening: _Opening) -> continuation.StepRecord:
    """Return a step's record, with what its edit means for its approval and its next attempt."""
    record = _record(row)
    if record.finished:
        return record
    gated = not continuation.keeps_approval(new, old, record)
    return evolve(record, opening=stored_stage(opening(row, new, old)), gated=gated)


def _openings(old_plan: Row, plan: Plan, options: PlanOptions) -> _Opening:
    in_place, has_new_notes = options.workspace.in_place, plan.context != old_plan.context

    def opening(row: Row, new: PlanStep, old: PlanStep) -> Stage:
        stage, result = read_stage(row.opening), steps.result(row)
        return continuation.continued_opening(
            new, old, stage, result, in_place=in_place, has_new_notes=has_new_notes
        )

    return opening


def _resume(
    db: Connection, claim: Row, position: int, new: PlanStep, old: PlanStep
) -> list[dict[str, Any]]:
    """Put an interrupted claim back. If it is parked, return an event that says so again."""
    halt, stage = (
        continuation.resumed_halt(new, old, read_halt(claim.halt)),
        read_stage(claim.stage),
    )
    if stage.phase == Phase.LAND and new.check != old.check:
        stage = evolve(stage, phase=Phase.CHECK)
    changed = {"position": position, "owner": None, "halt": halt, "stage": stored_stage(stage)}
    claims.add(db, **claim._asdict() | changed)
    if halt is not None or claim.parked in (None, Wait.SLOT):
        return []
    kind = f"step.needs_{claim.parked}" if claim.parked in FOR_A_PERSON else "step.waiting"
    return [event(kind, new.id, claim.reason, waits_for=claim.parked)]


def _record(row: Row) -> continuation.StepRecord:
    return continuation.StepRecord(
        state=StepState(row.state),
        key=row.key,
        since=row.since,
        attempts=row.attempts,
        session_id=row.session_id,
        started_at=row.started_at,
        ended_at=row.ended_at,
        result=row.result,
        gated=row.gated,
        agent=row.agent,
    )
