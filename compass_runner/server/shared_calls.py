"""Runs work on behalf of callers who may go away, and only once for callers who repeat themselves.

A client's request must run to its end even if the client's link breaks, or the store and the runner
would be left in disagreement. So the work does not run in the caller's task. It is a command for a
dispatcher that lasts as long as the server, whose connection is a memory channel. That also starts
the work in the order of the calls. A ledger joins a repeated call to the first one.
"""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, TypeVar

import trio
from attrs import Factory, define

from ..core import Dispatcher, IdReused, Ledger
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_UNANSWERED

T = TypeVar("T")
# Every running call has room for one repeat.
_MAX_CALLS = 2 * MAX_UNANSWERED


@define(eq=False)
class _SharedCall:
    key: Hashable
    fingerprint: object
    work: Callable[[], Awaitable[object]]
    record_if: Callable[[object], bool]
    answered: trio.Event = Factory(trio.Event)
    # A result or a `CompassError`.
    outcome: Any = None
    # This is set while the call only waits for an earlier one, and so is safe to cancel.
    repeat: trio.CancelScope | None = None


class SharedCalls:
    """Callers with one key share one run of the work. Calls are served while `run` runs."""

    def __init__(self) -> None:
        self._ledger = Ledger[object](MAX_UNANSWERED)
        self._submit, self._submitted = trio.open_memory_channel[_SharedCall](_MAX_CALLS)
        self._unanswered: set[_SharedCall] = set()
        self._closed = False

    async def join(
        self,
        key: Hashable,
        fingerprint: object,
        work: Callable[[], Awaitable[T]],
        *,
        record_if: Callable[[object], bool] = lambda outcome: False,
    ) -> T:
        """Return the result of `work`, or of the run with this key that is already under way.

        Work begins in the order of the calls to this method. A result or an error that passes
        `record_if` also answers later calls. Every failure is raised as a `CompassError`, which is
        `INVALID_ARGUMENT` if the key is in use with another `fingerprint`. Cancelling the caller
        leaves the work running.
        """
        if self._closed:
            raise _shutting_down()
        if len(self._unanswered) >= _MAX_CALLS:
            raise _too_busy()
        call = _SharedCall(key, fingerprint, work, record_if)
        self._unanswered.add(call)
        self._submit.send_nowait(call)
        try:
            await call.answered.wait()
        finally:
            if call.repeat is not None:  # Otherwise each reconnect would leave more tasks waiting.
                call.repeat.cancel()
        if isinstance(call.outcome, CompassError):
            raise call.outcome.copy()
        result: T = call.outcome
        return result

    async def run(self) -> None:
        """Serve calls until cancelled. Unanswered and later calls then fail with `UNAVAILABLE`."""
        try:
            dispatcher = Dispatcher[_SharedCall, None](self, max_commands=_MAX_CALLS)
            await dispatcher.run(self._serve, on_error=self._refuse)
        finally:
            self._closed = True
            for call in list(self._unanswered):
                self._answer(call, _shutting_down())

    async def receive(self) -> list[_SharedCall]:
        """Give the dispatcher the next call."""
        return [await self._submitted.receive()]

    async def send(self, results: Sequence[None]) -> None:
        raise AssertionError("each call is answered by its own task, so there are no results")

    async def _serve(self, call: _SharedCall) -> None:
        async def execute() -> object:
            call.repeat = None
            if self._ledger.running > MAX_UNANSWERED:
                return _too_busy()
            try:
                return await call.work()
            except Exception as error:  # As a result, it is shared with the repeats.
                return as_refusal(error, "a request")

        outcome = None
        with trio.CancelScope() as call.repeat:
            outcome = await self._ledger.once(
                call.key, call.fingerprint, execute, record_if=call.record_if
            )
        self._answer(call, outcome)

    def _refuse(self, call: _SharedCall, error: Exception) -> None:
        if isinstance(error, IdReused):
            error = CompassError(Code.INVALID_ARGUMENT, "this id is in use for another request")
        self._answer(call, as_refusal(error, "a request"))

    def _answer(self, call: _SharedCall, outcome: object) -> None:
        self._unanswered.remove(call)
        call.outcome = outcome
        call.answered.set()


def _too_busy() -> CompassError:
    return CompassError(Code.RESOURCE_EXHAUSTED, "the server is too busy; retry later")


def _shutting_down() -> CompassError:
    return CompassError(Code.UNAVAILABLE, "the server is shutting down")
