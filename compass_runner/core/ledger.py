"""`execute-once`: a command that is sent twice runs once.

A peer that loses its connection cannot tell a lost command from a lost result, so it sends the
command again under the same request id. The repeat may arrive before, during or after the first
run. The ledger has an entry for each id from the moment that its command begins, so a repeat waits
for the run that is in progress, or gets the result that was recorded.

Let the old connection's dispatcher end before serving the peer's new connection. Repeats that wait
for runs which are then cancelled would wake in any order, and lose their order of arrival.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar, cast

import trio
from attrs import define

from .. import tracing

Result = TypeVar("Result")


class IdReused(Exception):
    """A request id arrived again with a different command."""


@define
class _Execution(Generic[Result]):
    """One run of a command, and its result once it has returned."""

    fingerprint: object
    # It stays false if the run raises or is cancelled.
    returned: bool = False
    result: Result | None = None
    # The first repeat that has to wait makes this. Most executions are never repeated.
    ended: trio.Event | None = None


class Ledger(Generic[Result]):
    """Remembers every running command, and the results of the last `capacity` that finished."""

    def __init__(self, capacity: int = 32768) -> None:
        self._capacity = capacity
        self._running: dict[Hashable, _Execution[Result]] = {}
        self._recorded: dict[Hashable, _Execution[Result]] = {}
        # This and the dict together take less memory than an `OrderedDict`.
        self._oldest_first: deque[Hashable] = deque()

    @property
    def running(self) -> int:
        """How many commands are running."""
        return len(self._running)

    @property
    def recorded(self) -> int:
        """How many results are remembered."""
        return len(self._recorded)

    async def once(
        self,
        request_id: Hashable,
        fingerprint: object,
        execute: Callable[[], Awaitable[Result]],
        *,
        record_if: Callable[[Result], bool] = lambda result: True,
    ) -> Result:
        """Return the result of `await execute()`, which runs only if this id has no result yet.

        `fingerprint` is the command, or a digest of it. Raises `IdReused` if the id is known with
        a different one. A result that fails `record_if`, such as "busy, try later", goes to the
        repeats that are already waiting, and is then forgotten. `record_if` must not raise.

        If `execute` raises or is cancelled, nothing is recorded and the next repeat runs it again.
        So `execute` must either undo its work when it is cancelled, or shield it and return. This
        method adds no checkpoint before `execute`, so commands keep their order.
        """
        while earlier := self._running.get(request_id) or self._recorded.get(request_id):
            if earlier.fingerprint != fingerprint:
                raise IdReused(f"the request id {request_id!r} was used for another command")
            if not earlier.returned:
                if earlier.ended is None:
                    earlier.ended = trio.Event()
                with tracing.waiting("first run"):
                    await earlier.ended.wait()
            if earlier.returned:
                return cast(Result, earlier.result)

        # `execute-once`: the entry is made before the run. If it were made afterwards, a repeat
        # that arrived during the run would find nothing, and would run too.
        execution = self._running[request_id] = _Execution(fingerprint)
        try:
            result = await execute()
            # There is no checkpoint between the effect and its record, so no cancellation either.
            execution.result, execution.returned = result, True
            if record_if(result):
                self._record(request_id, execution)
            return result
        finally:
            del self._running[request_id]
            if execution.ended is not None:
                execution.ended.set()

    def _record(self, request_id: Hashable, execution: _Execution[Result]) -> None:
        self._recorded[request_id] = execution
        self._oldest_first.append(request_id)
        if len(self._recorded) > self._capacity:
            del self._recorded[self._oldest_first.popleft()]
