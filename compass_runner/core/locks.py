"""The two things that a command may wait for: its container's lock, and a provision slot.

The dispatcher runs all commands at once. These make a command wait only when it has to.

`one-transition`
    Commands that change the same container run one after another. Trio's locks are fair, so they
    run in the order in which they asked, which is the order of arrival if the handler asks before
    its first checkpoint.
`provision-cap`
    Only so many containers are built at once, and other kinds of command never wait for a slot.

Take the lock first and then the slot. The other way round, provisions of one container would fill
every slot while they waited for each other.

A task that has to wait does so inside the context manager that `time_wait` returns, which must not
raise. It only measures the wait, and by default adds it to the command's trace.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import trio
from attrs import Factory, define

from .. import tracing


def _trace_lock_wait(container: Hashable) -> AbstractContextManager[None]:
    return tracing.waiting("lock")


def _trace_slot_wait() -> AbstractContextManager[None]:
    return tracing.waiting("slot")


@define
class _SharedLock:
    """A lock, and the number of tasks that hold it or wait for it."""

    lock: trio.Lock = Factory(trio.Lock)
    users: int = 0


class ContainerLocks:
    """One `trio.Lock` for each container that some task is using."""

    def __init__(
        self, *, time_wait: Callable[[Hashable], AbstractContextManager[None]] = _trace_lock_wait
    ) -> None:
        self._locks: dict[Hashable, _SharedLock] = {}
        self._time_wait = time_wait

    def __len__(self) -> int:
        """Return how many locks are held or awaited."""
        return len(self._locks)

    def statistics(self) -> dict[Hashable, trio.LockStatistics]:
        """Return the task that holds each container's lock, and how many wait for it."""
        return {container: shared.lock.statistics() for container, shared in self._locks.items()}

    @asynccontextmanager
    async def hold(self, container: Hashable) -> AsyncIterator[None]:
        """Hold the container's lock for the block. A task may not take it twice.

        The caller joins the lock's queue before any other task can run, and leaves the queue if it
        is cancelled.
        """
        shared = self._locks.setdefault(container, _SharedLock())
        shared.users += 1
        try:
            with self._time_wait(container) if shared.users > 1 else nullcontext():
                await shared.lock.acquire()  # `one-transition`
            try:
                yield
            finally:
                shared.lock.release()
        finally:
            # The last user deletes the lock. If removing the container did, a task that waited on
            # the old lock and a task that made a new one would each hold a lock.
            shared.users -= 1
            if not shared.users:
                del self._locks[container]


class ProvisionLimit:
    """A `trio.CapacityLimiter` with one slot for each provision that may run at a time."""

    def __init__(
        self,
        slots: int,
        *,
        time_wait: Callable[[], AbstractContextManager[None]] = _trace_slot_wait,
    ) -> None:
        self._limiter = trio.CapacityLimiter(slots)
        self._time_wait = time_wait

    @property
    def in_use(self) -> int:
        """How many slots are held."""
        return self._limiter.borrowed_tokens

    @property
    def full(self) -> bool:
        """Whether the next provision would have to wait."""
        return not self._limiter.available_tokens

    def statistics(self) -> trio.CapacityLimiterStatistics:
        """Return the tasks that hold a slot, and how many wait for one."""
        return self._limiter.statistics()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold a slot for the block. A caller that is cancelled while it waits takes none."""
        with self._time_wait() if self.full else nullcontext():
            await self._limiter.acquire()  # `provision-cap`
        try:
            yield
        finally:
            self._limiter.release()
