"""Runs work on behalf of callers who may go away, and only once for callers who repeat themselves.

A client's request must run to its end even if the client's link breaks, or the store and the runner
would be left in disagreement. So the work does not run in the caller's task, but in a nursery that
lasts as long as the server. Every caller, first or repeated, only waits for its outcome.
"""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

import trio
from attrs import Factory, define, frozen

from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_UNANSWERED

T = TypeVar("T")


@define
class _SharedCall:
    fingerprint: object
    ended: trio.Event = Factory(trio.Event)
    # This is a result or a `CompassError`.
    outcome: Any = None


@frozen
class _Job:
    key: Hashable
    work: Callable[[], Awaitable[object]]
    record_if: Callable[[object], bool]


class SharedCalls:
    """Callers with one key share one run of the work. Calls are served while `run` runs."""

    def __init__(self) -> None:
        self._running: dict[Hashable, _SharedCall] = {}
        self._recorded: OrderedDict[Hashable, _SharedCall] = OrderedDict()
        self._submit, self._submitted = trio.open_memory_channel[_Job](MAX_UNANSWERED)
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
        if (call := self._running.get(key) or self._recorded.get(key)) is None:
            if len(self._running) >= MAX_UNANSWERED:
                raise CompassError(Code.RESOURCE_EXHAUSTED, "the server is too busy; retry later")
            call = self._running[key] = _SharedCall(fingerprint)
            self._submit.send_nowait(_Job(key, work, record_if))
        elif call.fingerprint != fingerprint:
            raise CompassError(Code.INVALID_ARGUMENT, "this id is in use for another request")
        await call.ended.wait()
        if isinstance(call.outcome, CompassError):
            raise call.outcome.copy()
        result: T = call.outcome
        return result

    async def wait(self, key: Hashable) -> None:
        """Return once the work with this key, if any is running, has ended."""
        if call := self._running.get(key):
            await call.ended.wait()
        else:
            await trio.lowlevel.checkpoint()

    async def run(self) -> None:
        """Serve calls until cancelled. Unanswered and later calls then fail with `UNAVAILABLE`."""
        arrived: deque[_Job] = deque()
        try:
            async with trio.open_nursery() as nursery:
                async for job in self._submitted:
                    arrived.append(job)
                    nursery.start_soon(self._run_oldest, arrived)
        finally:
            self._closed = True
            for key in list(self._running):
                self._end(key, _shutting_down())

    async def _run_oldest(self, arrived: deque[_Job]) -> None:
        # `arrival-order`: Trio runs new tasks in any order, so each takes the oldest job.
        job = arrived.popleft()
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            outcome = await job.work()
        except* Exception as errors:
            outcome = as_refusal(errors, "a request")
        call = self._end(job.key, outcome)
        if job.record_if(outcome):
            self._recorded[job.key] = call
            if len(self._recorded) > MAX_UNANSWERED:
                self._recorded.popitem(last=False)

    def _end(self, key: Hashable, outcome: object) -> _SharedCall:
        call = self._running.pop(key)
        call.outcome = outcome
        call.ended.set()
        return call


def _shutting_down() -> CompassError:
    return CompassError(Code.UNAVAILABLE, "the server is shutting down")
