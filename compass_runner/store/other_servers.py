"""Lets servers that share a PostgreSQL database learn of changes, and choose a leader.

Each of the two jobs has a connection of its own, because LISTEN and an advisory lock last only as
long as their connection. A job that loses its connection makes a new one and starts again.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import psycopg
import trio

from . import postgres
from .changes import Changes
from .leadership import Leadership
from .postgres import Driver, Postgres

logger = logging.getLogger(__name__)

# How many seconds pass between heartbeats, and between tries to connect or to lead.
_BEAT = 0.5
_TRY_LOCK = "SELECT pg_try_advisory_lock(hashtextextended(%s, 0))"


class OtherServers:
    """Both jobs report as started after their first try, and then run until cancelled."""

    def __init__(
        self, backend: Postgres, run_blocking: Callable[[Callable[[], Any]], Awaitable[Any]]
    ):
        self._backend = backend
        self._run_blocking = run_blocking

    async def listen(self, changes: Changes, *, task_status: trio.TaskStatus[None]) -> None:
        """Wake the watchers of each topic that another server announces."""

        async def receive(connection: Driver, tried: Callable[[], None]) -> None:
            payloads: list[str] = []
            connection.add_notify_handler(lambda notice: payloads.append(notice.payload))
            await self._query(connection, f"LISTEN {postgres.CHANNEL}")
            changes.wake_all()  # Anything may have been announced while nobody listened.
            tried()
            while True:
                with trio.move_on_after(postgres.SILENCE / 4):
                    while True:
                        while payloads:
                            self._wake(changes, payloads.pop())
                        await trio.lowlevel.wait_readable(connection.fileno())
                        connection.pgconn.consume_input()
                        while notice := connection.pgconn.notifies():
                            payloads.append(notice.extra.decode(errors="replace"))
                await self._query(connection, "SELECT 1")

        await self._stay_connected("changes", receive, task_status)

    def _wake(self, changes: Changes, payload: str) -> None:
        try:
            origin, topics = json.loads(payload)
            if origin != self._backend.origin:  # Our own were woken at the commit.
                changes.wake(topics)
        except (ValueError, TypeError):  # There were too many to name, or it is not ours.
            changes.wake_all()

    async def campaign(
        self, name: str, leadership: Leadership, *, task_status: trio.TaskStatus[None]
    ) -> None:
        """Try to take the leader's lock, and keep `leadership` renewed while we have it."""

        async def lead(connection: Driver, tried: Callable[[], None]) -> None:
            asked = trio.current_time()
            while not await self._query(connection, _TRY_LOCK, f"compass.leader.{name}"):
                tried()
                await trio.sleep(_BEAT)
                asked = trio.current_time()
            logger.info("this server now leads %s", name)
            try:
                while True:
                    # The database frees the lock after SILENCE. We stop counting on it sooner.
                    leadership.until = asked + postgres.SILENCE / 2
                    tried()
                    with trio.move_on_after(_BEAT):  # It is readable only if it is closing.
                        await trio.lowlevel.wait_readable(connection.fileno())
                    asked = trio.current_time()
                    await self._query(connection, "SELECT 1")
            finally:
                leadership.resign()

        await self._stay_connected(f"leadership of {name}", lead, task_status)

    async def _stay_connected(
        self,
        purpose: str,
        job: Callable[[Driver, Callable[[], None]], Awaitable[None]],
        task_status: trio.TaskStatus[None],
    ) -> None:
        started = down = False

        def tried() -> None:
            nonlocal started
            if not started:
                started = True
                task_status.started()

        while True:
            try:
                connection = await self._run_blocking(self._backend.connect)
                try:
                    connection.answer_timeout = postgres.SILENCE / 2
                    # A frozen server must neither lead nor hold up the notification queue.
                    silence = f"SET idle_session_timeout = {postgres.SILENCE * 1000:.0f}"
                    await self._query(connection, silence)
                    if down:
                        logger.info("the database connection for %s is back", purpose)
                    down = False
                    await job(connection, tried)
                finally:
                    connection.close()
            except psycopg.Error as error:
                if not down:
                    why = postgres.first_line(error)
                    logger.warning("lost the database connection for %s: %s", purpose, why)
                down = True
            tried()
            await trio.sleep(_BEAT)

    async def _query(self, connection: Driver, statement: str, *parameters: str) -> bool:
        return bool(
            await self._run_blocking(partial(_first_value, connection, statement, parameters))
        )


def _first_value(connection: Driver, statement: str, parameters: tuple[str, ...]) -> object:
    cursor = connection.execute(statement, parameters)
    return cursor.description and cursor.fetchall()[0][0]
