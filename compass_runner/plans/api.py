"""Answers clients' requests about plans. It uses only the store, so it never waits for a worker."""

from functools import partial
from typing import Any

from attrs import evolve
from sqlalchemy import Connection

from ..protocol import overview as views
from ..protocol import plans as asks
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done, Request
from ..protocol.limits import MAX_PROMPT_BYTES, KiB
from ..protocol.plans import PlanState
from ..protocol.steps import Plan
from ..server.polling import long_poll
from ..server.slow_work import SlowWork
from ..store import events, plans, scheduling
from ..store.sessions import derived_id
from ..store.store import Store
from ..store.tokens import Identity
from . import describing, overview, parser
from .transactions import deciding, stopping, submitting

# Besides a step's text and context, its prompt needs room for a failure's output and a few lines.
_PROMPT_MARGIN = 32 * KiB
_LONGEST_PAUSE = 0.1


class PlanApi:
    """The plans that are submitted here belong to `scope`, and its supervisor runs them.

    `supervised` is false in a server that has no supervisor, and so can only record decisions.
    """

    def __init__(self, store: Store, scope: str = "", *, supervised: bool = True) -> None:
        self._supervised_scope = scope if supervised else None
        self._store = store
        self._scope = scope
        self._parsing = SlowWork(store.run_blocking)

    async def handle(self, who: Identity, request: Request[Any], request_id: str) -> object:
        """Answer one request. A submission that repeats a `request_id` makes no second plan.

        Raises `INVALID_ARGUMENT` for a plan that cannot be read, and `NOT_FOUND` for one that is
        not the tenant's. If this is cancelled, the change may still be stored.
        """
        store, tenant, scope = self._store, who.tenant, self._supervised_scope
        match request:
            case asks.SubmitPlan():
                return await self._submit(who, request, request_id)
            case asks.ReadContinuation():
                plan = await self._parsing.run(tenant, partial(_read_edited, request))
                return await store.read(submitting.read_continuation, who, request, plan)
            case views.PreviewPlan(name=name, markdown=markdown, options=options):
                asked = asks.SubmitPlan(name=name, markdown=markdown, options=options)
                return await self._parse(who, asked)
            case views.ContinuePlan():
                self._require_supervisor()
                return await store.write(submitting.continue_as_stored, who, self._scope, request)
            case asks.ListPlans():
                return await store.read(plans.listed, who, request)
            case views.ReadOverview():
                return await store.read(overview.read, tenant, request)
            case views.ReadStep():
                return await store.read(overview.step_history, tenant, request)
            case views.ListApprovals(first):
                return await store.read(overview.approvals, tenant, first)
            case views.FindWork():
                return await store.read(overview.find_work, tenant, request)
            case asks.ReadSteps(plan_id, first):
                return await store.read(describing.step_page, tenant, plan_id, first)
            case asks.ReadEvents():
                return await self._events(tenant, request)
            case asks.CancelPlan(plan_id):
                await store.write(stopping.cancel, who, plan_id)
            case asks.KillStep(plan_id, step):
                await store.write(stopping.kill, who, plan_id, step)
            case asks.ApproveStep(plan_id, step, seen_seq):
                await store.write(deciding.approve, who, plan_id, step, seen_seq)
            case asks.RejectStep(plan_id, step, reason):
                await store.write(deciding.reject, who, plan_id, step, reason)
            case asks.AnswerStep(plan_id, step, text, seen_seq):
                await store.write(deciding.answer, who, plan_id, step, text, seen_seq)
            case asks.ReviseStep(plan_id, step, text):
                return await store.write(deciding.revise, who, plan_id, step, text, scope)
            case asks.RedoStep(plan_id, step, dependents):
                return await store.write(deciding.redo, who, plan_id, step, dependents, scope)
        return Done()

    def _require_supervisor(self) -> None:
        if self._supervised_scope is None:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                "this server only shows a state folder, and runs no plans; use `compass-runner"
                " run`, or start `compass-runner serve` and a runner",
            )

    async def _parse(self, who: Identity, asked: asks.SubmitPlan) -> Plan:
        offered = await self._store.read(
            scheduling.agents_on_offer, who.tenant, self._scope or None
        )
        return await self._parsing.run(who.tenant, partial(_read, asked, offered))

    async def _submit(
        self, who: Identity, asked: asks.SubmitPlan, request_id: str
    ) -> asks.PlanInfo:
        self._require_supervisor()
        plan = await self._parse(who, asked)
        write, scope = self._store.write, self._scope
        if asked.continued:
            info = await write(submitting.continue_plan, who, scope, asked, plan)
        else:
            plan_id = f"p-{derived_id(who.tenant, request_id)[:10]}"
            info = await write(submitting.create, who, plan_id, scope, asked, plan)
        return evolve(info, warnings=plan.warnings)

    async def _events(self, tenant: str, request: asks.ReadEvents) -> asks.EventPage:
        """Return the next page. A follower is paced, as a page for each event would slow a plan."""
        store, read = self._store, partial(_event_page, tenant=tenant, request=request)
        with store.changes.watch(f"ended:{request.plan_id}") as ended:
            page = await store.read(read)
            if page.more or not (request.wait and page.running):
                return page
            # A millisecond for each event so far is too little for a short plan to notice.
            await ended.wait(min(request.after_seq / 1000, _LONGEST_PAUSE))
        return await long_poll(
            store,
            f"plan:{request.plan_id}",
            read,
            until=lambda page: bool(page.events) or not page.running,
        )


def _read(asked: asks.SubmitPlan, offered: set[str] | None) -> Plan:
    """Parse and check a submitted plan. This blocks, for a while if the plan is large."""
    if asked.markdown is None:
        plan = parser.from_prompts(asked.prompts, asked.options)
    else:
        plan = parser.parse(asked.markdown, asked.name, asked.options)
    plan = parser.assign_agents(plan, asked.options, offered, asked.name)
    if offered is not None and (absent := set(asked.options.fallback_agents) - offered):
        raise CompassError(
            Code.INVALID_ARGUMENT,
            f"the agent {min(absent)} is not on offer; choose from {', '.join(sorted(offered))}",
        )
    room = MAX_PROMPT_BYTES - _PROMPT_MARGIN - len(plan.context.encode())
    for step in plan.steps:
        if step.line and step.run is None and len(step.text.encode()) > room:
            raise CompassError(
                Code.INVALID_ARGUMENT,
                f"{asked.name}:{step.line}: with the plan's other text this step is over the"
                " 2 MiB of a prompt; move some of it to a file",
            )
    return plan


def _read_edited(asked: asks.ReadContinuation) -> Plan | None:
    if asked.markdown is None:
        return None
    plan = parser.parse(asked.markdown, asked.name, asked.options)
    return parser.assign_agents(plan, asked.options, None, asked.name)


def _event_page(db: Connection, tenant: str, request: asks.ReadEvents) -> asks.EventPage:
    # The state is read first. If the plan is over by then, its last event is stored too.
    plan = plans.state_of(db, tenant, request.plan_id)
    found = events.page(db, request.plan_id, request.after_seq)
    more = bool(found) and found[-1].seq < plan.last_event
    return asks.EventPage(found, more, plan.state == PlanState.RUNNING)
