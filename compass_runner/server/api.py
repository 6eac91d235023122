"""Everything that a client can ask of a server, whatever transport it comes by."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from ..protocol import api, commands, fleet, overview, plans
from ..protocol.activity import Activity
from ..protocol.artifacts import Chunk, ReadArtifacts
from ..protocol.diffs import DiffPage
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done, R, Request
from ..protocol.frames import digest
from ..store import tokens
from ..store.store import Store
from ..store.tokens import Identity
from . import artifacts
from .containers import Containers
from .diffs import Diffs
from .fleet import Fleet
from .metrics import Metrics
from .ordering import RequestOrder, RequestTicket
from .reading import Reading
from .sessions import Sessions
from .shared_calls import SharedCalls
from .sign_in import SignIns
from .tenancy import Tenancy

# Answers a client's request about plans, given the request's id.
PlanHandler = Callable[[Identity, Request[Any], str], Awaitable[object]]
Ordered = TypeVar("Ordered", bound=api.SessionRequest)


class ServerApi:
    """Each method takes the caller's identity and a request, and returns the reply.

    Every method raises `CompassError` for a refusal. Cancelling one that takes a `request_id`
    leaves its change running, and a second call with the same id joins the first. The others only
    read, or set a flag that is harmless to set again.
    Changes to one session or container take effect in the order of the calls, as `ordering`
    describes.
    """

    def __init__(
        self,
        *,
        store: Store,
        shared: SharedCalls,
        containers: Containers,
        sessions: Sessions,
        reading: Reading,
        tenancy: Tenancy,
        fleet: Fleet,
        metrics: Metrics,
        diffs: Diffs,
        plans: PlanHandler | None,
    ) -> None:
        self._store = store
        self._shared = shared
        self._order = RequestOrder(store)
        self._containers = containers
        self._sessions = sessions
        self._reading = reading
        self._tenancy = tenancy
        self._fleet = fleet
        self._metrics = metrics
        self._diffs = diffs
        self._plans = plans
        self.sign_ins = SignIns(store)

    async def identify(self, token: str) -> Identity | None:
        """Return whose token this is, or `None` if it is unknown or revoked."""
        return await self._store.read(tokens.identify, token)

    async def provision(
        self, who: Identity, request: api.NewContainer, request_id: str
    ) -> commands.Provisioned:
        """Make a container, unless it exists, on a runner that fits."""
        return await self._in_order(self._containers.provision, who, request, request_id)

    async def remove(self, who: Identity, request: commands.Remove, request_id: str) -> Done:
        """Stop a container's session and delete the container."""
        return await self._in_order(self._containers.remove, who, request, request_id)

    async def start(
        self, who: Identity, request: api.NewSession, request_id: str
    ) -> commands.Started:
        """Start a new session in a container."""
        return await self._in_order(self._sessions.start, who, request, request_id)

    async def resume(self, who: Identity, request: api.Resume, request_id: str) -> commands.Started:
        """Start a stopped session again, with its history."""
        return await self._in_order(self._sessions.resume, who, request, request_id)

    async def reload(
        self, who: Identity, request: commands.Reload, request_id: str
    ) -> commands.Started:
        """Restart a session's agent in place, with its history."""
        return await self._in_order(self._sessions.reload, who, request, request_id)

    async def prompt(
        self, who: Identity, request: commands.Prompt, request_id: str
    ) -> commands.Prompted:
        """Queue a turn, and first wake the session if it is stopped."""
        return await self._in_order(self._sessions.prompt, who, request, request_id)

    async def cancel(self, who: Identity, request: commands.Cancel, request_id: str) -> Done:
        """End a session's running and queued turns."""
        return await self._in_order(self._sessions.cancel, who, request, request_id)

    async def stop(self, who: Identity, request: commands.Stop, request_id: str) -> Done:
        """End a session's processes. An unknown session counts as stopped."""
        return await self._in_order(self._sessions.stop, who, request, request_id)

    async def list_sessions(self, who: Identity, request: api.ListSessions) -> api.SessionList:
        """Return sessions, with the states that their runners report."""
        return await self._reading.status(who, request)

    async def read_transcript(
        self, who: Identity, request: api.ReadTranscript
    ) -> api.TranscriptPage:
        """Return a page of a session's stored entries."""
        return await self._reading.transcript(who, request)

    async def read_excerpt(self, who: Identity, request: api.ReadExcerpt) -> api.Excerpt:
        """Return a screenful of a transcript, from anywhere in it."""
        return await self._reading.excerpt(who, request)

    async def wait_turn(self, who: Identity, request: api.WaitTurn) -> api.TurnState:
        """Return a turn's end, or no end if it is still running after some seconds."""
        return await self._reading.turn(who, request)

    async def prune(self, who: Identity, request: api.Prune, request_id: str) -> api.Pruned:
        """Delete the sessions and plans that have been over for long enough."""
        work = partial(self._tenancy.prune, who.tenant, request.older_than_seconds)
        return await self._once(work, who, request, request_id)

    async def push_config(
        self, who: Identity, request: api.PushConfig, request_id: str
    ) -> api.Versioned:
        """Replace the tenant's config bundle."""
        work = partial(self._tenancy.push_config, who.tenant, request.archive)
        return await self._once(work, who, request, request_id)

    async def set_secret(
        self, who: Identity, request: api.SetSecret, request_id: str
    ) -> api.Versioned:
        """Add or replace one of the tenant's secrets."""
        work = partial(self._tenancy.set_secret, who.tenant, request.name, request.value)
        return await self._once(work, who, request, request_id)

    async def remove_secret(
        self, who: Identity, request: api.RemoveSecret, request_id: str
    ) -> Done:
        """Delete one of the tenant's secrets."""
        work = partial(self._tenancy.remove_secret, who.tenant, request.name)
        return await self._once(work, who, request, request_id)

    async def list_secrets(self, who: Identity) -> api.SecretNames:
        """Return the names of the tenant's secrets."""
        return await self._tenancy.list_secrets(who.tenant)

    async def new_sign_in_code(self, who: Identity, request_id: str) -> api.SignInCode:
        """Return a code that signs one browser in as the caller."""
        # A tenant's clients share their ids, and none may get a code for another's token.
        work, mine = partial(self.sign_ins.new_code, who), f"{who.token_id} {request_id}"
        return await self._once(work, who, api.NewSignInCode(), mine)

    async def list_runners(self, who: Identity, *, with_local: bool = False) -> fleet.RunnerList:
        """Return the fleet's runners. `with_local` adds the runner of each live `run`."""
        return await self._fleet.list_runners(who.tenant, with_local)

    async def inspect_runner(self, who: Identity, runner_id: str) -> Activity:
        """Return a runner's commands, locks and provision slots as they are now."""
        return await self._fleet.inspect(who.tenant, runner_id)

    async def drain_runner(self, who: Identity, request: fleet.DrainRunner) -> fleet.Draining:
        """Close a runner to new work and stop its idle sessions, or open it again."""
        return await self._fleet.drain(who.tenant, request)

    async def metrics_page(self, who: Identity) -> bytes:
        """Return the tenant's metrics in Prometheus's text format."""
        return await self._metrics.page(who.tenant)

    async def submit_plan(
        self, who: Identity, request: plans.SubmitPlan, request_id: str
    ) -> plans.PlanInfo:
        """Begin a plan, or continue an earlier one."""
        work = partial(self._ask_plans, who, request, request_id)
        return await self._once(work, who, request, request_id)

    async def list_plans(self, who: Identity, request: plans.ListPlans) -> plans.PlanList:
        """Return one plan, or the newest plans."""
        return await self._ask_plans(who, request)

    async def read_steps(self, who: Identity, request: plans.ReadSteps) -> plans.StepPage:
        """Return a page of a plan's steps."""
        return await self._ask_plans(who, request)

    async def read_events(self, who: Identity, request: plans.ReadEvents) -> plans.EventPage:
        """Return a page of a plan's events."""
        return await self._ask_plans(who, request)

    async def read_artifacts(self, who: Identity, request: ReadArtifacts) -> Chunk:
        """Return one chunk of a finished step's artifacts."""
        return await self._store.read(artifacts.read, who.tenant, request)

    async def read_overview(self, who: Identity, request: Request[R]) -> R:
        """Answer one of the reads in `protocol.overview`."""
        return await self._ask_plans(who, request)

    async def read_diff(self, who: Identity, request: overview.FindWork) -> DiffPage:
        """Return a page of what a step has kept or landed, or of all that a plan has landed."""
        return await self._diffs.read(who.tenant, await self._ask_plans(who, request))

    async def read_continuation(
        self, who: Identity, request: plans.ReadContinuation
    ) -> plans.Continuation:
        """Return what a plan would go on with."""
        return await self._ask_plans(who, request)

    async def decide(
        self, who: Identity, request: plans.Decision | overview.ContinuePlan, request_id: str
    ) -> object:
        """Cancel or continue a plan; or kill, approve, reject, answer, revise or redo a step."""
        work = partial(self._ask_plans, who, cast(Request[object], request))
        return await self._once(work, who, request, request_id)

    async def _ask_plans(self, who: Identity, request: Request[R], request_id: str = "") -> R:
        if self._plans is None:
            raise CompassError(Code.UNIMPLEMENTED, "this server runs no plans")
        return cast(R, await self._plans(who, request, request_id))

    async def _in_order(
        self,
        handle: Callable[[Identity, Ordered, RequestTicket], Awaitable[R]],
        who: Identity,
        request: Ordered,
        request_id: str,
    ) -> R:
        async def work() -> R:
            async with self._order.admit(who.tenant, request, request_id) as ticket:
                return await handle(who, request, ticket)

        return await self._once(work, who, request, request_id)

    async def _once(
        self,
        work: Callable[[], Awaitable[R]],
        who: Identity,
        request: Request[Any],
        request_id: str,
    ) -> R:
        """Run a change once, and record its outcome.

        A client that reconnects repeats every request whose reply it missed. If a finished request
        ran again, it would take effect after the ones that were sent later.
        """
        return await self._shared.join(
            (who.tenant, request_id),
            _fingerprint(request),
            work,
            record_if=partial(_is_final, request),
        )


def _fingerprint(request: Request[Any]) -> object:
    """Return a small value that is equal for a request and its repeat, and keeps no secret."""
    if isinstance(request, commands.Prompt):  # One id makes one turn, whatever the text.
        return request.kind, request.session_id
    return digest(request)


def _is_final(request: Request[Any], outcome: object) -> bool:
    if not isinstance(outcome, CompassError):
        return True
    if isinstance(request, commands.Prompt):  # Users choose its id, and use it again after a fix.
        return outcome.code == Code.ABORTED
    return not outcome.code.transient
