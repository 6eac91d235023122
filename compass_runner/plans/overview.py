"""The reads behind the web page. What each returns is bounded, however long the plan is."""

from collections.abc import Sequence
from itertools import groupby

from sqlalchemy import Connection

from ..display.facts import landings
from ..protocol import overview
from ..protocol.diffs import ReadDiff
from ..protocol.errors import Code, CompassError
from ..protocol.overview import MOST_NOTABLE
from ..store import claims, events, placement, plans, steps
from ..store.prepared import Row
from .describing import describe
from .states import StepState

_MAX_EVENTS = 1000


def read(db: Connection, tenant: str, asked: overview.ReadOverview) -> overview.Overview:
    """Return a plan with one page of its steps. Raises `NOT_FOUND` unless it is the tenant's."""
    info, plan = plans.info(db, tenant, asked.plan_id), plans.get(db, asked.plan_id)
    held = claims.of_plan(db, plan.id)
    rows = [] if asked.first is None else steps.page(db, plan.id, asked.first, overview.PAGE_STEPS)
    notable = {row.id: row for row in steps.awaiting_a_person(db, plan.id, MOST_NOTABLE)}
    for state in (StepState.FAILED, StepState.RUNNING):
        notable |= {row.id: row for row in steps.in_state(db, plan.id, state, MOST_NOTABLE)}
    described = describe(db, plan, held, [*rows, *notable.values()])
    return overview.Overview(
        plan=info,
        steps=described[: len(rows)],
        after=_dependencies(db, plan.id, rows, first_join=sum(info.steps.values())),
        notable=described[len(rows) :],
        spend_cap=plan.spend_cap,
        last_event=plan.last_event,
        is_local=bool(plan.scope),
        last_done=events.last_of_kind(db, plan.id, "step.done"),
    )


def _dependencies(
    db: Connection, plan_id: str, rows: Sequence[Row], first_join: int
) -> dict[str, tuple[str, ...]]:
    """Follow the edges from these steps, through any joins, to others of them."""
    if not rows:
        return {}
    names, sources = {row.position: row.id for row in rows}, [row.position for row in rows]
    after: dict[str, list[str]] = {row.id: [] for row in rows}
    within = rows[0].position, rows[-1].position
    while sources:
        edges, sources = steps.edges_from(db, plan_id, sources, within, first_join), []
        for earlier, later in edges:
            if later not in names and len(names) < 3 * overview.PAGE_STEPS:
                names[later] = f" join {later}"  # No step's id has a space.
                sources.append(later)
            if later in names:
                after.setdefault(names[later], []).append(names[earlier])
    return {name: tuple(earlier) for name, earlier in after.items()}


def step_history(db: Connection, tenant: str, asked: overview.ReadStep) -> overview.StepHistory:
    """Return one step with its events. Raises `NOT_FOUND` for the plan or the step."""
    held = claims.of_plan(db, asked.plan_id)
    row = steps.find(db, tenant, asked.plan_id, asked.step)
    [step] = describe(db, plans.get(db, asked.plan_id), held, [row])
    found = events.of_step(db, asked.plan_id, asked.step, _MAX_EVENTS + 1)
    return overview.StepHistory(
        plan=plans.info(db, tenant, asked.plan_id),
        step=step,
        text=row.definition["text"],
        events=found[-_MAX_EVENTS:],
        complete=len(found) <= _MAX_EVENTS,
        artifacts=steps.definition(row).artifacts,
    )


def approvals(db: Connection, tenant: str, first: int) -> overview.ApprovalList:
    """Return a page of the steps that wait for a person, those of the oldest plan first."""
    waiting: list[Row] = []
    end = first + MOST_NOTABLE
    for plan_id in plans.running_of(db, tenant):
        if len(waiting) <= end:
            waiting += steps.awaiting_a_person(db, plan_id, end + 1)
    found = []
    for plan_id, rows in groupby(waiting[first:end], lambda row: row.plan_id):
        # These rows were chosen by their claims, in one statement, so their results are there.
        plan, held = plans.get(db, plan_id), claims.of_plan(db, plan_id)
        described = describe(db, plan, held, [*rows])
        found += [overview.Approval(plan_id, plan.name, step) for step in described]
    return overview.ApprovalList(tuple(found), end if len(waiting) > end else None)


def find_work(db: Connection, tenant: str, asked: overview.FindWork) -> overview.WorkSource:
    """Say where the work is. Raises `FAILED_PRECONDITION` if the plan does not work in git."""
    plan = plans.find(db, tenant, asked.plan_id)
    rows = [steps.find(db, tenant, plan.id, asked.step)] if asked.step else steps.ran(db, plan.id)
    options = plans.options(plan)
    if options.workspace.repository is None:
        raise CompassError(
            Code.FAILED_PRECONDITION, f"{plan.name} does not work in git, so it has no diff"
        )
    results = [steps.result(row) for row in rows]
    session = placement.find_session(db, tenant, rows[-1].session_id or "") if rows else None
    command = ReadDiff(
        repository=options.workspace.repository,
        kept_branch=results[0].kept_branch if asked.step and results[0] else None,
        commits=tuple(landing.commit for result in results for landing in landings(result)),
        first=asked.first,
    )
    return overview.WorkSource(
        command, options.labels, session.runner_id if session else None, bool(plan.scope)
    )
