"""Queries on the steps of a plan, and on the edges between them.

A step is known by its plan and its position. A row with no definition is a join.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import attrs
from sqlalchemy import Connection, bindparam, delete, exists, select, update

from ..protocol import codec
from ..protocol.errors import Code, CompassError
from ..protocol.plans import FOR_A_PERSON, StepResult
from ..protocol.steps import PlanStep
from .plans import RUNNING_IN_SCOPE, state_of
from .prepared import Prepared, Row
from .schema import claims, plans, step_edges, steps

_State = TypeVar("_State", bound=str)

_OF_PLAN = steps.c.plan_id == bindparam("plan")
_THIS = (_OF_PLAN, steps.c.position == bindparam("at"))
_WITHOUT_JOINS = (
    select(steps).where(_OF_PLAN, steps.c.definition.is_not(None)).order_by(steps.c.position)
)
_GET = Prepared(select(steps).where(*_THIS))
_CHANGE = Prepared(update(steps).where(*_THIS))
_LATER = select(step_edges.c.later).where(
    step_edges.c.plan_id == bindparam("plan"), step_edges.c.earlier == bindparam("at")
)
_WAITERS = update(steps).where(_OF_PLAN, steps.c.position.in_(_LATER), steps.c.blockers > 0)
_RETURNED = steps.c["position", "id", "state", "free", "blockers", "gated"]
_UNBLOCK = Prepared(_WAITERS.values(blockers=steps.c.blockers - 1).returning(*_RETURNED))
_BLOCK = Prepared(_WAITERS.values(blockers=-1).returning(*_RETURNED))
_holder = steps.alias("holder")
_LOCKS_IN_USE = select(_holder.c.lock).where(
    claims.c.plan_id == plans.c.id,
    *RUNNING_IN_SCOPE,
    plans.c.tenant == bindparam("tenant"),
    _holder.c.plan_id == claims.c.plan_id,
    _holder.c.position == claims.c.position,
    _holder.c.lock.is_not(None),
)
_STARTABLE = (
    select(steps)
    .where(_OF_PLAN, steps.c.state == bindparam("wanted"), steps.c.gated.is_not(True))
    .where(steps.c.lock.is_(None) | steps.c.lock.not_in(_LOCKS_IN_USE))
    .order_by(steps.c.position)
    .limit(bindparam("at_most"))
)
_FIRST_STARTABLE = Prepared(_STARTABLE)
_IS_JOIN = steps.c.definition.is_(None).label("is_join")
_OUTLINE = Prepared(select(*steps.c["id", "waits_for", "result"], _IS_JOIN).where(*_THIS))
_GRAPH = Prepared(
    select(*steps.c["position", "key", "ticked", "waits_for"])
    .where(_OF_PLAN)
    .order_by(steps.c.position)
)
_ADD = Prepared(steps.insert())
_ADD_EDGE = Prepared(step_edges.insert())


def definition(row: Row) -> PlanStep:
    return PlanStep(**row.definition | {"artifacts": tuple(row.definition.get("artifacts", ()))})


def stored_definition(step: PlanStep) -> dict[str, Any]:
    """Return a step as it is stored. What it waits for is stored as edges."""
    return attrs.asdict(step, filter=lambda field, _: field.name != "after")


def result(row: Row) -> StepResult | None:
    return row.result and codec.structure(row.result, StepResult, "result")


def get(db: Connection, plan_id: str, position: int) -> Row:
    return _GET.one(db, plan=plan_id, at=position)


def outline(db: Connection, plan_id: str, position: int) -> Row:
    """Return a row's `id`, `waits_for`, `result` and `is_join`, without its long definition."""
    return _OUTLINE.one(db, plan=plan_id, at=position)


def graph(db: Connection, plan_id: str) -> list[Row]:
    """Return the `position`, `key`, `ticked` and `waits_for` of every row, in order."""
    return _GRAPH.all(db, plan=plan_id)


def named(db: Connection, plan_id: str, step_id: str) -> Row | None:
    return db.execute(_WITHOUT_JOINS.where(steps.c.id == step_id), {"plan": plan_id}).first()


def find(db: Connection, tenant: str, plan_id: str, step_id: str) -> Row:
    """Return a step of a tenant's plan. Raises `NOT_FOUND` for the plan or the step."""
    state_of(db, tenant, plan_id)
    if (step := named(db, plan_id, step_id)) is None:
        raise CompassError(Code.NOT_FOUND, f"{plan_id} has no step {step_id!r}; see `plan show`")
    return step


def in_state(db: Connection, plan_id: str, state: str, most: int) -> Sequence[Row]:
    """Return the first so many steps that are in this state."""
    query = _WITHOUT_JOINS.where(steps.c.state == state).limit(most)
    return db.execute(query, {"plan": plan_id}).all()


def awaiting_a_person(db: Connection, plan_id: str, most: int) -> Sequence[Row]:
    """Return the first so many steps that wait for a person to go on, and then to start."""
    parked = select(claims.c.position).where(
        claims.c.plan_id == plan_id, claims.c.parked.in_(FOR_A_PERSON), claims.c.halt.is_(None)
    )
    to_go_on = _WITHOUT_JOINS.where(steps.c.position.in_(parked))
    to_start = _WITHOUT_JOINS.where(steps.c.state == "ready", steps.c.gated.is_(True))
    found = (db.execute(each.limit(most), {"plan": plan_id}) for each in (to_go_on, to_start))
    return [row for rows in found for row in rows][:most]


def ran(db: Connection, plan_id: str) -> Sequence[Row]:
    """Return the `result` and `session_id` of each step that has a result, by when it ended."""
    query = select(*steps.c["result", "session_id"]).where(_OF_PLAN, steps.c.result.is_not(None))
    return db.execute(query.order_by(steps.c.ended_at.nulls_first()), {"plan": plan_id}).all()


def all_of(db: Connection, plan_id: str) -> Sequence[Row]:
    """Return the plan's steps in order, without its joins."""
    return db.execute(_WITHOUT_JOINS, {"plan": plan_id}).all()


def startable(
    db: Connection, plan: Row, state: str, at_most: int, unmet: Collection[str] = ()
) -> Sequence[Row]:
    """Return a plan's first steps in this state, but for those that are gated or locked out.

    A lock's name is shared by the plans of one tenant in one scope. Steps whose `needs` are among
    the `unmet` are left out too.
    """
    given = {"plan": plan.id, "of": plan.scope, "tenant": plan.tenant}
    given |= {"wanted": state, "at_most": at_most}
    if not unmet:
        return _FIRST_STARTABLE.all(db, **given)
    may_fit = steps.c.needs.is_(None) | steps.c.needs.not_in(sorted(unmet))
    return db.execute(_STARTABLE.where(may_fit), given).all()


def occupied(db: Connection, plan_id: str, states: tuple[_State, ...]) -> set[_State]:
    """Return those of the states that at least one step is in."""
    found = _any_in_each(states).one(db, plan=plan_id)
    return {state for state, any_step in zip(states, found, strict=True) if any_step}


@cache
def _any_in_each(states: tuple[str, ...]) -> Prepared:
    # Unlike DISTINCT, each EXISTS stops at its first row, however long the plan is.
    tests = (exists().where(_OF_PLAN, steps.c.state == state).label(str(state)) for state in states)
    return Prepared(select(*tests))


def locks_in_use(db: Connection, plan: Row) -> set[str]:
    """Return the locks that keep steps of this plan from starting."""
    return set(db.scalars(_LOCKS_IN_USE, {"of": plan.scope, "tenant": plan.tenant}))


def page(db: Connection, plan_id: str, first: int, most: int) -> Sequence[Row]:
    """Return so many steps, from the position `first`."""
    query = _WITHOUT_JOINS.where(steps.c.position >= first).limit(most)
    return db.execute(query, {"plan": plan_id}).all()


def counters(db: Connection, plan_id: str) -> Sequence[Row]:
    """Return what `unblock_after` does for each row of the plan."""
    return db.execute(select(*_RETURNED).where(_OF_PLAN), {"plan": plan_id}).all()


def edges(db: Connection, plan_id: str) -> list[tuple[int, int]]:
    """Return each position with one that waits for it."""
    query = select(*step_edges.c["earlier", "later"]).where(step_edges.c.plan_id == plan_id)
    return [(earlier, later) for earlier, later in db.execute(query)]


def edges_from(
    db: Connection, plan_id: str, sources: Collection[int], within: tuple[int, int], first_join: int
) -> list[tuple[int, int]]:
    """Return the edges from these positions to a join, or to a step within a range."""
    query = select(*step_edges.c["earlier", "later"]).where(
        step_edges.c.plan_id == plan_id,
        step_edges.c.earlier.in_(sources),
        step_edges.c.later.between(*within) | (step_edges.c.later >= first_join),
    )
    return [(earlier, later) for earlier, later in db.execute(query.order_by("earlier", "later"))]


def replace_all(
    db: Connection,
    plan_id: str,
    rows: Iterable[Mapping[str, object]],
    edges: Iterable[tuple[int, int]],
) -> None:
    """Replace the plan's rows and edges. An edge is a position, and one that waits for it."""
    for table in (steps, step_edges):
        db.execute(delete(table).where(table.c.plan_id == plan_id))
    _ADD.run_each(db, [{"plan_id": plan_id, "failures": 0, "setbacks": 0, **row} for row in rows])
    _ADD_EDGE.run_each(db, [{"plan_id": plan_id, "earlier": a, "later": b} for a, b in edges])


def change(db: Connection, plan_id: str, position: int, **columns: object) -> None:
    _CHANGE.run(db, plan=plan_id, at=position, **columns)


def set_states(db: Connection, plan_id: str, states: Mapping[int, str]) -> None:
    """Set the states of steps, which are given by position."""
    _CHANGE.run_each(db, [{"plan": plan_id, "at": at, "state": to} for at, to in states.items()])


def move_all(db: Connection, plan_id: str, old: str, new: str) -> None:
    """Put every step that is in the state `old` in the state `new`."""
    these = steps.c.plan_id == plan_id, steps.c.state == old
    db.execute(update(steps).where(*these).values(state=new))


def unblock_after(db: Connection, plan_id: str, position: int) -> list[Row]:
    """Take one from the `blockers` of each row that still waits for this one, and return them."""
    return _UNBLOCK.all(db, plan=plan_id, at=position)


def block_after(db: Connection, plan_id: str, position: int) -> list[Row]:
    """Set `blockers` to -1 in each row that still waits for this one, and return them."""
    return _BLOCK.all(db, plan=plan_id, at=position)
