"""Stores a plan's graph, and passes the end of a step on to those that depend on it.

Each step counts what it still waits for, so the end of one costs only its edges. A *free* node has
no work left, and only passes the order on: it is a join, or a step that was done ahead of its turn.
"""

import secrets
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import attrs
from sqlalchemy import Connection

from ...protocol.steps import Plan, PlanStep
from ...store import artifacts, events, plans, steps
from ...store.events import event
from ...store.prepared import Row
from ..policy import features, ordering
from ..policy.continuation import StepRecord, first_record
from ..stages import TO_START
from ..states import STEP, StepChange, StepState


def lay_out(
    db: Connection,
    plan_id: str,
    plan: Plan,
    earlier: Mapping[str, StepRecord],
    resumed: Container[str],
) -> None:
    """Replace the plan's graph. A step's position is its index in the plan.

    `earlier` has the records that steps had before, by id. The attempts of `resumed` ones go on.
    """
    nodes: dict[str, PlanStep | None] = {step.id: step for step in plan.steps}
    nodes |= dict.fromkeys(plan.joins)
    positions = {name: position for position, name in enumerate(nodes)}
    options = plans.options(plans.get(db, plan_id))
    # Steps in place share one folder, so what one has made is there for the next.
    heirs = set[str]() if options.workspace.in_place else _heirs(plan, earlier)
    rows, edges = [], []
    for name, step in nodes.items():
        # A ticked step waits for nothing, so the parser lets a cycle pass through one.
        after = set(() if step and step.ticked else _after(plan, name, step))
        edges += [(positions[each], positions[name]) for each in after]
        record = first_record(step, earlier.get(name), blocked=bool(after), resumed=name in resumed)
        needs = step and features.required(step, options, restores=name in heirs)
        rows.append(
            attrs.asdict(record, recurse=False)
            | {
                "position": positions[name],
                "id": name,
                "key": record.key or secrets.token_hex(12),
                "definition": step and steps.stored_definition(step),
                "lock": step and step.lock,
                "ticked": step and step.ticked,
                "waits_for": sorted({positions[each] for each in _after(plan, name, step)}),
                "restores": name in heirs,
                "needs": " ".join([str(step.agent), *needs]) if step and needs else None,
                "free": record.state == StepState.DONE,
                "blockers": len(after),
                "gated": bool(step and step.approve == "start" and record.gated is not False),
            }
        )
    steps.replace_all(db, plan_id, rows, edges)
    _ask(db, plan_id, [str(row["id"]) for row in rows if row["gated"] and row["state"] == "ready"])
    for position, row in enumerate(rows):
        if row["free"] and not row["blockers"]:
            release_dependents(db, plan_id, position)
    artifacts.discard_orphans(db, plan_id)
    if not options.workspace.in_place:
        _report_missing_artifacts(db, plan_id, plan, rows)
    if options.workspace.repository is None:
        _report_nothing_to_land(db, plan_id, plan, rows)


def stored_plan(db: Connection, plan: Row) -> Plan:
    """Return the plan that `lay_out` was last given."""
    ids = {row.position: row.id for row in steps.counters(db, plan.id)}
    after: dict[int, set[int]] = {at: set() for at in ids}
    for earlier, later in steps.edges(db, plan.id):
        after[later].add(earlier)
    rows = steps.all_of(db, plan.id)
    for row in rows:  # A ticked step has no edges. A row from before schema 0004 has only edges.
        after[row.position].update(row.waits_for or ())
    names = {ids[at]: tuple(ids[each] for each in sorted(after[at])) for at in sorted(ids)}
    found = tuple(attrs.evolve(steps.definition(row), after=names.pop(row.id)) for row in rows)
    dialect = plans.options(plan).dialect
    return Plan(steps=found, joins=names, context=plan.context, dialect=dialect)


def _after(plan: Plan, name: str, step: PlanStep | None) -> Sequence[str]:
    return plan.joins[name] if step is None else step.after


def _heirs(plan: Plan, earlier: Mapping[str, StepRecord]) -> set[str]:
    """Return the steps and joins that depend, directly or not, on a step that has artifacts.

    The order of a plan's file leaves ticked steps out, so any step below one may depend on it.
    """
    later = defaultdict[str, list[str]](list)
    for name, after in ({step.id: step.after for step in plan.steps} | plan.joins).items():
        for each in after:
            later[each].append(name)
    heirs, sources, below_ticked = set[str](), [], False
    for step in plan.steps:
        if below_ticked:
            heirs.add(step.id)
        has_run = step.id in earlier and earlier[step.id].finished
        if step.artifacts and (has_run or not step.ticked):
            sources.append(step.id)
            below_ticked |= step.ticked
    while sources:
        found = set(later.pop(sources.pop(), ()))
        heirs |= found
        sources += found
    return heirs


def _report_missing_artifacts(
    db: Connection, plan_id: str, plan: Plan, rows: Sequence[Mapping[str, Any]]
) -> None:
    """Name the steps that are done without the artifacts that they declare."""
    stored = artifacts.published(db, plan_id)
    for step, row in zip(plan.steps, rows, strict=False):
        if step.artifacts and row["free"] and row["key"] not in stored:
            why = "was done before it declared artifacts" if row["result"] else "is only ticked"
            notice = f"it {why}, so it has no artifacts for the steps that depend on it"
            events.add(db, plan_id, event("plan.notice", step.id, notice))


def _report_nothing_to_land(
    db: Connection, plan_id: str, plan: Plan, rows: Sequence[Mapping[str, Any]]
) -> None:
    notice = (
        "it does not work in a git clone, so `approve: land` holds back only the steps after it,"
        " not its own changes, and there is no diff; `approve: start` asks before it begins"
    )
    for step, row in zip(plan.steps, rows, strict=False):
        if step.approve == "land" and not row["free"]:
            events.add(db, plan_id, event("plan.notice", step.id, notice))


def release_dependents(db: Connection, plan_id: str, position: int) -> None:
    """Make ready every step that waited only for this one, which is done."""
    done, ready = [position], []
    while done:
        for row in steps.unblock_after(db, plan_id, done.pop()):
            if row.blockers == 0 and row.free:
                done.append(row.position)
            elif row.blockers == 0 and row.state == StepState.WAITING:
                ready.append(row)
    state = STEP.after(StepState.WAITING, StepChange.UNBLOCK)
    steps.set_states(db, plan_id, {row.position: state for row in ready})
    _ask(db, plan_id, [row.id for row in ready if row.gated])


def _ask(db: Connection, plan_id: str, ids: Sequence[str]) -> None:
    """Say that these steps have become ready, and wait for a person."""
    if ids:
        events.add(db, plan_id, *(event("step.needs_approval", id_, TO_START) for id_ in ids))


def withdraw_approvals(db: Connection, rows: Iterable[Row]) -> None:
    """Have these steps ask again before their next start, as the work before them will change."""
    for row in rows:
        if row.definition.get("approve") == "start" and not row.gated:
            steps.change(db, row.plan_id, row.position, gated=True)


def skip_dependents(db: Connection, step: Row) -> None:
    """Skip every waiting step that depends on this one, which has failed."""
    failed, ids = [step.position], {}
    while failed:
        for row in steps.block_after(db, step.plan_id, failed.pop()):
            failed.append(row.position)
            if row.state == StepState.WAITING:
                ids[row.position] = row.id
    skipped = STEP.after(StepState.WAITING, StepChange.SKIP)
    steps.set_states(db, step.plan_id, dict.fromkeys(ids, skipped))
    if ids:
        said = (event("step.skipped", ids[at], f"{step.id} failed") for at in sorted(ids))
        events.add(db, step.plan_id, *said)


def dependents(db: Connection, step: Row) -> list[Row]:
    """Return the steps that depend on this one, directly or not, in the order of the plan."""
    found = ordering.below(steps.edges(db, step.plan_id), step.position)
    return [row for row in steps.all_of(db, step.plan_id) if row.position in found]


def topmost(db: Connection, plan_id: str, rows: Sequence[Row]) -> list[Row]:
    """Return those of the steps that depend on none of the others."""
    among, root = {row.position for row in rows}, -1
    edges = [(root if a in among else a, b) for a, b in steps.edges(db, plan_id)]
    below = ordering.below(edges, root)
    return [row for row in rows if row.position not in below]


def recount(db: Connection, plan_id: str) -> None:
    """Work out anew what each step waits for, now that some that had ended are to run again."""
    rows = {row.position: row for row in steps.counters(db, plan_id)}
    states = {position: StepState(row.state) for position, row in rows.items()}
    asking = []
    for at, (state, blockers) in ordering.settle(states, steps.edges(db, plan_id)).items():
        row = rows[at]
        if (state, blockers) != (row.state, row.blockers):
            free = state == StepState.DONE and (row.free or blockers != 0)
            steps.change(db, plan_id, at, state=state, blockers=blockers, free=free)
            asking += [row.id] if row.gated and state == StepState.READY else []
    _ask(db, plan_id, asking)
