"""A plan's graph. Each step counts what it waits for, so the end of one costs only its edges."""

import secrets
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import attrs
from sqlalchemy import Connection, bindparam, delete, select, update

from ..protocol import codec
from ..protocol.plans import StepInfo, StepPage, StepResult
from ..protocol.steps import Plan, Step
from .prepared import Prepared, Row
from .schema import step_edges, steps

_PAGE = 200

_OF_PLAN = steps.c.plan_id == bindparam("plan")
_THIS = (_OF_PLAN, steps.c.position == bindparam("at"))
FIND = Prepared(select(steps).where(*_THIS))
CHANGE = Prepared(update(steps).where(*_THIS))
_LATER = select(step_edges.c.later).where(
    step_edges.c.plan_id == bindparam("plan"), step_edges.c.earlier == bindparam("at")
)
_WAITERS = update(steps).where(_OF_PLAN, steps.c.position.in_(_LATER), steps.c.blockers > 0)
_RETURNED = (steps.c.position, steps.c.id, steps.c.state, steps.c.free, steps.c.blockers)
_UNBLOCK = Prepared(_WAITERS.values(blockers=steps.c.blockers - 1).returning(*_RETURNED))
_DOOM = Prepared(_WAITERS.values(blockers=-1).returning(*_RETURNED))
_IN_STATE = Prepared(
    select(steps)
    .where(_OF_PLAN, steps.c.state == bindparam("wanted"))
    .order_by(steps.c.position)
    .limit(bindparam("at_most"))
)
_ADD = Prepared(steps.insert())
_ADD_EDGE = Prepared(step_edges.insert())


def in_state(db: Connection, plan_id: str, state: str, at_most: int = 1) -> list[Row]:
    return _IN_STATE.all(db, plan=plan_id, wanted=state, at_most=at_most)


def definition(row: Row) -> Step:
    return Step(**row.definition)


def result(row: Row) -> StepResult | None:
    return row.result and codec.structure(row.result, StepResult, "result")


def all_of(db: Connection, plan_id: str) -> Sequence[Row]:
    query = select(steps).where(_OF_PLAN, steps.c.definition.is_not(None))
    return db.execute(query.order_by(steps.c.position), {"plan": plan_id}).all()


def recognize(new: Sequence[Step], old: Sequence[Row]) -> dict[str, Row]:
    """Which old row each step of an edited plan is, by its id.

    It is the same step if it has the id that the plan gave it, or else the same text, or else a
    title that only it has. A made id proves nothing, since a new step may have taken it. Old steps
    of one text are told apart by a neighbour if they can be, and otherwise by their order.
    """
    were = [definition(row) for row in old]
    twins = {text for text, count in Counter(step.text for step in were).items() if count > 1}
    left = dict(enumerate(_traits(were, twins)))
    waiting = dict(zip((step.id for step in new), _traits(new, twins), strict=True))
    found: dict[str, Row] = {}
    for trait in ("id", "previous", "next", "text", "title"):
        alike: dict[object, list[int]] = {}
        for at, traits in left.items():
            if traits[trait] is not None:
                alike.setdefault(traits[trait], []).append(at)
        rivals = Counter(traits[trait] for traits in waiting.values())
        for name, traits in list(waiting.items()):
            places = alike.get(value := traits[trait])
            if places and (trait == "text" or len(places) == rivals[value] == 1):
                found[name] = old[at := places.pop(0)]
                del left[at], waiting[name]
    return found


def _traits(plan: Sequence[Step], twins: Container[str]) -> Iterator[dict[str, object]]:
    def pair(step: Step, neighbour: Step | None) -> tuple[str, str] | None:
        return (step.text, neighbour.text) if neighbour and step.text in twins else None

    for previous, step, following in zip([None, *plan], plan, [*plan[1:], None], strict=False):
        yield {
            "id": step.id if step.named else None,
            "previous": pair(step, previous),
            "next": pair(step, following),
            "text": step.text,
            "title": step.title,
        }


def lay_out(
    db: Connection,
    plan_id: str,
    plan: Plan,
    earlier: Mapping[str, Row],
    resumed: Container[str],
) -> None:
    """Write the graph anew. A step's position is its index in the plan.

    `earlier` has the rows that steps had before; finished ones stay so, and `resumed` ones run on.
    """
    for table in (steps, step_edges):
        db.execute(delete(table).where(table.c.plan_id == plan_id))
    nodes: dict[str, Step | None] = {step.id: step for step in plan.steps}
    nodes |= dict.fromkeys(plan.joins)
    positions = {name: position for position, name in enumerate(nodes)}
    rows, edges = [], []
    for name, step in nodes.items():
        # A ticked step waits for nothing, so the parser lets a cycle pass through one.
        after = set(plan.joins[name] if step is None else () if step.ticked else step.after)
        edges += [
            {"plan_id": plan_id, "earlier": positions[each], "later": positions[name]}
            for each in after
        ]
        row = _row(step, earlier.get(name), len(after), name in resumed)
        rows.append({"plan_id": plan_id, "position": positions[name], "id": name, **row})
    _ADD.run_each(db, rows)
    _ADD_EDGE.run_each(db, edges)
    for row in rows:
        if row["free"] and not row["blockers"]:
            release(db, plan_id, row["position"])


def _row(step: Step | None, old: Row | None, blockers: int, resumed: bool) -> dict[str, Any]:
    # One that is done with no result was only ticked, and may not be any more.
    if old is not None and (resumed or (old.state == "done" and old.result)):
        state = old.state
    elif step is None or step.ticked:
        state, old = "done", None
    else:
        state = "waiting" if blockers else "ready"
    kept = ("session_id", "started_at", "ended_at", "result")
    return {
        "key": old.key if old else secrets.token_hex(12),
        "definition": step and attrs.asdict(step, filter=lambda field, _: field.name != "after"),
        "state": state,
        "free": state == "done",
        "blockers": blockers,
        "attempts": old.attempts if old and (resumed or state == "done") else 0,
        "failures": 0,
        "setbacks": 0,
        **{name: getattr(old, name) if old and state == old.state else None for name in kept},
    }


def release(db: Connection, plan_id: str, position: int) -> None:
    """This step is done: make ready whatever waited for it alone."""
    done, ready = [position], []
    while done:
        for row in _UNBLOCK.all(db, plan=plan_id, at=done.pop()):
            if row.blockers == 0 and row.free:
                done.append(row.position)
            elif row.blockers == 0 and row.state == "waiting":
                ready.append({"plan": plan_id, "at": row.position, "state": "ready"})
    CHANGE.run_each(db, ready)


def skip_after(db: Connection, plan_id: str, position: int) -> list[str]:
    """This step has failed: skip all that depends on it, and return their ids."""
    failed, skipped = [position], {}
    while failed:
        for row in _DOOM.all(db, plan=plan_id, at=failed.pop()):
            failed.append(row.position)
            if row.state == "waiting":
                skipped[row.position] = row.id
    CHANGE.run_each(db, [{"plan": plan_id, "at": at, "state": "skipped"} for at in skipped])
    return [skipped[at] for at in sorted(skipped)]


def page(db: Connection, plan_id: str, first: int) -> StepPage:
    query = select(steps).where(
        _OF_PLAN, steps.c.position >= first, steps.c.definition.is_not(None)
    )
    rows = db.execute(query.order_by(steps.c.position).limit(_PAGE), {"plan": plan_id}).all()
    infos = tuple(
        StepInfo(
            row.id,
            row.definition["title"][:500],
            row.state,
            row.attempts,
            row.session_id,
            row.started_at,
            row.ended_at,
            result(row),
        )
        for row in rows
    )
    return StepPage(infos, rows[-1].position + 1 if len(rows) == _PAGE else None)
