"""`one-transition`: one lock for each container that someone is using."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

import trio
from attrs import Factory, define

from .. import tracing
from .reporting import Waits


@define
class _Entry:
    lock: trio.StrictFIFOLock = Factory(trio.StrictFIFOLock)
    users: int = 0


class ContainerLocks:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self.waits = Waits()

    def __len__(self) -> int:
        """How many locks are held or awaited."""
        return len(self._entries)

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        """Join the container's line before any checkpoint, and hold its lock for the block.

        The tempting way is to drop the entry when the container is removed. But then a task that
        waits on the old lock, and one that makes a new lock, both get in. So users are counted.
        """
        entry = self._entries.setdefault(name, _Entry())
        entry.users += 1
        try:
            with tracing.waiting("lock"), self.waits.timing() if entry.users > 1 else nullcontext():
                await entry.lock.acquire()
            try:
                yield
            finally:
                entry.lock.release()
        finally:
            entry.users -= 1
            if not entry.users:
                del self._entries[name]
