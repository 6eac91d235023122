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

The calls to `tracing` and `time_wait` only measure a wait, and do not affect it.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext

import trio
from attrs import Factory, define

from .. import tracing

# Gives a context manager that is held for as long as a task has to wait, to measure that time.
WaitTimer = Callable[[], AbstractContextManager[object]]
_NO_WAIT = ExitStack()


@define
class _SharedLock:
    lock: trio.Lock = Factory(trio.Lock)
    # The task that holds it, and then those that wait for it.
    users: list[trio.lowlevel.Task] = Factory(list)


class ContainerLocks:
    """One `trio.Lock` for each container that some task is using."""

    def __init__(self, *, time_wait: WaitTimer = nullcontext) -> None:
        self._locks: dict[Hashable, _SharedLock] = {}
        self._time_wait = time_wait

    def __len__(self) -> int:
        """Return how many locks are held or awaited."""
        return len(self._locks)

    def queues(self) -> dict[Hashable, list[trio.lowlevel.Task]]:
        """Return the task that holds each container's lock, and then those that wait, in order."""
        return {container: list(shared.users) for container, shared in self._locks.items()}

    @asynccontextmanager
    async def hold(self, container: Hashable) -> AsyncIterator[None]:
        """Hold the container's lock for the block. A task may not take it twice.

        The caller joins the lock's queue before any other task can run, and leaves the queue if it
        is cancelled.
        """
        shared = self._locks.setdefault(container, _SharedLock())
        shared.users.append(task := trio.lowlevel.current_task())
        try:
            must_wait = len(shared.users) > 1
            with _measure("lock", self._time_wait) if must_wait else _NO_WAIT as waiting:
                async with shared.lock:  # `one-transition`
                    waiting.close()
                    yield
        finally:
            # The last user deletes the lock. If removing the container did, a task that waited on
            # the old lock and a task that made a new one would each hold a lock.
            shared.users.remove(task)
            if not shared.users:
                del self._locks[container]


class ProvisionLimit:
    """A `trio.CapacityLimiter` with one slot for each provision that may run at a time."""

    def __init__(self, slots: int, *, time_wait: WaitTimer = nullcontext) -> None:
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
        with _measure("slot", self._time_wait) if self.full else _NO_WAIT as waiting:
            async with self._limiter:  # `provision-cap`
                waiting.close()
                yield


def _measure(reason: str, time_wait: WaitTimer) -> ExitStack:
    """Begin to measure a wait, which ends when the result is closed or its block is left."""
    waiting = ExitStack()
    waiting.enter_context(tracing.waiting(reason))
    waiting.enter_context(time_wait())
    return waiting
