"""Runs the blocking work that a client can make slow, such as parsing or rendering a plan."""

from collections.abc import Callable
from typing import TypeVar

import trio

from ..core import ContainerLocks
from ..store.store import RunBlocking

T = TypeVar("T")
_THREADS = 2


class SlowWork:
    """Limits such work to a few threads, so that it starves neither queries nor the event loop.

    Each tenant has one job at a time, so its backlog cannot keep another tenant's job waiting.
    """

    def __init__(self, run_blocking: RunBlocking) -> None:
        self._run_blocking = run_blocking
        self._tenants = ContainerLocks()
        self._threads = trio.CapacityLimiter(_THREADS)

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Return the result of `work`. Once it has begun, a cancellation waits for it."""
        async with self._tenants.hold(tenant), self._threads:
            result: T = await self._run_blocking(work)
            return result
