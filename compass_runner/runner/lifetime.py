"""One run of a session's agent. Its task belongs to the runner, so a lost link ends no turn.

`Lifetime.run` is that task. It enters the agent's `launch` block, runs the queued turns one after
another, and leaves the block when it is told to stop. Other tasks only queue turns and report
events. `_TRANSITIONS` says what each event does, and `_on` is the only place where a phase changes.

    LAUNCHING ──> RUNNING ──> STOPPING ──> ENDED
        │            │           │
        └────────────┴───────────┴──> FAILING ──> FAILED

A stop may also come during the launch. However the task ends, it closes every turn, leaves no
process, and writes `lifetime_end` last.
"""

import enum
import inspect
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice

import trio
from attrs import Factory, define

from .._clock import timed_wait
from ..agents.history import History
from ..agents.interface import Agent, Conversation, Outcome, Turn
from ..agents.masking import Masker
from ..agents.network import Refusals, open_network
from ..engines.interface import Container
from ..protocol.commands import Prompt, SecretsVersion, State
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_QUEUED_TURNS, MiB
from .errors import Aborted
from .spool.backlog import Receipt
from .spool.log import LifetimeLog
from .spool.recorder import LogRecorder

logger = logging.getLogger(__name__)

# Seconds, beyond the grace, for killed processes to exit and for their pipes to be read.
_CLEAN_UP = 10
# A turn waits this many seconds for a rotation, which may itself be waiting for a new link.
_ROTATION_TIMEOUT = 60
_MAX_QUEUED_TEXT = 64 * MiB


class _Phase(enum.Enum):
    """The states of a lifetime. `_TRANSITIONS` has the moves between them."""

    LAUNCHING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    FAILING = enum.auto()
    ENDED = enum.auto()
    FAILED = enum.auto()


class _Change(enum.Enum):
    """The events that can move a lifetime to another phase."""

    READY = enum.auto()  # The agent can take turns.
    STOP = enum.auto()  # The runner wants it to end.
    FAIL = enum.auto()  # The agent has crashed, or the server has disowned the session.
    EXIT = enum.auto()  # The task is done.


# Any other pair changes nothing. So the first reason to stop is kept, as is the first failure.
_TRANSITIONS = {
    (_Phase.LAUNCHING, _Change.READY): _Phase.RUNNING,
    (_Phase.LAUNCHING, _Change.STOP): _Phase.STOPPING,
    (_Phase.LAUNCHING, _Change.FAIL): _Phase.FAILING,
    (_Phase.RUNNING, _Change.STOP): _Phase.STOPPING,
    (_Phase.RUNNING, _Change.FAIL): _Phase.FAILING,
    (_Phase.STOPPING, _Change.FAIL): _Phase.FAILING,
    (_Phase.STOPPING, _Change.EXIT): _Phase.ENDED,
    (_Phase.FAILING, _Change.EXIT): _Phase.FAILED,
}
_ACTIVE = (_Phase.LAUNCHING, _Phase.RUNNING)
_OVER = (_Phase.ENDED, _Phase.FAILED)


@define
class _Queued:
    """A turn that has been accepted and has not ended."""

    turn: Turn
    receipt: Receipt
    scope: trio.CancelScope = Factory(trio.CancelScope)
    timed_out: bool = False


class Lifetime:
    """One run of an agent, which gets this object as its `AgentContext`."""

    def __init__(
        self,
        agent: Agent,
        container: Container,
        new_log: Callable[[Callable[[str], None]], LifetimeLog],
        masker: Masker,
        env: Mapping[str, str],
        grace: float,
        history: History,
    ) -> None:
        self.container = container
        self.log = new_log(self._abandon)
        self.recorder = LogRecorder(self.log, masker)
        self.env = env
        # The newest rotation of secrets, until it has succeeded or failed. Turns wait for it.
        self.rotation: SecretsVersion | None = None
        self._rotating = trio.Lock()
        self.grace = grace
        self.history = history
        self._agent = agent
        self._masker = masker
        self.refusals = Refusals(self._note_refusal)
        # The running turn comes first.
        self._turns: deque[_Queued] = deque()
        self._changed = trio.lowlevel.ParkingLot()
        self._scope = trio.CancelScope()
        self._phase = _Phase.LAUNCHING
        # Why it is ending: the `reason` of its `lifetime_end`, or the error that it failed with.
        self._cause: str | CompassError = ""
        self._kill_at = 0.0

    @property
    def state(self) -> State:
        if self._phase in (_Phase.FAILING, _Phase.FAILED):
            return State.ERRORED
        return State.WORKING if self._turns else State.READY

    @property
    def stopping(self) -> bool:
        return self._phase not in _ACTIVE

    def _on(self, change: _Change, cause: str | CompassError = "") -> None:
        """Move to the next phase, if the table has one."""
        before = self._phase
        if (after := _TRANSITIONS.get((before, change))) is None:
            return
        self._phase, self._cause = after, cause or self._cause
        if before in _ACTIVE and after not in _ACTIVE:
            self._kill_at = trio.current_time() + self.grace
            self._scope.deadline = self._kill_at + _CLEAN_UP
            if before is _Phase.LAUNCHING:
                self._scope.cancel()
            self.cancel_turns()
        self._changed.unpark_all()

    async def launched(self) -> None:
        """Wait until the agent can take turns, or raise the reason why it cannot."""
        while self._phase is not _Phase.RUNNING:
            if self._phase in _OVER:
                if isinstance(self._cause, CompassError):
                    raise self._cause
                raise Aborted("stopped while it was starting")
            await self._changed.park()

    async def idle(self) -> None:
        """Wait until no turn is running or queued."""
        await trio.lowlevel.checkpoint()
        while self._turns:
            await self._changed.park()

    def submit(self, turn_id: str, prompt: Prompt, *, cancelled: bool) -> Receipt:
        """Spool a turn and queue it, in one step. Raises `CompassError` if it does neither."""
        if self.stopping:
            raise CompassError(Code.UNAVAILABLE, "the session is stopping; resume it")
        queued_text = sum(len(each.turn.text) for each in self._turns)
        if len(self._turns) >= MAX_QUEUED_TURNS or queued_text >= _MAX_QUEUED_TEXT:
            raise CompassError(Code.RESOURCE_EXHAUSTED, "too many turns are queued; retry later")
        if self.log.full:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, "the session's spool is full; retry once it has been sent"
            )
        text = self._masker.mask(prompt.text)
        receipt = self.log.open_turn(turn_id, text, checkpoint=prompt.checkpoint)
        self._turns.append(queued := _Queued(Turn(turn_id, prompt.text), receipt))
        if cancelled:
            queued.scope.cancel()
        self._changed.unpark_all()
        return receipt

    @asynccontextmanager
    async def rotating(self, signal: SecretsVersion) -> AsyncIterator[None]:
        """Begin no turn during the block. If it is cancelled, they wait for it to be repeated.

        Rotations run one after another, so that an older fetch cannot be written last.
        """
        self.rotation, cancelled = signal, False
        try:
            async with self._rotating:
                yield
        except trio.Cancelled:
            cancelled = True
            raise
        finally:
            if self.rotation is signal and not cancelled:
                self.rotation = None
                self._changed.unpark_all()

    def cancel_turns(self) -> None:
        """Cancel the running turn and those that are queued."""
        for queued in self._turns:
            queued.scope.cancel()

    async def enforce_timeout(self, turn_id: str, seconds: float) -> None:
        """Wait for a turn to end. Once it has run for `seconds`, cancel it and those behind it."""
        while any(each.turn.id == turn_id for each in islice(self._turns, 1, None)):
            await self._changed.park()
        while self._turns and (running := self._turns[0]).turn.id == turn_id:
            if seconds <= 0:
                running.timed_out = not running.scope.cancel_called
                self.cancel_turns()
                return
            seconds -= await timed_wait(self._changed.park, seconds)

    async def stop(self, reason: str) -> None:
        """End the agent and all its processes. Cancelling this does not interrupt it."""
        self._on(_Change.STOP, reason)
        with trio.move_on_after(self.grace + 2 * _CLEAN_UP, shield=True):
            while self._phase not in _OVER:
                await self._changed.park()
            return
        raise CompassError(Code.INTERNAL, f"the processes of {self.container.name} will not end")

    async def kill(self) -> None:
        """End the lifetime and the container's processes with no grace, even if cancelled."""
        # These come first, so that the agent does not take the death of its process for a crash.
        self._on(_Change.STOP, "shutdown")
        self._scope.cancel()
        with trio.move_on_after(_CLEAN_UP, shield=True):
            try:
                await self.container.end_processes(0)
            except Exception as error:
                self._fail(error)

    async def run(self) -> None:
        """Run the agent until it is stopped or fails. Its exceptions do not come out of here."""
        processes_ended = False
        try:
            with self._scope:
                async with (
                    open_network(self.container, self.refusals),
                    self._launch() as conversation,
                ):
                    if not hasattr(conversation, "take_turn"):
                        raise self._misuse(
                            f"gave {conversation!r:.80} from `launch`;"
                            " yield an object that has `async def take_turn(self, turn)`"
                        )
                    self._on(_Change.READY)
                    await self._take_turns(conversation)
                    await self.container.end_processes(max(0, self._kill_at - trio.current_time()))
                    processes_ended = True
                if not self.stopping:
                    raise self._misuse("left its `launch` block before the session was stopped")
        except Exception as error:
            self._fail(error)
        finally:
            if not processes_ended:
                await self.kill()
            self._finish()

    def _launch(self) -> AbstractAsyncContextManager[Conversation]:
        block: object = self._agent.launch(self)
        if isinstance(block, AbstractAsyncContextManager):
            return block
        if inspect.iscoroutine(block):
            block.close()  # Otherwise Python warns that it was never awaited.
        raise self._misuse(
            "has a `launch` that is not an async context manager;"
            " decorate it with @asynccontextmanager, and yield the conversation"
        )

    def _misuse(self, problem: str) -> CompassError:
        """Return the error for an agent that does not follow its protocol."""
        name = self.log.header.agent
        return CompassError(Code.FAILED_PRECONDITION, f"the agent {name!r} {problem}")

    def _note_refusal(self, phrase: str) -> None:
        self.recorder.record("notice", message=f"the proxy refused {phrase}")

    def _abandon(self, why: str) -> None:
        logger.warning("stopping session %s: %s", self.log.header.session_id, why)
        self._on(_Change.FAIL, CompassError(Code.PERMISSION_DENIED, why))

    def _fail(self, error: Exception) -> None:
        header = self.log.header
        if self._phase is _Phase.LAUNCHING:
            refusal = as_refusal(error, f"launching the agent {header.agent!r}")
        else:
            refusal = as_refusal(error, f"the agent of session {header.session_id}")
        message = self._masker.mask(self.refusals.added_to(refusal.message))
        self._on(_Change.FAIL, CompassError(refusal.code, message))

    async def _take_turns(self, conversation: Conversation) -> None:
        while self._turns or not self.stopping:
            if not self._turns:
                await self._changed.park()
                continue
            queued = self._turns[0]
            outcome = Outcome("cancelled")
            with queued.scope:
                # A turn that ran before its prompt was durable could run again after a crash.
                await queued.receipt.settled.wait()
                await self._wait_for_rotation()
                await trio.lowlevel.checkpoint_if_cancelled()
                if queued.receipt.refusal is None:
                    outcome = await self._take_turn(conversation, queued.turn)
            self._close_turn(outcome)

    async def _wait_for_rotation(self) -> None:
        if self.rotation is not None:
            with trio.move_on_after(_ROTATION_TIMEOUT):
                while self.rotation is not None:
                    await self._changed.park()
                return
            logger.warning("a turn of %s begins with its old secrets", self.log.header.session_id)

    async def _take_turn(self, conversation: Conversation, turn: Turn) -> Outcome:
        try:
            outcome: object = await conversation.take_turn(turn)
            if isinstance(outcome, Outcome):
                return outcome
            raise self._misuse(f"returned {outcome!r:.80} from `take_turn`; return an `Outcome`")
        except (CompassError, OSError) as error:
            return Outcome("error", message=as_refusal(error, "the turn").message)

    def _close_turn(self, outcome: Outcome) -> None:
        queued = self._turns.popleft()
        if queued.timed_out:
            queued.turn.extra["cause"] = "timeout"
        if queued.receipt.refusal is None:
            try:
                self._write_turn_end(queued.turn.id, outcome, queued.turn.extra)
            except (TypeError, ValueError, RecursionError) as error:
                problem = self._misuse(f"gave an `extra` that is not JSON: {error}")
                self._write_turn_end(queued.turn.id, Outcome("error", None, problem.message), {})
        self._changed.unpark_all()

    def _write_turn_end(self, turn_id: str, outcome: Outcome, extra: Mapping[str, object]) -> None:
        message = outcome.message and self._masker.mask(outcome.message)
        fields = {**extra, **outcome.extra}
        if refused := self.refusals.take():
            denied = fields.get("denied")
            fields["denied"] = [*refused, *(denied if isinstance(denied, list | tuple) else ())]
        fields = {name: self._masker.mask_all(value) for name, value in fields.items()}
        if self._cause == "shutdown" and outcome.stop_reason == "cancelled":
            fields["cause"] = "runner"
        self.log.close_turn(turn_id, outcome.stop_reason, outcome.exit_code, message, fields)

    def _finish(self) -> None:
        if isinstance(self._cause, CompassError):
            reason, outcome = "error", Outcome("error", message=self._cause.message)
        else:
            reason, outcome = self._cause, Outcome("cancelled")
        while self._turns:
            self._close_turn(outcome)
        self.log.end(reason, outcome.message)
        self._on(_Change.EXIT)
