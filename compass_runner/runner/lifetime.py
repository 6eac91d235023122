"""One run of a session's agent. Its task is the host's, so a lost link never ends a turn."""

import logging
from collections import deque
from collections.abc import Mapping

import trio
from attrs import Factory, define

from ..agents.history import History
from ..agents.interface import Agent, Conversation, Outcome, Turn
from ..agents.masking import Masker
from ..engines.interface import Container
from ..protocol.commands import Prompt, State
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_QUEUED_TURNS, MiB
from .spool.recorder import LogRecorder
from .spool.spool import LifetimeLog, Receipt

logger = logging.getLogger(__name__)

# Seconds, beyond the grace, for killed processes to go and their pipes to be read.
_CLEAN_UP = 10
_MAX_QUEUED_TEXT = 64 * MiB


@define
class _Queued:
    turn: Turn
    receipt: Receipt
    scope: trio.CancelScope = Factory(trio.CancelScope)


class Lifetime:
    """Also the agent's `AgentContext`."""

    def __init__(
        self,
        agent: Agent,
        container: Container,
        log: LifetimeLog,
        masker: Masker,
        env: Mapping[str, str],
        grace: float,
        history: History,
    ) -> None:
        self.container = container
        self.recorder = LogRecorder(log, masker)
        self.env = env
        self.grace = grace
        self.history = history
        self.failure: CompassError | None = None
        self._agent = agent
        self._log = log
        self._masker = masker
        # The running turn, then those behind it.
        self._turns: deque[_Queued] = deque()
        self._changed = trio.lowlevel.ParkingLot()
        self._scope = trio.CancelScope()
        self._launched = self._ended = False
        self._stop_reason: str | None = None
        self._kill_at = 0.0
        log.on_lost = self._abandon

    @property
    def state(self) -> State:
        if self.failure is not None:
            return State.ERRORED
        return State.WORKING if self._turns else State.READY

    @property
    def stopping(self) -> bool:
        return self._stop_reason is not None

    async def launched(self) -> None:
        """Wait until the agent can take turns, or raise why it cannot."""
        while not (self._launched or self._ended):
            await self._changed.park()
        if not self._launched:
            raise self.failure or CompassError(Code.ABORTED, "stopped while it was starting")

    async def idle(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._turns:
            await self._changed.park()

    def submit(self, turn_id: str, prompt: Prompt, *, cancelled: bool) -> Receipt:
        """Spool a turn and queue it, in one step."""
        if self._stop_reason is not None:
            raise CompassError(Code.UNAVAILABLE, "the session is stopping; resume it")
        queued_text = sum(len(each.turn.text) for each in self._turns)
        if len(self._turns) >= MAX_QUEUED_TURNS or queued_text >= _MAX_QUEUED_TEXT:
            raise CompassError(Code.RESOURCE_EXHAUSTED, "too many turns are queued; retry later")
        if self._log.full:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, "the session's spool is full; retry once it has been sent"
            )
        text = self._masker.mask(prompt.text)
        receipt = self._log.open_turn(turn_id, text, checkpoint=prompt.checkpoint)
        self._turns.append(queued := _Queued(Turn(turn_id, prompt.text), receipt))
        if cancelled:
            queued.scope.cancel()
        self._changed.unpark_all()
        return receipt

    def cancel_turns(self) -> None:
        for queued in self._turns:
            queued.scope.cancel()

    async def stop(self, reason: str) -> None:
        """End the agent and all its processes. Cancelling this does not interrupt it."""
        self._begin_stop(reason)
        with trio.move_on_after(self.grace + 2 * _CLEAN_UP, shield=True):
            while not self._ended:
                await self._changed.park()
            return
        raise CompassError(Code.INTERNAL, f"the processes of {self.container.name} will not end")

    def _begin_stop(self, reason: str) -> None:
        if self._stop_reason is None:
            self._stop_reason = reason
            self._kill_at = trio.current_time() + self.grace
            self._scope.deadline = self._kill_at + _CLEAN_UP
            if not self._launched:
                self._scope.cancel()
            self.cancel_turns()
            self._changed.unpark_all()

    def _abandon(self, why: str) -> None:
        logger.warning("stopping session %s: %s", self._log.header.session_id, why)
        self.failure = self.failure or CompassError(Code.PERMISSION_DENIED, why)
        self._begin_stop("error")

    async def run(self) -> None:
        """The lifetime's task. However it ends, every turn is closed and no process is left."""
        tidy = False
        try:
            with self._scope:
                async with self._agent.launch(self) as conversation:
                    self._launched = True
                    self._changed.unpark_all()
                    await self._take_turns(conversation)
                    await self.container.end_processes(max(0, self._kill_at - trio.current_time()))
                    tidy = True
        except Exception as error:
            self._fail(error)
        finally:
            self._stop_reason = self._stop_reason or "shutdown"
            if not tidy:
                await self.kill()
            self._finish()

    async def kill(self) -> None:
        """End the lifetime and the container's processes with no grace, even if cancelled."""
        self._scope.cancel()  # First, so that the turn ends as cancelled and not as a crash.
        with trio.move_on_after(_CLEAN_UP, shield=True):
            try:
                await self.container.end_processes(0)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        refusal = as_refusal(error, f"the agent of session {self._log.header.session_id}")
        self.failure = self.failure or CompassError(
            refusal.code, self._masker.mask(refusal.message)
        )

    async def _take_turns(self, conversation: Conversation) -> None:
        while self._turns or self._stop_reason is None:
            if not self._turns:
                await self._changed.park()
                continue
            queued = self._turns[0]
            outcome = Outcome("cancelled")
            with queued.scope:
                # A turn that ran before its prompt was durable could run again after a crash.
                await queued.receipt.settled.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
                if queued.receipt.refusal is None:
                    try:
                        outcome = await conversation.take_turn(queued.turn)
                    except (CompassError, OSError) as error:
                        outcome = Outcome("error", message=as_refusal(error, "the turn").message)
            self._close_turn(outcome)

    def _close_turn(self, outcome: Outcome) -> None:
        queued = self._turns.popleft()
        if queued.receipt.refusal is None:
            message = outcome.message and self._masker.mask(outcome.message)
            extra = {**queued.turn.extra, **outcome.extra}
            extra = {name: self._masker.mask_all(value) for name, value in extra.items()}
            if self._stop_reason == "shutdown" and outcome.stop_reason == "cancelled":
                extra["cause"] = "runner"
            self._log.close_turn(
                queued.turn.id, outcome.stop_reason, outcome.exit_code, message, extra
            )
        self._changed.unpark_all()

    def _finish(self) -> None:
        message = self.failure.message if self.failure else None
        while self._turns:
            self._close_turn(Outcome("error" if self.failure else "cancelled", message=message))
        self._log.end("error" if self.failure else str(self._stop_reason), message)
        self._ended = True
        self._changed.unpark_all()
