"""Runs queries off the event loop, and commits writes in groups.

Reads run side by side, in a few threads. Writes join a bounded queue, and one task takes all that
are waiting and commits them together. So under load, many writes share one thread hop and one sync.
A write that is in no hurry first waits a moment for another to share them with.
A write that raises is undone alone, and the rest of its group is committed.
"""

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
from .changes import Changes, News
from .database import READERS, Database
from .failures import Conflict, Outage
from .leadership import Leadership

if TYPE_CHECKING:
    from .other_servers import OtherServers

P = ParamSpec("P")
T = TypeVar("T")
# Runs blocking work. A virtual clock treats a wait for a thread as idle time, so tests that have
# one pass a function that uses no thread.
RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]

_QUEUE = 1024
_GROUP = 64
_TRIES = 5
# How many seconds a write that is in no hurry waits for another.
_LINGER = 0.05


@define
class _Write:
    query: Callable[[Connection], Any]
    urgent: bool
    done: trio.Event = Factory(trio.Event)
    result: "outcome.Outcome[Any] | None" = None


def _other_servers(database: Database, run_blocking: RunBlocking) -> "OtherServers | None":
    if database.backend.engine.name != "postgresql":
        return None
    from .other_servers import OtherServers  # These need psycopg, which is an extra.
    from .postgres import Postgres

    assert isinstance(database.backend, Postgres)
    return OtherServers(database.backend, run_blocking)


class Store:
    """An open database. Its queries raise `UNAVAILABLE` when it cannot be reached or is closed.

    Use `open_store` to make one.
    """

    def __init__(
        self,
        database: Database,
        run_blocking: RunBlocking,
        queue: trio.MemorySendChannel[_Write],
        changes: Changes,
        others: "OtherServers | None",
    ) -> None:
        self._database = database
        self.run_blocking = run_blocking
        self._readers = trio.Semaphore(READERS)
        self._queue = queue
        self._others = others
        self.changes = changes

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the query's result. Each of its statements sees what was committed before it.

        A cancellation takes effect only once a query that has begun has ended.
        """
        async with self._readers:
            self._check_open()
            result: T = await self.run_blocking(
                partial(self._database.read, lambda db: query(db, *args, **kwargs))
            )
            return result

    async def write(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the query's result once its changes are durable. If it raises, none are stored.

        The changes may still be stored after the caller was cancelled, or got `UNAVAILABLE`. The
        query may be rolled back and run again, so it must touch nothing but the database.
        """
        return await self._write(lambda db: query(db, *args, **kwargs), urgent=True)

    async def write_later(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Commit the query, after waiting a moment to share the transaction of the next `write`."""
        return await self._write(lambda db: query(db, *args, **kwargs), urgent=False)

    async def _write(self, query: Callable[[Connection], T], *, urgent: bool) -> T:
        self._check_open()
        await self._queue.send(write := _Write(query, urgent))
        await write.done.wait()
        assert write.result is not None
        result: T = write.result.unwrap()
        return result

    @asynccontextmanager
    async def leadership(self, name: str) -> AsyncIterator[Leadership]:
        """Try to be the leader of `name` for as long as the block lasts. On SQLite everyone is."""
        if self._others is None:
            yield Leadership(until=math.inf)
            return
        leadership = Leadership()
        async with open_service_nursery() as nursery:
            await nursery.start(self._others.campaign, name, leadership)
            yield leadership

    def _check_open(self) -> None:
        if not self._queue.statistics().open_receive_channels:
            raise CompassError(Code.UNAVAILABLE, "the server has no store")


async def _commit_groups(
    database: Database,
    run_blocking: RunBlocking,
    queued: trio.MemoryReceiveChannel[_Write],
    changes: Changes,
) -> None:
    """Commit the queued writes until cancelled. Watchers are woken before the writers are."""
    async for first in queued:
        group = [first]
        if not first.urgent:
            with trio.move_on_after(_LINGER):
                while not group[-1].urgent and len(group) < _GROUP:
                    group.append(await queued.receive())
        for _ in range(min(_GROUP, queued.statistics().current_buffer_used)):
            group.append(queued.receive_nowait())
        changes.deliver(await run_blocking(partial(_commit, database, group)))
        for write in group:
            write.done.set()


def _commit(database: Database, group: list[_Write], tries: int = _TRIES) -> News:
    """Commit the group as one transaction, and return the topics that it announced."""
    try:
        results, topics = database.write_group([each.query for each in group])
    except Outage as error:
        for write in group:
            write.result = outcome.Error(error.copy())
        return {}
    except Exception as error:
        # The database gave up the whole transaction, as it does in a deadlock. A write that
        # runs alone holds fewer locks, and can fail no other write.
        if len(group) > 1:
            return {key: news for one in group for key, news in _commit(database, [one]).items()}
        if isinstance(error, Conflict) and tries > 1:
            return _commit(database, group, tries - 1)
        group[0].result = outcome.Error(error)
        return {}
    for write, result in zip(group, results, strict=True):
        write.result = result
    return topics


@asynccontextmanager
async def open_store(
    url: str | Path, run_blocking: RunBlocking | None = None
) -> AsyncIterator[Store]:
    """Open a database, making or migrating it if need be. A path means a SQLite file.

    Raises `CompassError` if the database cannot be used. `services-last`: writes are committed
    until the block has ended, even if it is cancelled from outside.
    """
    run_blocking = run_blocking or partial(
        trio.to_thread.run_sync, limiter=trio.CapacityLimiter(4 * READERS)
    )
    database = await run_blocking(partial(Database, url))
    queue, queued = trio.open_memory_channel[_Write](_QUEUE)
    changes, others = Changes(), _other_servers(database, run_blocking)
    try:
        async with open_service_nursery() as nursery:
            nursery.start_soon(_commit_groups, database, run_blocking, queued, changes)
            if others is not None:
                await nursery.start(others.listen, changes)
            yield Store(database, run_blocking, queue, changes, others)
    finally:
        queued.close()
        # This has no deadline, as the caller may move or delete the file once we have returned.
        with trio.CancelScope(shield=True):
            await run_blocking(database.close)
