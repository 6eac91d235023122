"""Queries on the events of plans. Each plan's events are numbered from 1."""

import json
import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, Text, bindparam, func, select, type_coerce, update

from ..protocol.notifications import KINDS
from ..protocol.plans import PlanEvent
from . import notifications
from .changes import announce
from .database import exclusive
from .prepared import Prepared
from .schema import plan_events, plans

_PAGE = 1000
_LONGEST_MESSAGE = 2000

_NUMBER = Prepared(
    update(plans)
    .where(plans.c.id == bindparam("plan"))
    .values(last_event=plans.c.last_event + bindparam("count"))
    .returning(plans.c.last_event)
)
_ADD = Prepared(plan_events.insert())
_AFTER = Prepared(
    select(plan_events.c.seq, plan_events.c.event)
    .where(plan_events.c.plan_id == bindparam("plan"), plan_events.c.seq > bindparam("after"))
    .order_by(plan_events.c.seq)
    .limit(_PAGE)
)


def event(
    kind: str, step: str | None = None, message: str | None = None, **rest: str | None
) -> dict[str, Any]:
    """Return an event for `add`, with the present time. A long message is cut."""
    message = message and message[:_LONGEST_MESSAGE]
    return {"time": time.time(), "kind": kind, "step": step, "message": message, **rest}


def add(db: Connection, plan_id: str, *events: dict[str, Any]) -> None:
    """Append events to a plan, and wake those who follow it."""
    # This lock always comes before the plan's row, or groups of writes could deadlock.
    exclusive(db, "plans")
    last = _NUMBER.one(db, plan=plan_id, count=len(events)).last_event
    numbered = list(enumerate(events, last - len(events) + 1))
    _ADD.run_each(db, [{"plan_id": plan_id, "seq": seq, "event": each} for seq, each in numbered])
    if notable := {seq: each for seq, each in numbered if each["kind"] in KINDS}:
        notifications.queue(db, plan_id, notable)
    announce(db, f"plan:{plan_id}")


def page(db: Connection, plan_id: str, after: int) -> tuple[PlanEvent, ...]:
    """Return the next page of events, from the one that follows the number `after`."""
    rows = _AFTER.all(db, plan=plan_id, after=after)
    return tuple(PlanEvent(seq, **fields) for seq, fields in rows)


def of_step(
    db: Connection, plan_id: str, step_id: str, most: int | None = None, *, after: int = 0
) -> tuple[PlanEvent, ...]:
    """Return a step's newest events, oldest first, also those from before it had this id.

    An event names a step by the id that it had at the time. A run of `step.renamed` events applies
    all at once, since two steps may have swapped their ids.
    """
    seq = plan_events.c.seq
    runs: list[list[PlanEvent]] = []
    for rename in _newest_with(db, plan_id, "kind", "step.renamed", seq > after):
        if not runs or runs[-1][-1].seq != rename.seq + 1:
            runs.append([])
        runs[-1].append(rename)
    found: list[PlanEvent] = []
    before: list[ColumnElement[bool]] = []
    for run in [*runs, []]:
        since = run[-1].seq if run else after + 1
        found += _newest_with(db, plan_id, "step", step_id, seq >= since, *before, most=most)
        old_ids = {each.step: str(each.message) for each in run}
        if step_id not in old_ids and step_id in old_ids.values():  # It was another step's id.
            break
        step_id, before = old_ids.get(step_id, step_id), [seq < since]
    return tuple(found[:most][::-1])


def last_of_kind(db: Connection, plan_id: str, kind: str) -> int:
    """Return the number of the plan's last event of this kind, or 0."""
    return next((each.seq for each in _newest_with(db, plan_id, "kind", kind, most=1)), 0)


def _newest_with(
    db: Connection,
    plan_id: str,
    name: str,
    value: str,
    *where: ColumnElement[bool],
    most: int | None = None,
) -> list[PlanEvent]:
    """Search the stored text, which needs no index to be kept up by every step of every plan."""
    text = type_coerce(plan_events.c.event, Text)
    # On SQLite, LIKE would ignore case.
    has_field = func.replace(text, json.dumps({name: value})[1:-1], "") != text
    query = select(*plan_events.c["seq", "event"]).where(
        plan_events.c.plan_id == plan_id, has_field, *where
    )
    rows = db.execute(query.order_by(plan_events.c.seq.desc()).limit(most))
    return [PlanEvent(seq, **fields) for seq, fields in rows]
