"""Runs queries off the event loop, and commits writes in groups."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import outcome
import trio
from attrs import Factory, define
from sqlalchemy import Connection

from .._nursery import open_service_nursery
from ..protocol.errors import Code, CompassError
from .changes import Changes
from .database import READERS, Database
from .failures import Conflict, Outage
from .leadership import Leadership

if TYPE_CHECKING:
    from .peers import Peers

P = ParamSpec("P")
T = TypeVar("T")
# How blocking work is done. A virtual clock takes a wait on a thread for idleness, so tests on
# one pass a run_blocking that needs none.
RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]

_GROUP = 64
_TRIES = 5


@define
class _Write:
    query: Callable[[Connection], Any]
    done: trio.Event = Factory(trio.Event)
    result: "outcome.Outcome[Any] | None" = None


def _peers(database: Database, run_blocking: RunBlocking) -> "Peers | None":
    if database.backend.engine.name != "postgresql":
        return None
    from .peers import Peers  # These need psycopg, which is an extra.
    from .postgres import Postgres

    assert isinstance(database.backend, Postgres)
    return Peers(database.backend, run_blocking)


class Store:
    """Made by `open_store`. When the database cannot be reached, queries raise `UNAVAILABLE`."""

    def __init__(self, database: Database, run_blocking: RunBlocking) -> None:
        self._database = database
        self.run_blocking = run_blocking
        self._readers = trio.Semaphore(READERS)
        self._queue, self._queued = trio.open_memory_channel[_Write](1024)
        self._open = True
        self.changes = Changes()
        self._peers = _peers(database, run_blocking)

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Each statement sees what was committed before it."""
        async with self._readers:
            self._check_open()
            result: T = await self.run_blocking(
                partial(self._database.read, lambda db: query(db, *args, **kwargs))
            )
            return result

    async def write(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once it is durable. A write may still land after its caller was cancelled,
        or was told `UNAVAILABLE`.

        The query may be rolled back and run again, so it must touch nothing but the database.
        """
        write = await self._enqueue(lambda db: query(db, *args, **kwargs))
        await write.done.wait()
        assert write.result is not None
        result: T = write.result.unwrap()
        return result

    async def write_behind(
        self, query: Callable[Concatenate[Connection, P], object], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Only queue a write, to share the commit of the next. Nobody hears if it fails."""
        await self._enqueue(lambda db: query(db, *args, **kwargs))

    async def _enqueue(self, query: Callable[[Connection], object]) -> _Write:
        self._check_open()
        await self._queue.send(write := _Write(query))
        return write

    @asynccontextmanager
    async def leadership(self, name: str) -> AsyncIterator[Leadership]:
        """Stand for election for as long as the block lasts. On SQLite everyone wins."""
        if self._peers is None:
            yield Leadership(until=math.inf)
            return
        leadership = Leadership()
        async with open_service_nursery() as nursery:
            await nursery.start(self._peers.campaign, name, leadership)
            yield leadership

    def _check_open(self) -> None:
        if not self._open:
            raise CompassError(Code.UNAVAILABLE, "the server has no store")

    async def _commit_groups(self) -> None:
        async for first in self._queued:
            group = [first]
            for _ in range(min(_GROUP, self._queued.statistics().current_buffer_used)):
                group.append(self._queued.receive_nowait())
            self.changes.wake(await self.run_blocking(partial(self._commit, group)))
            for write in group:
                write.done.set()

    def _commit(self, group: list[_Write], tries: int = _TRIES) -> set[str]:
        """Commit the group as one transaction, and return the topics that it announced."""
        try:
            results, topics = self._database.write_group([each.query for each in group])
        except Outage as error:
            for write in group:
                write.result = outcome.Error(CompassError(error.code, error.message))
            return set()
        except Exception as error:
            # The database gave up the whole transaction, as it does in a deadlock. A write that
            # runs alone holds fewer locks, and can fail no other write.
            if len(group) > 1:
                return set().union(*(self._commit([each]) for each in group))
            if isinstance(error, Conflict) and tries > 1:
                return self._commit(group, tries - 1)
            group[0].result = outcome.Error(error)
            return set()
        for write, result in zip(group, results, strict=True):
            write.result = result
        return topics


@asynccontextmanager
async def open_store(
    url: str | Path, run_blocking: RunBlocking | None = None
) -> AsyncIterator[Store]:
    """Open a database, making or migrating it if need be. A path means a SQLite file."""
    run_blocking = run_blocking or partial(
        trio.to_thread.run_sync, limiter=trio.CapacityLimiter(4 * READERS)
    )
    database = await run_blocking(partial(Database, url))
    store = Store(database, run_blocking)
    try:
        async with open_service_nursery() as nursery:
            nursery.start_soon(store._commit_groups)
            if store._peers is not None:
                await nursery.start(store._peers.listen, store.changes)
            yield store
    finally:
        store._open = False
        with trio.move_on_after(5, shield=True):
            await run_blocking(database.close)
