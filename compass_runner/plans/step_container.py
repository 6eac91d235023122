"""Drives the container of one claim, and the sessions in it, through the server.

Cancelling a call here never undoes what it has asked of a runner. So an attempt ends with
`stop_sessions` or `remove`, which find out from the store what is still running.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from sqlalchemy import Connection

from ..protocol import api, commands
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..protocol.workspaces import Workspace
from ..server.runner_api import RunnerApi
from ..store import events, placement, sessions, turns
from ..store.store import Store
from . import evidence
from .evidence import Evidence, Progress
from .work import Claim

log = logging.getLogger(__name__)

# How many seconds to wait after a transient error.
RETRY_DELAY = 1
_TRIES = 3


class ContainerLost(Exception):
    """The container or its session went away while the step needed it."""


class AgentCannotStart(Exception):
    """The agent cannot start until the operator fixes something, such as its login."""


class TurnOverdue(Exception):
    """A turn took too long, and is still running."""


class StepContainer:
    """One claim's container. A call raises a transient `CompassError` if it may be repeated."""

    def __init__(self, store: Store, runners: RunnerApi, claim: Claim) -> None:
        self._store = store
        self._runners = runners
        self._claim = claim
        self._who = claim.who
        self.name = claim.container
        self._unanswered_start: str | None = None

    async def add_event(self, kind: str, message: str) -> None:
        """Store an event about this step."""
        event = events.event(kind, self._claim.step.id, message)
        await self._store.write(events.add, self._claim.plan_id, event)

    async def provision(self, workspace: Workspace) -> None:
        await self.call(
            commands.Provision(self.name, None if workspace == Workspace() else workspace)
        )

    async def runner_id(self) -> str:
        """Return the id of the container's runner. Raises `ContainerLost` if it has none."""
        if (placed := self._claim.runner_id) and self._runners.is_linked(placed):
            return placed  # If the container has gone after all, its runner will say so.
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
        self, agent: str, text: str, request_id: str, *, again: bool = False
    ) -> str:
        """Start a session and prompt it, both under ids that make a repeat do nothing.

        Returns the session's id. The turn's id is `turn_id(request_id)`. Pass `again` if this may
        be a repeat. Raises `AgentCannotStart` or `ContainerLost`.
        """
        new = api.NewSession(self.name, agent, self._claim.options.env)
        self._unanswered_start = request_id
        try:
            session_id = await self._runners.start_session(self._who, new, request_id)
        except CompassError as error:
            if error.code == Code.NOT_FOUND:
                raise ContainerLost("its container is gone") from None
            if error.code == Code.FAILED_PRECONDITION:
                raise AgentCannotStart(f"the agent {agent} cannot start: {error.message}") from None
            raise
        self._unanswered_start = None
        turn = turn_id(request_id)
        # A restarted runner's ledger would not know the repeat, but its entries may be in by now.
        if again and (await self.read_progress(session_id, turn)).accepted:
            return session_id
        try:
            # A client's prompt would resume the session, perhaps in a container with no workspace.
            prompt = commands.Prompt(session_id, text)
            await self._runners.call(await self.runner_id(), prompt, turn)
        except CompassError as error:
            if error.code not in (Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                raise
            # A runner that died may have run the turn, and have yet to send its entries.
            if not (await self.final_progress(session_id, turn)).accepted:
                raise ContainerLost("its session ended before its turn began") from None
        return session_id

    async def read_progress(self, session_id: str, turn: str) -> Progress:
        return await self._store.read(evidence.read_progress, self._who.tenant, session_id, turn)

    async def final_progress(self, session_id: str, turn: str) -> Progress:
        """Wait until the session has stopped and all its entries are stored, and read the turn."""
        with self._store.changes.watch(f"session:{session_id}") as watch:
            while (progress := await self.read_progress(session_id, turn)).held:
                await watch.wait()
        return progress

    async def follow(
        self, kind: str, session_id: str, turn: str, stall: float = math.inf
    ) -> Evidence:
        """Record an accepted turn with an event of this kind, and wait for the turn to end.

        Raises `TurnOverdue` at the step's timeout, or after `stall` seconds of silence, and
        `ContainerLost` if the session ends first. Cancelling leaves the turn running.
        """
        timeout = self._claim.step.timeout or math.inf
        entries, active_at = 0, trio.current_time()
        with (
            trio.move_on_after(timeout),
            # Output does not wake this. The periodic read sees it soon enough.
            self._store.changes.watch(f"end:{session_id}") as watch,
        ):
            progress = await self._store.write(_note_turn, self._claim, kind, session_id, turn)
            while progress.evidence is None:
                if not progress.held:
                    raise ContainerLost("its session ended, and its turn never did")
                # With no link, what the agent says is waiting in its runner's spool.
                away = not self._runners.is_reachable(progress.runner_id)
                if away or progress.entries != entries:
                    entries, active_at = progress.entries, trio.current_time()
                elif trio.current_time() - active_at >= stall:
                    raise TurnOverdue(f"its agent was silent for {stall:g} s")
                await watch.wait()
                progress = await self.read_progress(session_id, turn)
            return progress.evidence
        raise TurnOverdue(f"it ran past its timeout of {timeout:g} s")

    async def stop_sessions(self) -> None:
        """Return once every session here is confirmed stopped, or its runner is declared lost."""
        await self._stop_held()
        if (starting := self._unanswered_start) is not None:  # The `stop` may have overtaken it.
            await self._runners.wait_for_start(starting)
            self._unanswered_start = None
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
            await trio.sleep(RETRY_DELAY)

    async def remove(self) -> None:
        """Remove the container. If that fails, log it, and still wait for its sessions to stop."""
        try:
            with suppress(ContainerLost):
                await retry_transient(self._try_to_remove)
        except CompassError as error:
            log.warning("container %s is not removed: %s", self.name, error.message)
            await self.stop_sessions()

    async def _try_to_remove(self) -> None:
        runner_id = await self.runner_id()
        await self._runners.call(runner_id, commands.Remove(self.name, force=True))
        # The step's last write follows at once, and a stale row would be harmless.
        tenant = self._who.tenant
        await self._store.write_behind(placement.drop_container, tenant, self.name, runner_id)


def _note_turn(db: Connection, claim: Claim, kind: str, session_id: str, turn: str) -> Progress:
    """Store that a prompt was accepted and read its progress, in one call to the store."""
    accepted = events.event(kind, claim.step.id, session_id=session_id, turn_id=turn)
    events.add(db, claim.plan_id, accepted)
    turns.note_accepted(db, claim.who.tenant, session_id, turn)
    return evidence.read_progress(db, claim.who.tenant, session_id, turn)


async def retry_transient(ask: Callable[[], Awaitable[R]]) -> R:
    """Try `ask` often enough to get past a runner's restart, and then raise its last error.

    The number of tries is limited because the runner may never come back.
    """
    for _ in range(_TRIES - 1):
        try:
            return await ask()
        except CompassError as error:
            if not error.code.transient:
                raise
        await trio.sleep(RETRY_DELAY)
    return await ask()


def turn_id(request_id: str) -> str:
    """Return the id of the turn that `begin_turn` begins under this request id."""
    return f"{request_id}-turn"
