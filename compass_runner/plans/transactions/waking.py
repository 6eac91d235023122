"""`waiting-is-free` and `max-parallel`: gives a slot back to parked claims whose wait is over."""

from collections import Counter
from collections.abc import Sequence

from attrs import evolve
from sqlalchemy import Connection

from ...protocol.plans import FOR_A_PERSON
from ...store import claims, events, plans, runners, scheduling, steps
from ...store.events import event
from ...store.prepared import Row
from ..policy import providers
from ..stages import Phase, read_stage, stored_stage
from ..states import HALT, HaltChange
from ..work import Claim
from . import spending
from .loading import take_over


def wake(db: Connection, held: Sequence[Row], owner: str, cap: int, now: float) -> list[Claim]:
    """Take the parked ones among `held` that can go on, until `cap` claims have a slot.

    One that has a halt is taken too. It stays parked, since cleaning up needs no slot.
    """
    running = Counter(each.plan_id for each in held if each.parked is None)
    woken = []
    idle = (each for each in held if each.parked is not None and each.owner is None)
    for claim in sorted(idle, key=lambda each: each.wake_at):
        if claim.halt is None:
            if claim.parked in FOR_A_PERSON or (claim.wake_at > now and not claim.plan_halt):
                continue
            plan, row = plans.get(db, claim.plan_id), claims.get(db, claim.token)
            has_slot = running.total() < cap and running[plan.id] < (plan.max_parallel or cap)
            if _stops_for_pause(db, plan, row):
                claims.set_halts(db, {row.token: HALT.after(None, HaltChange.PAUSE)})
            elif has_slot and claim.wake_at <= now and _unpark(db, plan, row, now):
                running[plan.id] += 1
            else:
                continue
        if taken := take_over(db, claim.token, claim.beat, owner):
            woken.append(taken[0])
    return woken


def _stops_for_pause(db: Connection, plan: Row, claim: Row) -> bool:
    """A paused plan lets finished work land, but begins no turn."""
    if read_stage(claim.stage).phase != Phase.TURN:
        return False
    step = steps.get(db, plan.id, claim.position)
    return plan.halt is not None or spending.pause_at_cap(db, plan, step.id)


def _unpark(db: Connection, plan: Row, claim: Row, now: float) -> bool:
    """Give the claim a slot, unless its runner, its providers or the spend cap leave no room."""
    runner = next(iter(runners.of_tenant(db, plan.tenant, claim.runner_id)), None)
    most = runner.max_sessions if runner else None
    if most is not None and scheduling.loads(db, plan.tenant)[claim.runner_id] >= most:
        return False
    stage = read_stage(claim.stage)
    if stage.phase != Phase.TURN:
        claims.change(db, claim.token, parked=None)
        return True
    step = steps.get(db, plan.id, claim.position)
    own = step.definition["agent"]
    agents = providers.candidates(own, plans.options(plan), runner.agents if runner else None)
    agent = providers.first_free(agents, providers.read_refusals(plan.refusals), now)
    if agent is None or not spending.has_room(db, plan):
        return False
    change = f"{agent} takes over" if agent != (stage.fallback or own) else None
    stage = evolve(stage, fallback=None if agent == own else agent)
    claims.change(db, claim.token, parked=None, reason=None, cost=0, stage=stored_stage(stage))
    steps.change(db, plan.id, claim.position, agent=agent)
    events.add(db, plan.id, event("step.resumed", step.id, change, session_id=claim.session_id))
    return True
