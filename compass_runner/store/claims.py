"""`claim-once` and `max-parallel`: who runs which step."""

import enum
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs
from attrs import frozen
from sqlalchemy import Connection, bindparam, select, update

from ..protocol import codec
from ..protocol.errors import Code, CompassError
from ..protocol.plans import PlanOptions, StepResult
from ..protocol.steps import Step
from ..protocol.workspaces import Workspace
from . import events, plans, steps
from .changes import announce
from .events import event
from .prepared import Prepared, Row
from .scheduling import Needs, NoRunner
from .schema import claims
from .schema import plans as plan_rows
from .schema import steps as step_rows
from .sessions import id_for
from .tokens import Identity

_CLAIMS_A_PASS = _LOOK_AHEAD = 64

# A plan's id and its first event, which is another each time it is continued.
Run = tuple[str, int]
# Places a step's container and returns the runner's id, or raises `NoRunner`.
Place = Callable[[Connection, Identity, str, Needs], str]


class Ending(enum.StrEnum):
    DONE = "done"
    # It is tried again if it has retries left.
    FAILED = "failed"
    KILLED = "killed"
    CANCELLED = "cancelled"
    # Through no fault of its own, so it costs no retry.
    INTERRUPTED = "interrupted"
    # By something that would fail every step, such as a refused key. The plan pauses.
    BLOCKED = "blocked"


@frozen
class Verdict:
    ending: Ending
    result: StepResult


@frozen(kw_only=True)
class Claim:
    """All that a worker needs. `token` is the request id of its `start`, and names the rest."""

    token: str
    session_id: str
    who: Identity
    plan_id: str
    scope: str
    options: PlanOptions
    context: str
    branch: str | None
    step: Step
    key: str
    # How the last attempt failed, if it did.
    failure: StepResult | None
    # Whether another worker has had it, so that some of the work may be done.
    inherited: bool
    # Where its container was placed, unless that was before this worker had it.
    runner_id: str | None = None
    verdict: Verdict | None = None
    halt: str | None = None

    @property
    def container(self) -> str:
        return f"step-{self.token[:16]}"


_RUNNING = plan_rows.c.scope == bindparam("of"), plan_rows.c.state == "running"
_CONTENDERS = Prepared(
    select(*plan_rows.c["id", "max_parallel", "served", "spent", "spend_cap"]).where(
        *_RUNNING, plan_rows.c.halt.is_(None)
    )
)
_HELD = Prepared(
    select(*claims.c["token", "plan_id", "halt", "owner", "beat"]).where(
        claims.c.plan_id == plan_rows.c.id, claims.c.scope == bindparam("of"), *_RUNNING
    )
)
OURS = claims.c.token == bindparam("ours"), claims.c.owner == bindparam("by")
_CHANGE = Prepared(update(claims).where(*OURS))
_ADD = Prepared(claims.insert())


def held(db: Connection, scope: str) -> Sequence[Row]:
    return _HELD.all(db, of=scope)


def claim(
    db: Connection, scope: str, owner: str, cap: int, place: Place | None = None
) -> tuple[list[Claim], dict[str, str]]:
    """Claim ready steps while there is room. Also returns why claims are to halt, by token.

    Each slot goes to the plan that has the fewest, and among those to the longest unserved.
    """
    plans.lock(db)
    running = held(db, scope)
    halts = {each.token: each.halt for each in running if each.halt}
    claimed: list[Claim] = []
    if len(running) >= cap:
        return claimed, halts
    counts = Counter(each.plan_id for each in running)
    contenders = {each.id: each for each in _CONTENDERS.all(db, of=scope)}
    served = {each.id: each.served for each in contenders.values()}
    unplaced: dict[str, set[str]] = {}  # Each plan's agents for which no runner has room.
    while contenders and len(running) + len(claimed) < cap:
        if len(claimed) == _CLAIMS_A_PASS:  # Let other writes in; the next pass follows at once.
            announce(db, plans.WORK)
            break
        plan = contenders[min(contenders, key=lambda each: (counts[each], served[each]))]
        step, unfit = None, unplaced.setdefault(plan.id, set())
        if counts[plan.id] < (plan.max_parallel or cap):
            step = _next_ready(db, plan.id, unfit)
        if step is None or _over_budget(db, plan, step):
            del contenders[plan.id]
            continue
        if not (begun := _begin(db, step, owner, place, first=not unfit)):
            unfit.add(step.definition["agent"])
            continue
        counts[plan.id] += 1
        served[plan.id] = max(served.values()) + 1
        still = {} if unfit else {"waiting": None}
        plans.CHANGE.run(db, plan=plan.id, served=served[plan.id], **still)
        claimed.append(begun)
    return claimed, halts


def _next_ready(db: Connection, plan_id: str, unfit: Collection[str]) -> Row | None:
    ready = steps.in_state(db, plan_id, "ready", _LOOK_AHEAD if unfit else 1)
    return next((step for step in ready if step.definition["agent"] not in unfit), None)


def _over_budget(db: Connection, plan: Row, step: Row) -> bool:
    if plan.spend_cap is None or plan.spent < plan.spend_cap:
        return False
    why = f"{plan.spent:g} is spent, and the cap is {plan.spend_cap:g}"
    events.add(db, plan.id, event("plan.spend_refused", step.id, why))
    plans.halt(db, plan.id, "paused", f"{why}; continue with a higher --spend-cap")
    return True


def _begin(db: Connection, step: Row, owner: str, place: Place | None, first: bool) -> Claim | None:
    """`None` if no runner fits. The step then takes no slot, which another plan could use."""
    plan = plans.FIND.one(db, plan=step.plan_id)
    token = secrets.token_hex(12)
    session_id = id_for(plan.tenant, token)
    claim = _claim(token, session_id, plan, step, inherited=False)
    needs = Needs(
        runner_id=plan.scope or None,
        private=bool(plan.scope),
        agent=claim.step.agent,
        labels=claim.options.labels,
        workspaces=claim.options.workspace != Workspace(),
    )
    try:
        if place is not None:
            claim = attrs.evolve(claim, runner_id=place(db, claim.who, claim.container, needs))
    except NoRunner as why:
        if first and plan.waiting != why.message:
            plans.CHANGE.run(db, plan=plan.id, waiting=why.message)
            events.add(db, plan.id, event("step.waiting", step.id, why.message))
        return None
    where = {"plan_id": plan.id, "position": step.position, "scope": plan.scope}
    where["container"] = claim.container
    _ADD.run(db, token=token, owner=owner, session_id=session_id, **where)
    begun = {"state": "running", "attempts": step.attempts + 1, "session_id": session_id}
    times = {"started_at": step.started_at or time.time(), "ended_at": None}
    steps.CHANGE.run(db, plan=plan.id, at=step.position, **begun, **times)
    events.add(db, plan.id, event("step.started", step.id, session_id=session_id))
    return claim


def _claim(token: str, session_id: str, plan: Row, step: Row, inherited: bool) -> Claim:
    return Claim(
        token=token,
        session_id=session_id,
        who=Identity(plan.tenant, plan.account),
        plan_id=plan.id,
        scope=plan.scope,
        options=plans.options(plan),
        context=plan.context,
        branch=plan.branch,
        step=steps.definition(step),
        key=step.key,
        failure=steps.result(step) if step.failures else None,
        inherited=inherited,
    )


def take_over(db: Connection, token: str, beat: int, owner: str) -> Claim | None:
    """Unless its heart has beaten after all, or it has ended."""
    plans.lock(db)
    stale = update(claims).where(claims.c.token == token, claims.c.beat == beat)
    row = db.execute(stale.values(owner=owner, beat=beat + 1).returning(claims)).first()
    if row is None:
        return None
    plan = plans.FIND.one(db, plan=row.plan_id)
    step = steps.FIND.one(db, plan=row.plan_id, at=row.position)
    return attrs.evolve(
        _claim(token, row.session_id, plan, step, inherited=True),
        verdict=row.verdict and codec.structure(row.verdict, Verdict, "verdict"),
        halt=row.halt,
    )


def beat(db: Connection, owner: str, tokens: Collection[str]) -> set[str]:
    """Keep these claims fresh. Returns those that are still the owner's."""
    plans.lock(db)
    ours = update(claims).where(claims.c.owner == owner, claims.c.token.in_(tokens))
    return set(db.scalars(ours.values(beat=claims.c.beat + 1).returning(claims.c.token)))


def count_down(db: Connection, scope: str, reckoned: Mapping[Run, float]) -> dict[Run, float]:
    """The seconds that plans have left: the least that any supervisor has reckoned.

    If each took off the time that had passed, two would reach a deadline twice as fast.
    """
    plans.lock(db)
    timed = select(plan_rows.c.id, plan_rows.c.first_event, plan_rows.c.time_left).where(
        *_RUNNING, plan_rows.c.time_left.is_not(None)
    )
    left = {}
    for plan_id, first_event, stored in db.execute(timed, {"of": scope}).all():
        run = plan_id, first_event
        left[run] = min(stored, reckoned.get(run, stored))
        plans.CHANGE.run(db, plan=plan_id, time_left=left[run])
        if left[run] <= 0:
            plans.halt(db, plan_id, "failed", "it ran past its deadline")
    return left


def release_claims(db: Connection, owner: str) -> None:
    plans.lock(db)
    db.execute(update(claims).where(claims.c.owner == owner).values(owner=None))


def kill(db: Connection, tenant: str, plan_id: str, step_id: str) -> None:
    plans.lock(db)
    plan = plans.state_of(db, tenant, plan_id)
    named = select(step_rows).where(step_rows.c.plan_id == plan_id, step_rows.c.id == step_id)
    if (step := db.execute(named).first()) is None or step.definition is None:
        raise CompassError(Code.NOT_FOUND, f"{plan_id} has no step {step_id!r}; see `plan show`")
    if (state := step.state if plan.state == "running" else plan.state) != "running":
        raise CompassError(Code.FAILED_PRECONDITION, f"step {step_id} is {state}, not running")
    this = claims.c.plan_id == plan_id, claims.c.position == step.position
    db.execute(update(claims).where(*this).values(halt="killed"))
    announce(db, plans.WORK)


def record(db: Connection, token: str, owner: str, verdict: Verdict | None) -> bool:
    """Store a verdict ahead of `finish`, before the container that it rests on is removed.

    Returns whether the claim is still the owner's.
    """
    plans.lock(db)
    change = {"ours": token, "by": owner, "verdict": verdict and codec.unstructure(verdict)}
    return _CHANGE.run(db, **change) == 1


def report(db: Connection, claim: Claim, owner: str, message: str) -> None:
    plans.lock(db)
    if db.scalar(select(claims.c.token).where(*OURS), {"ours": claim.token, "by": owner}):
        events.add(db, claim.plan_id, event("worker.dispatch_error", claim.step.id, message))
