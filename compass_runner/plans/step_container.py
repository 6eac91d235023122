"""Drives the container of one claim, and the sessions in it, through the server.

A turn begins with one `begin` command or, for a runner that lacks it, with the three that it stands
for. Cancelling a call here never undoes what it has asked of a runner. So an attempt ends with
`stop_sessions`, which finds out from the store what is still running.
"""

import math
from contextlib import suppress

import trio

from ..protocol import api, commands
from ..protocol.commands import Begin, Failure, Part, PlanSetup
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..protocol.workspaces import Workspace
from ..server import joining
from ..server.runner_api import RunnerApi
from ..store import events, placement, plans, sessions
from ..store.store import Store
from . import evidence, following
from .evidence import Progress
from .metering import CostMeter
from .policy.features import FOR_REPAIR, gateway, names_inputs
from .retrying import cause_of, pause_before_retry
from .work import Blocked, Claim, ContainerLost

# How many seconds to wait for a stopped session's place on its runner to be free.
_RELEASE = 1


class StepContainer:
    """One claim's container. A call raises a transient `CompassError` if it may be repeated."""

    def __init__(self, store: Store, runners: RunnerApi, claim: Claim) -> None:
        self._store = store
        self._runners = runners
        self._claim = claim
        self._who = claim.who
        self.name = claim.container
        self._has_begin = self.runner_has("begin")
        self._waiting_for: str | None = None
        # The request id and the session of a `start` or `begin` that may still be under way.
        self._unanswered: tuple[str, str] | None = None
        # The session and the turn that were followed last, unless the session had ended with it.
        self._lingering: tuple[str, str] | None = None

    def runner_has(self, feature: str) -> bool:
        """Return whether the container's runner offered this feature when the step was claimed."""
        return self._claim.runner is not None and feature in self._claim.runner.features

    @property
    def is_reachable(self) -> bool:
        """Return whether the container's runner has a link to some server."""
        return self._claim.runner is not None and self._runners.is_reachable(self._claim.runner.id)

    async def report_wait(self, error: CompassError) -> None:
        """Store why the step waits, unless that is what it waited for last."""
        if (cause := cause_of(error.message)) != self._waiting_for:
            self._waiting_for = cause
            with suppress(CompassError):
                await self.add_event("step.waiting", error.message)

    async def add_event(self, kind: str, message: str) -> None:
        """Store an event about this step."""
        event = events.event(kind, self._claim.step.id, message)
        await self._store.write(events.add, self._claim.plan_id, event)

    async def runner_id(self) -> str:
        """Return the id of the container's runner. Raises `ContainerLost` if it has none."""
        if (placed := self._claim.runner) and self._runners.is_linked(placed.id):
            return placed.id  # If the container has gone after all, its runner will say so.
        return await self._placed_on()

    async def _placed_on(self) -> str:
        row = await self._store.read(placement.find_container, self._who.tenant, self.name)
        if row is None:
            raise ContainerLost("its container is gone")
        return str(row.runner_id)

    async def call(self, command: Request[R]) -> R:
        """Send a command to the container's runner. Raises `ContainerLost` if it has gone."""
        try:
            return await self._runners.call(await self.runner_id(), command)
        except CompassError as error:
            if error.code == Code.NOT_FOUND:
                raise ContainerLost("its container is gone") from None
            raise

    async def begin_turn(
        self,
        agent: str,
        text: str,
        request_id: str,
        workspace: Workspace | None = None,
        *,
        again: bool = False,
    ) -> str:
        """Start a session and prompt it, under ids that make a repeat do nothing.

        With a `workspace`, it first provisions the container. Returns the session's id. The turn's
        id is `turn_id(request_id)`. Pass `again` if this may be a repeat. Raises `Blocked` or
        `ContainerLost`.
        """
        claim, turn = self._claim, turn_id(request_id)
        self._require_features()
        is_own = request_id == claim.request_id  # A check has a session of its own.
        has_inputs = self.runner_has("inputs") and (claim.inputs.texts or names_inputs(claim.step))
        is_first = request_id == claim.token and not again
        begin = Begin(
            container_name=self.name,
            session_id=claim.session_id
            if is_own
            else sessions.id_for(self._who.tenant, request_id),
            resume=is_own and claim.stage.resumes,
            text=text,
            agent=agent,
            env=claim.env,
            workspace=workspace,
            timeout=claim.step.timeout,
            no_secrets=is_first and claim.no_secrets,
            setup=self._setup if workspace is not None else None,
            restore_artifacts=workspace is not None and claim.restores,
            inputs=claim.inputs.texts if has_inputs else None,
            gateway=gateway(claim.step, claim.options) if is_own else (),
        )
        if self._has_begin:
            failure = await self._send_begin(begin, turn, has_row=is_first and claim.has_session)
        else:
            failure = await self._send_parts(begin, request_id, again=again)
        match failure:
            case None:
                pass
            case Failure(Part.PROMPT, Code.NOT_FOUND | Code.FAILED_PRECONDITION):
                # A runner that died may have run the turn, and have yet to send its entries.
                if not (await self.final_progress(begin.session_id, turn)).accepted:
                    raise ContainerLost("its session ended before its turn began")
            case Failure(_, Code.NOT_FOUND):
                raise ContainerLost("its container is gone")
            case Failure(Part.PROVISION, Code.FAILED_PRECONDITION):
                raise Blocked(failure.message)
            case Failure(Part.START, Code.FAILED_PRECONDITION):
                raise Blocked(f"the agent {agent} cannot start: {failure.message}")
            case _:
                # A runner that was lost while the command waited may no longer act on its session.
                if failure.part == Part.START:
                    await self._placed_on()
                raise failure.error
        return begin.session_id

    async def provision(self, workspace: Workspace) -> None:
        """Make the container with no turn, unless it exists. Raises as `begin_turn` does."""
        self._require_features()
        try:
            made = await self.call(
                commands.Provision(self.name, workspace, self._setup, self._claim.restores)
            )
        except CompassError as error:
            if error.code == Code.FAILED_PRECONDITION:
                raise Blocked(error.message) from None
            raise
        await self._report_set_up(made.setup_output)

    @property
    def _setup(self) -> PlanSetup | None:
        options = self._claim.options
        return PlanSetup(options.setup, options.env) if options.setup else None

    async def _report_set_up(self, output: str | None) -> None:
        if output is not None:
            await self.add_event("step.set_up", output)

    async def recall_session(self) -> None:
        """Stop the step's old session if a person has resumed it in another container."""
        session_id = self._claim.session_id
        session = await self._store.read(placement.find_session, self._who.tenant, session_id)
        if session is not None and session.held and session.container_name != self.name:
            await self._runners.stop_session(self._who, session_id)
            await self.final_progress(session_id, "")

    def _require_features(self) -> None:
        """Give up the container if an older runner has taken the place of the one that made it."""
        stage = self._claim.stage
        goes_on = stage.resumes or stage.round or stage.kept_branch
        for feature in (*self._claim.features, *(FOR_REPAIR if goes_on else ())):
            if not (self._has_begin if feature == "begin" else self.runner_has(feature)):
                raise ContainerLost(f"its runner no longer has the `{feature}` feature")

    async def _send_begin(self, begin: Begin, turn: str, *, has_row: bool) -> Failure | None:
        self._unanswered = turn, begin.session_id
        try:
            placed_on = self._claim.runner if has_row else None
            begun = await self._runners.begin(self._who, begin, turn, placed_on)
        except CompassError as error:
            if error.code != Code.UNIMPLEMENTED:
                return Failure(Part.PROVISION, error.code, error.message)
            # The runner has been replaced by an older one, or an older server has its link.
            self._has_begin = False
            return Failure(Part.PROVISION, Code.UNAVAILABLE, error.message)
        self._unanswered = None
        await self._report_set_up(begun.setup_output)
        return begun.failure

    async def _send_parts(self, begin: Begin, request_id: str, *, again: bool) -> Failure | None:
        part, turn = Part.PROVISION, turn_id(request_id)
        try:
            if (workspace := begin.workspace) is not None:
                wanted = None if workspace == Workspace() else workspace
                await self.call(commands.Provision(self.name, wanted))
            part, self._unanswered = Part.START, (request_id, begin.session_id)
            new = api.NewSession(self.name, begin.agent, begin.env)
            await self._runners.start_session(self._who, new, request_id)
            part, self._unanswered = Part.PROMPT, None
            # A restarted runner's ledger would not know a repeat, but its entries may be in by now.
            if not (again and (await self.read_progress(begin.session_id, turn)).accepted):
                # A client's prompt would resume the session, perhaps with no workspace.
                prompt = commands.Prompt(begin.session_id, begin.text)
                await self._runners.call(await self.runner_id(), prompt, turn)
        except CompassError as error:
            return Failure(part, error.code, error.message)
        return None

    async def read_progress(self, session_id: str, turn: str) -> Progress:
        return await self._store.read(evidence.read_progress, self._who.tenant, session_id, turn)

    async def final_progress(self, session_id: str, turn: str) -> Progress:
        """Wait until the session has stopped and all its entries are stored, and read the turn."""
        with self._store.changes.watch(f"session:{session_id}") as watch:
            while (progress := await self.read_progress(session_id, turn)).held:
                await watch.wait()
        return progress

    async def follow(
        self,
        kind: str,
        session_id: str,
        turn: str,
        stall: float = math.inf,
        meter: CostMeter | None = None,
    ) -> Progress:
        """Wait for the turn to end, within the step's limits. Raises as `following.follow` does."""
        progress = await following.follow(
            self._store, self._runners, self._claim, kind, session_id, turn, stall, meter
        )
        self._lingering = (session_id, turn) if progress.held else None
        return progress

    async def next_turn(self, session_id: str, turn: str, progress: Progress) -> str | None:
        """Return the turn after one that has ended, or None once the session has stopped.

        A runner that was sent `begin` stops an idle session itself, so it loses no prompt.
        """
        is_due = not self._has_begin
        with self._store.changes.watch(f"session:{session_id}") as watch:
            while progress.held and progress.next_turn is None:
                progress = await self.read_progress(session_id, turn)
                if progress.held and progress.next_turn is None:
                    runners, runner_id = self._runners, progress.runner_id
                    if (
                        is_due
                        and await following.is_working(runners, runner_id, session_id) is False
                    ):
                        await self.stop_sessions()
                    await watch.wait()
                    is_due = True
        if not progress.held:
            self._lingering = None
        return progress.next_turn

    async def end_peers(self) -> None:
        """End the peers of the step's stopped session, and return once their cost is counted."""
        if self._claim.options.max_peers:
            plan = await self._store.read(plans.get, self._claim.plan_id)
            await joining.end_peers(self._store, self._claim.session_id, plan.scope)

    async def stop_last_session(self) -> None:
        """Stop the session that was followed last, unless it is known to have ended."""
        if self._lingering is not None:
            await self.stop_sessions()
            with trio.move_on_after(_RELEASE), suppress(CompassError):
                await self.final_progress(*self._lingering)

    async def stop_sessions(self) -> None:
        """Return once every session here is confirmed stopped, or its runner is declared lost."""
        if self._unanswered is not None:
            request_id, session_id = self._unanswered
            # An enroll may have released its row, so the store cannot say that it needs stopping.
            with suppress(CompassError, ContainerLost):
                await self.call(commands.Stop(session_id))
            await self._runners.wait_for_start(request_id)  # The `stop` may have overtaken it.
            self._unanswered = None
        await self._stop_held()

    async def _stop_held(self) -> None:
        while True:
            try:
                for session_id in await self._store.read(
                    sessions.held_in, self._who.tenant, self.name
                ):
                    await self._runners.stop_session(self._who, session_id)
                return
            except CompassError as error:
                if not error.code.transient:
                    raise
            await pause_before_retry()


def turn_id(request_id: str) -> str:
    """Return the id of the turn that `begin_turn` begins under this request id."""
    return f"{request_id}-turn"
