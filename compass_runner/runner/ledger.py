"""`execute-once`: what has run, and what is running, by request id."""

import hashlib
from collections import deque
from collections.abc import Awaitable, Callable

import trio
from attrs import define

from .. import tracing
from ..protocol import codec, commands
from ..protocol.errors import Code, CompassError
from ..protocol.frames import Asked
from ..protocol.limits import MAX_UNANSWERED

_ONLY_A_NAME = (commands.Cancel, commands.Stop, commands.Reload, commands.Remove)


@define
class _Execution:
    fingerprint: object
    # `None` while it runs, and for ever if it was cancelled.
    outcome: object = None
    # Made by the first task that joins. Most executions are never joined.
    over: trio.Event | None = None


def _fingerprint(asked: Asked) -> object:
    """Equal for equal commands, and small: no prompt or secret is kept alive for it."""
    if isinstance(asked.body, _ONLY_A_NAME):
        return asked.body
    text = asked.body.kind + codec.canonical(asked.body)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Ledger:
    """Keeps the last `capacity` results, and every running execution."""

    def __init__(self, capacity: int = 2 * MAX_UNANSWERED) -> None:
        self._capacity = capacity
        self._running: dict[str, _Execution] = {}
        self._recorded: dict[str, _Execution] = {}
        # Together these take less memory than an `OrderedDict`.
        self._oldest_first: deque[str] = deque()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def recorded(self) -> int:
        return len(self._recorded)

    async def once(self, asked: Asked, execute: Callable[[Asked], Awaitable[object]]) -> object:
        """The outcome of `execute(asked)`, which runs only if this id has not run before.

        The tempting way is to look up, run, then record. But a retry that arrives during the run
        finds nothing and runs too. So the entry is made first, and a retry waits on it.
        """
        fingerprint = _fingerprint(asked)
        while earlier := self._running.get(asked.id) or self._recorded.get(asked.id):
            if earlier.fingerprint != fingerprint:
                return CompassError(
                    Code.INVALID_ARGUMENT, "this request_id was used for another command"
                )
            if earlier.outcome is None:
                if earlier.over is None:
                    earlier.over = trio.Event()
                with tracing.waiting("first run"):
                    await earlier.over.wait()
            if earlier.outcome is not None:
                return earlier.outcome

        execution = self._running[asked.id] = _Execution(fingerprint)
        try:
            outcome = execution.outcome = await execute(asked)
            # No checkpoint between the effect and its record, so no cancellation comes between.
            if not (isinstance(outcome, CompassError) and outcome.code.transient):
                self._recorded[asked.id] = execution
                self._oldest_first.append(asked.id)
                if len(self._recorded) > self._capacity:
                    del self._recorded[self._oldest_first.popleft()]
            return outcome
        finally:
            del self._running[asked.id]
            if execution.over is not None:
                execution.over.set()
