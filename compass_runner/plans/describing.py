"""Describes steps for clients, with what each is waiting for."""

import time
from collections.abc import Container, Sequence

from attrs import evolve
from sqlalchemy import Connection

from ..display.text import edited_note
from ..protocol.plans import FOR_A_PERSON, PlanState, Question, StepInfo, StepPage, StepResult
from ..protocol.text import span
from ..store import claims, peers, plans, steps
from ..store.prepared import Row
from . import texts
from .policy import continuation, providers
from .stages import TO_START, Wait, read_stage
from .states import StepState

_PAGE = 200


def step_page(db: Connection, tenant: str, plan_id: str, first: int) -> StepPage:
    """Return one page of steps, from the position `first`. Raises `NOT_FOUND` for the plan."""
    plan, held = plans.find(db, tenant, plan_id), claims.of_plan(db, plan_id)
    rows = steps.page(db, plan_id, first, _PAGE)
    after_last = rows[-1].position + 1 if len(rows) == _PAGE else None
    return StepPage(describe(db, plan, held, rows), after_last)


def describe(
    db: Connection, plan: Row, held: Sequence[Row], rows: Sequence[Row]
) -> tuple[StepInfo, ...]:
    """Describe these steps of one plan, given its claims.

    Read the claims first. Then a step that waits for approval has the result that it waits with.
    """
    claim_of = {each.position: each for each in held}
    locks = steps.locks_in_use(db, plan) if any(row.lock for row in rows) else set()
    spawned = peers.of_steps(db, plan.id, [row.id for row in rows if row.attempts])
    infos = []
    for row in rows:
        claim = claim_of.get(row.position) if row.state == StepState.RUNNING else None
        wait, message = _wait_of(plan, row, claim, locks) or (None, None)
        check = (row.result or {}).get("ran", {}).get("check", row.definition["check"])
        infos.append(
            StepInfo(
                row.id,
                row.definition["title"][:500],
                row.state,
                row.attempts,
                row.session_id,
                row.started_at,
                row.ended_at,
                _result(row),
                waits_for=wait and wait.value,
                wait_message=message,
                agent=row.agent or row.definition["agent"],
                check=check and check[:2000],
                question=_question(db, claim) if claim and wait == Wait.ANSWER else None,
                peers=tuple(spawned.get(row.id, ())),
            )
        )
    return tuple(infos)


def _result(row: Row) -> StepResult | None:
    """Return a step's result, with notes on what has changed since it finished."""
    if (result := steps.result(row)) is None:
        return None
    notes = list(result.notes)
    if continuation.edit_is_ignored(row.result.get("ran", ()), ticked=row.definition["ticked"]):
        notes.append(edited_note(row.plan_id, row.id))
    if sent_back := row.result.get("outdated_by"):
        notes.append(texts.outdated(sent_back))
    return evolve(result, notes=tuple(notes))


def _question(db: Connection, claim: Row) -> Question | None:
    whole = claims.find(db, claim.token)
    return read_stage(whole.stage).question if whole else None


def _wait_of(
    plan: Row, step: Row, claim: Row | None, locks: Container[str]
) -> tuple[Wait, str] | None:
    if claim is not None and claim.parked is not None and claim.halt is None:
        if claim.parked in FOR_A_PERSON:
            return Wait(claim.parked), claim.reason
        if plan.state == PlanState.RUNNING:
            wait = Wait(claim.parked)
            return wait, _no_slot(plan) if wait == Wait.SLOT else claim.reason
    if step.state != StepState.READY:
        return None
    if step.gated:
        return Wait.APPROVAL, TO_START
    if plan.state != PlanState.RUNNING or plan.halt is not None:
        return None
    if step.lock in locks:
        return Wait.LOCK, f"another step has the lock {step.lock}"
    if plan.refusals:
        agents, now = (
            providers.candidates(step.definition["agent"], plans.options(plan)),
            time.time(),
        )
        if left := providers.next_try(agents, providers.read_refusals(plan.refusals), now) - now:
            return Wait.PROVIDER, f"the provider of {agents[0]} refuses; next try in {span(left)}"
    return (Wait.RUNNER, plan.waiting) if plan.waiting else (Wait.SLOT, _no_slot(plan))


def _no_slot(plan: Row) -> str:
    limits = "--max-parallel" if plan.spend_cap is None else "--max-parallel or --spend-cap"
    return f"{limits} leaves no room for it yet"
