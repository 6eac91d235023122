"""`max-parallel` and `claim-once`: gives a supervisor the steps that can begin or go on."""

import secrets
import time
from collections import Counter
from collections.abc import Callable

from attrs import asdict, evolve
from sqlalchemy import Connection

from ...protocol.api import NewSession
from ...protocol.limits import MAX_INPUT_BYTES, MAX_INPUTS, MiB
from ...protocol.workspaces import Workspace
from ...store import claims, events, placement, plans, sessions, steps, supplies
from ...store.changes import announce
from ...store.events import event
from ...store.prepared import Row
from ...store.runners import RunnerRecord
from ...store.scheduling import Needs, NoRunner
from ...store.tokens import Identity
from .. import inputs, texts
from ..policy import features, providers, rounds, scheduling
from ..stages import Phase, read_stage, stored_stage
from ..states import STEP, Halt, StepChange, StepState
from ..work import Claim
from . import spending
from .loading import from_rows
from .waking import wake

_CLAIMS_PER_PASS = 64
_INPUT_LIMITS = f"the limits are {MAX_INPUTS} steps and {MAX_INPUT_BYTES // MiB} MiB"

# Places a step's container and returns its runner, or raises `NoRunner`.
Place = Callable[[Connection, Identity, str, Needs], RunnerRecord]


def claim(
    db: Connection, scope: str, owner: str, cap: int, now: float, place: Place | None = None
) -> tuple[list[Claim], dict[str, Halt]]:
    """Give slots to parked claims, and then to ready steps, until `cap` have one.

    Returns the claims that need a worker, and the halts of all claims by token.
    """
    plans.lock(db)
    held = claims.held(db, scope)
    woken = wake(db, held, owner, cap, now) if cap else []
    if woken:
        held = claims.held(db, scope)
    halts = {each.token: Halt(each.halt) for each in held if each.halt}
    counts = Counter(each.plan_id for each in held if each.parked is None)
    return woken + _claim_ready(db, scope, owner, cap, now, place, counts), halts


def _claim_ready(
    db: Connection,
    scope: str,
    owner: str,
    cap: int,
    now: float,
    place: Place | None,
    counts: Counter[str],
) -> list[Claim]:
    """Claim ready steps. `counts` has the number of slots that each plan is using."""
    claimed: list[Claim] = []
    if (running := counts.total()) >= cap:  # This saves a query.
        return claimed
    rows = {row.id: row for row in plans.without_halt(db, scope)}
    queue = {
        row.id: scheduling.Contender(
            id=row.id, running=counts[row.id], served=row.served, max_parallel=row.max_parallel
        )
        for row in rows.values()
    }
    place = place and _remembering_refusals(place)
    while plan := scheduling.next_plan(queue.values(), running + len(claimed), cap):
        if len(claimed) == _CLAIMS_PER_PASS:  # Let other writes in. The next pass follows at once.
            announce(db, plans.WORK)
            break
        ready = steps.startable(db, rows[plan.id], StepState.READY, plan.look_ahead, plan.unmet)
        agents = [step.definition["agent"] for step in ready]
        at = scheduling.next_step(plan, agents)
        if at is None or spending.pause_at_cap(db, rows[plan.id], ready[at].id):
            plan = evolve(plan, exhausted=True)
        elif (new := _new_claim(db, ready[at], now)) is None:
            plan = evolve(plan, held_back=plan.held_back | {agents[at]})
        elif begun := _begin(db, new, ready[at], rows[plan.id], owner, place, not plan.waits):
            claimed.append(begun)
            plan = scheduling.given_a_slot(plan, queue.values())
            no_wait = {} if plan.waits else {"waiting": None}
            plans.change(db, plan.id, served=plan.served, **no_wait)
        elif ready[at].needs:  # Other steps of its agent may fit on a runner that lacks a feature.
            plan = evolve(plan, unmet=plan.unmet | {ready[at].needs})
        else:
            plan = evolve(plan, unplaced=plan.unplaced | {agents[at]})
        queue[plan.id] = plan
    return claimed


def _remembering_refusals(place: Place) -> Place:
    """Ask only once in a pass for what no runner has, since a pass frees nothing."""
    refusals: dict[tuple[str, Needs], NoRunner] = {}

    def place_unless_refused(
        db: Connection, who: Identity, name: str, needs: Needs
    ) -> RunnerRecord:
        if (who.tenant, needs) not in refusals:
            try:
                return place(db, who, name, needs)
            except NoRunner as why:
                refusals[who.tenant, needs] = why
        raise refusals[who.tenant, needs].copy()

    return place_unless_refused


def _new_claim(db: Connection, step: Row, now: float) -> Claim | None:
    """Return a claim that is not stored yet, or None if its agent must wait."""
    plan, token = plans.get(db, step.plan_id), secrets.token_hex(12)
    claim = from_rows(db, token, sessions.id_for(plan.tenant, token), plan, step, inherited=False)
    stage, own = read_stage(step.opening), str(claim.step.agent)
    if own != "shell" and stage.phase == Phase.TURN:
        refusals = providers.read_refusals(plan.refusals)
        agent = providers.first_free(providers.candidates(own, claim.options), refusals, now)
        if agent is None or not spending.has_room(db, plan):
            return None
        stage = evolve(stage, fallback=None if agent == own else agent)
    return evolve(claim, stage=stage)


def _begin(
    db: Connection,
    claim: Claim,
    step: Row,
    plan: Row,
    owner: str,
    place: Place | None,
    report_wait: bool,
) -> Claim | None:
    """Claim one step. If no runner fits, return None, and leave the slot for another step."""
    needs = Needs(
        runner_id=plan.scope or None,
        is_local=bool(plan.scope),
        agent=claim.agent,
        labels=claim.options.labels,
        workspaces=claim.options.workspace != Workspace(),
        features=claim.features,
    )
    try:
        runner = place and place(db, claim.who, claim.container, needs)
    except NoRunner as why:
        if report_wait and plans.get(db, plan.id).waiting != why.message:
            plans.change(db, plan.id, waiting=why.message)
            events.add(db, plan.id, event("step.waiting", step.id, why.message, waits_for="runner"))
        return None
    claim = _with_session(db, _with_stage(db, evolve(claim, runner=runner), step))
    given = inputs.gather(db, step, named=features.names_inputs(claim.step))
    claims.add(
        db,
        token=claim.token,
        owner=owner,
        session_id=claim.session_id,
        plan_id=plan.id,
        position=step.position,
        scope=plan.scope,
        container=claim.container,
        runner_id=claim.runner and claim.runner.id,
        inputs=asdict(given),
        stage=stored_stage(claim.stage),
        cost=0 if claim.agent != "shell" and claim.stage.phase == Phase.TURN else None,
    )
    steps.change(
        db,
        plan.id,
        step.position,
        state=STEP.after(StepState(step.state), StepChange.CLAIM),
        attempts=step.attempts + 1,
        since=claim.since or "",
        session_id=claim.session_id,
        agent=claim.agent,
        started_at=step.started_at or time.time(),
        ended_at=None,
    )
    how = texts.how_it_starts(claim)
    events.add(db, plan.id, event("step.started", step.id, how, session_id=claim.session_id))
    if not given.complete and features.names_inputs(claim.step):
        notice = f"its inputs are of only {len(given.texts)} steps; {_INPUT_LIMITS}"
        events.add(db, plan.id, event("plan.notice", step.id, notice))
    return evolve(claim, inputs=given)


def _with_stage(db: Connection, claim: Claim, step: Row) -> Claim:
    """Fit the claim's stage to its runner, and take up the step's conversation if it asks to."""
    resumes = claim.stage.resumes and step.session_id
    old = placement.find_session(db, claim.who.tenant, step.session_id) if resumes else None
    stage = rounds.first_stage(
        claim.step,
        claim.stage,
        in_place=claim.options.workspace.in_place,
        can_repair=claim.runner is None or set(features.FOR_REPAIR) <= set(claim.runner.features),
        has_history=old is not None and old.last_seq > 0,
    )
    return evolve(
        claim, stage=stage, session_id=step.session_id if stage.resumes else claim.session_id
    )


def _with_session(db: Connection, claim: Claim) -> Claim:
    """Write the session's row too, if the worker's first act will be to send `begin`.

    Otherwise a client could prompt the session, and so resume it, before its container is made.
    """
    runner, stage = claim.runner, claim.stage
    needs_branch = claim.branch is None and claim.options.workspace.repository is not None
    comes_later = needs_branch or stage.resumes or stage.kept_branch or stage.phase != Phase.TURN
    if runner is None or "begin" not in runner.features or comes_later:
        return claim
    new = NewSession(claim.container, claim.agent, claim.env)
    sessions.add(db, claim.who, claim.session_id, new, runner.id, claim.options.labels)
    no_secrets = supplies.never_had_secrets(db, claim.who.tenant)
    return evolve(claim, has_session=True, no_secrets=no_secrets)
