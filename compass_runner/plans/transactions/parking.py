"""`waiting-is-free`: takes the slot from a claim that must wait. `waking` gives it one again."""

from attrs import evolve
from sqlalchemy import Connection

from ..._clock import backoff
from ...protocol import codec
from ...protocol.text import span
from ...store import artifacts, claims, events, plans, steps
from ...store.changes import announce
from ...store.events import event
from ...store.prepared import Row
from ..policy import providers, retries, rounds
from ..retrying import cause_of
from ..stages import Phase, Stage, Suspension, Wait, stored_stage
from ..states import PlanChange
from ..work import Claim
from . import spending
from .stopping import halt

_LONGEST_BRANCH_WAIT = 8


def park(db: Connection, claim: Claim, owner: str, suspension: Suspension, now: float) -> None:
    """Store how far the attempt has got and what it waits for, unless the claim is another's."""
    plans.lock(db)
    if (held := claims.find(db, claim.token)) is None or held.owner != owner:
        return
    step = steps.get(db, held.plan_id, held.position)
    spending.count(db, held, suspension.result, is_whole=suspension.waits_for != Wait.PROVIDER)
    result = retries.with_totals(steps.result(step), suspension.result)
    steps.change(db, held.plan_id, held.position, result=codec.unstructure(result))
    stage = rounds.after_suspension(claim.stage, suspension, now)
    reason, wake_at = suspension.reason, now
    if stage.phase == Phase.TURN:
        artifacts.discard_unpublished(db, claim.token)
    match suspension.waits_for:
        case Wait.PROVIDER:
            reason, wake_at = _wait_for_provider(db, claim, stage, suspension, now)
        case Wait.BRANCH:
            wake_at = now + backoff(stage.branch_tries, 1, _LONGEST_BRANCH_WAIT)
            if stage.branch_tries == 1 or cause_of(reason) != cause_of(held.reason or ""):
                events.add(
                    db, claim.plan_id, event("step.waiting", step.id, reason, waits_for="branch")
                )
        case Wait.APPROVAL:
            events.add(db, claim.plan_id, event("step.needs_approval", step.id, reason))
        case Wait.ANSWER:
            events.add(db, claim.plan_id, event("step.needs_answer", step.id, reason))
        case _:
            _use_a_retry(db, step, reason)
    # The count of beats rises, so that a reaper that has just read this claim cannot take it.
    claims.change(
        db,
        claim.token,
        owner=None,
        beat=held.beat + 1,
        cost=None,
        stage=stored_stage(stage),
        parked=suspension.waits_for,
        wake_at=wake_at,
        reason=reason,
    )
    announce(db, plans.WORK)


def _use_a_retry(db: Connection, step: Row, reason: str) -> None:
    counts = {"failures": step.failures + 1, "attempts": step.attempts + 1}
    steps.change(db, step.plan_id, step.position, **counts)
    repairing = f"{reason}; it goes back to its agent, with its work in place"
    events.add(db, step.plan_id, event("step.retrying", step.id, repairing))


def _wait_for_provider(
    db: Connection, claim: Claim, stage: Stage, suspension: Suspension, now: float
) -> tuple[str, float]:
    """Store the refusal, and pause the plan if it is one too many. Return why and when to wake."""
    plan, agent, since = plans.get(db, claim.plan_id), claim.agent, stage.refused_since or now
    options, refusals = plans.options(plan), providers.read_refusals(plan.refusals)
    old = refusals.get(agent)
    if old is not None and suspension.progressed:
        old = evolve(old, tries=0)
    patience = options.wait_for_quota
    refusals[agent] = providers.after_refusal(old, now, suspension.retry_after, since + patience)
    plans.change(db, plan.id, refusals=providers.stored_refusals(refusals))
    offered = claim.runner.agents if claim.runner else None
    agents = providers.candidates(str(claim.step.agent), options, offered)
    wake_at = providers.next_try(agents, refusals, now)
    reason = f"the provider of {agent} has refused: {suspension.reason.rstrip('.')}"
    if providers.gives_up(agents, refusals, now, since, patience):
        if suspension.retry_after:
            reason += f"; it asks to wait {span(suspension.retry_after)}"
        reason += f"; a step waits at most {span(patience)} (--wait-for-quota)"
        halt(db, plan.id, PlanChange.PAUSE, reason)
    else:
        then = f"; next try in {span(wake_at - now)}" if wake_at > now else ""
        events.add(
            db, plan.id, event("step.waiting", claim.step.id, reason + then, waits_for="provider")
        )
    return reason, wake_at
