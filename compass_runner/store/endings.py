"""What the end of an attempt means for its step, and for the plan."""

import time
from collections import Counter

import attrs
from sqlalchemy import Connection, bindparam, delete, update

from ..protocol import codec
from . import events, plans, steps
from .claims import OURS, Ending, Verdict
from .events import event
from .prepared import Prepared
from .schema import claims
from .schema import plans as plan_rows

# How often a step is begun again because its runner went away.
_SETBACKS = 3

_DROP = Prepared(
    delete(claims).where(*OURS).returning(claims.c.plan_id, claims.c.position, claims.c.halt)
)
_SPEND = Prepared(
    update(plan_rows).where(plans.THIS).values(spent=plan_rows.c.spent + bindparam("cost"))
)


def _ending(ending: Ending, halt: str | None) -> Ending:
    """A verdict may be older than a kill, an edit or a continuation, which then overrules it."""
    if ending == Ending.DONE:
        return ending
    if halt == "killed":
        return Ending.KILLED
    if halt == "edited" or (halt is None and ending in (Ending.KILLED, Ending.CANCELLED)):
        return Ending.INTERRUPTED
    return ending


def finish(db: Connection, token: str, owner: str, verdict: Verdict) -> None:
    """Free the slot and move the plan on. Does nothing if the claim is no longer the owner's."""
    plans.lock(db)
    if (dropped := _DROP.first(db, ours=token, by=owner)) is None:
        return
    plan_id, position, halt = dropped
    step = steps.FIND.one(db, plan=plan_id, at=position)
    ending, result = _ending(verdict.ending, halt), verdict.result
    failures = step.failures + (ending == Ending.FAILED)
    setbacks = step.setbacks + (ending == Ending.INTERRUPTED)
    ticked = step.definition["ticked"] and ending != Ending.DONE  # While it was interrupted.
    if ticked:
        state = "done"
    elif ending in (Ending.DONE, Ending.CANCELLED):
        state = str(ending)
    elif ending == Ending.KILLED or failures > step.definition["retries"] or setbacks > _SETBACKS:
        state = "failed"
    elif step.blockers < 0:
        state = "skipped"
    else:
        state = "waiting" if step.blockers else "ready"
    if cost := result.usage.get("cost"):
        _SPEND.run(db, plan=plan_id, cost=cost)
    if last := steps.result(step):
        usage = Counter[str](last.usage) + Counter[str](result.usage)
        result = attrs.evolve(result, usage=dict(usage))
    counts = {"state": state, "failures": failures, "setbacks": setbacks, "ended_at": time.time()}
    # An edit may have put new steps before it. Then it passes on the order, as a join does.
    free = state == "done" and step.blockers != 0
    stored = None if ticked else codec.unstructure(result)
    cut_short = ending != Ending.FAILED and state in ("waiting", "ready")
    if cut_short and failures and last:
        # The next attempt is to hear how the step failed, and not how this one was cut short.
        stored = codec.unstructure(attrs.evolve(last, usage=result.usage))
    steps.CHANGE.run(db, plan=plan_id, at=position, result=stored, free=free, **counts)
    again = "paused" if ending == Ending.BLOCKED else "retrying"
    kind = again if state in ("waiting", "ready") else state
    told = [event(f"step.{kind}", step.id, result.message)]
    if (ticked or kind == again) and (kept := result.kept_branch or result.kept_container):
        told.append(event("plan.notice", step.id, f"the work of this attempt is kept in {kept}"))
    if state == "done" and not free:
        steps.release(db, plan_id, position)
    elif state == "failed":
        why = f"{step.id} failed"
        told += [event("step.skipped", id, why) for id in steps.skip_after(db, plan_id, position)]
    events.add(db, plan_id, *told)
    if ending == Ending.BLOCKED:
        plans.halt(db, plan_id, "paused", str(result.message))
    plans.settle(db, plan_id)
