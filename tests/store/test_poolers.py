"""Which modes of a connection pooler work, tried with a real PgBouncer."""

import math
import threading
from contextlib import contextmanager

import psycopg
import pytest
import trio

from compass_runner.store.changes import announce
from compass_runner.store.database import Database
from compass_runner.store.store import open_store

from ..postgres import pgbouncer
from ..waiting import eventually
from .support import refused

pytestmark = pytest.mark.slow


@contextmanager
def other_clients(url, count):
    """Keep the pool busy for the block, so that its connections come free in any order."""
    done, ready = threading.Event(), threading.Barrier(count + 1)

    def work():
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
            ready.wait(30)
            while not done.is_set():
                connection.execute("SELECT pg_sleep(random() / 500)")

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        ready.wait(30)
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("busy", [0, 4])
@pytest.mark.parametrize(
    "settings",
    [
        ["pool_mode = transaction"],
        ["pool_mode = transaction", "server_round_robin = 1"],
        ["pool_mode = statement"],
    ],
    ids=["transaction", "round-robin", "statement"],
)
def test_a_pooler_that_shares_sessions_is_refused(request, postgres, settings, busy):
    direct = postgres.new_database(request, "")
    with pgbouncer(postgres, direct, *settings) as url, other_clients(url, busy):
        for _ in range(10):
            with refused("FAILED_PRECONDITION", "pooler.*pool_mode = session"):
                Database(url)
    assert postgres.sql("SELECT * FROM pg_tables WHERE schemaname = 'public'", direct) == []


async def test_session_pooling_has_notifications_and_one_leader(postgres, postgres_url):
    with pgbouncer(postgres, postgres_url, "pool_mode = session") as url:
        async with open_store(url) as one, open_store(url) as two:
            with two.changes.watch("topic") as watch, trio.fail_after(20):
                await one.write(announce, "topic")
                await watch.wait(at_most=math.inf)
            async with trio.open_nursery() as nursery:

                async def lead(task_status):
                    async with one.leadership("x") as leadership:
                        task_status.started(leadership)
                        await resign.wait()

                resign = trio.Event()
                first = await nursery.start(lead)
                async with two.leadership("x") as second:
                    assert (first.held, second.held) == (True, False)
                    resign.set()
                    await eventually(lambda: second.held)
