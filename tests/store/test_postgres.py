"""Opening a PostgreSQL database, and riding out its failures."""

import secrets
import socket
import sys
import threading
from contextlib import ExitStack

import pytest
import trio
from sqlalchemy import text

from compass_runner.store import migrate, supplies, tokens
from compass_runner.store import postgres as backend
from compass_runner.store.database import Database, exclusive
from compass_runner.store.store import open_store

from ..waiting import eventually
from .support import refused

slow = pytest.mark.slow


def backend_pid(db):
    return db.scalar(text("SELECT pg_backend_pid()"))


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_a_missing_driver_is_named_with_its_extra(monkeypatch, closed_port):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, backend.__name__)
    with refused("FAILED_PRECONDITION", r"compass-runner\[postgres\]"):
        Database(f"postgresql://127.0.0.1:{closed_port}/x")


@pytest.mark.parametrize(
    ("url", "code", "message"),
    [
        ("postgresql://me:hunter2@{}/x", "UNAVAILABLE", "me@127.0.0.1.*refused"),
        ("postgres://me@{}/x?password=hunter2", "UNAVAILABLE", "refused"),
        ("postgresql://me:a@hunter2@{}/x", "INVALID_ARGUMENT", "%40"),
        ("postgresql://me:hunter2@{}/x?colour=red", "INVALID_ARGUMENT", "colour"),
        ("postgresql://me:hunter2@{}/x?connect_timeout=soon", "INVALID_ARGUMENT", "soon"),
        ("postgresql://me:hunter2@{}x/x", "INVALID_ARGUMENT", "postgresql://USER"),
    ],
)
def test_an_error_never_shows_the_password(closed_port, url, code, message):
    with refused(code, message) as caught:
        Database(url.format(f"127.0.0.1:{closed_port}"))
    assert "hunter2" not in caught.value.message


@slow
def test_connecting_has_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent, refused("UNAVAILABLE", "timeout"):
        Database(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/x")


@slow
def test_what_is_wrong_with_the_database_is_said(request, postgres, postgres_url):
    with refused("UNAVAILABLE", "password authentication failed"):
        Database(postgres_url.replace(postgres.password, "wrong"))
    with refused("UNAVAILABLE", '"absent" does not exist'):
        Database(postgres.url("absent"))
    with refused("FAILED_PRECONDITION", "createdb -E UTF8"):
        Database(postgres.new_database(request, "TEMPLATE template0 ENCODING LATIN1"))
    postgres.sql(f"CREATE USER guest PASSWORD '{postgres.password}'")
    empty = postgres.new_database(request, "")
    postgres.sql("REVOKE CREATE ON SCHEMA public FROM public", empty)
    with refused("FAILED_PRECONDITION", "connect as its owner"):
        Database(empty.replace("compass:", "guest:"))
    postgres.sql("CREATE TABLE recipes (name text)", empty)
    with refused("FAILED_PRECONDITION", "another program's tables"):
        Database(empty)


@slow
async def test_servers_can_make_one_database_at_once(request, postgres):
    url, made = postgres.new_database(request, "").replace("postgresql:", "postgres:"), []

    async def make():
        async with open_store(url) as store:
            made.append(await store.read(migrate.is_current))

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(make)
    assert made == [True] * 4


@slow
async def test_a_key_too_long_to_index_is_the_callers_mistake(one):
    with refused("INVALID_ARGUMENT", "cannot store that"):
        await one.write(tokens.add_tenant, secrets.token_hex(5000))


@slow
@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_restart_between_requests_costs_none(postgres, one, mode):
    await one.write(tokens.add_tenant, "before")
    await trio.to_thread.run_sync(postgres.restart, mode)
    await one.write(tokens.add_tenant, "after")
    assert (await one.read(supplies.versions)).keys() == {"before", "after"}


@slow
async def test_queries_are_unavailable_while_the_database_is_down(postgres, one):
    await trio.to_thread.run_sync(postgres.stop)
    for use in (one.read, one.write):
        with refused("UNAVAILABLE", f"127.0.0.1:{postgres.port}"):
            await use(supplies.versions)
    await trio.to_thread.run_sync(postgres.start)
    assert await one.write(supplies.versions) == {}


@slow
async def test_a_slow_statement_is_cancelled(postgres_url, monkeypatch):
    monkeypatch.setattr(backend, "STATEMENT", 3)
    async with open_store(postgres_url) as store:
        with refused("UNAVAILABLE", "statement timeout"):
            await store.read(lambda db: db.scalar(text("SELECT pg_sleep(10)")))


@slow
async def test_a_commit_that_gets_no_answer_is_not_run_again(postgres, one, monkeypatch):
    monkeypatch.setattr(backend.Driver, "answer_timeout", 3)
    runs = []

    def add(db, name):
        runs.append(name)
        tokens.add_tenant(db, name)
        if len(runs) == 2:  # Only the COMMIT is left.
            freeze.enter_context(postgres.frozen(backend_pid(db)))

    async def write(name):
        with refused("UNAVAILABLE", "no answer.*may or may not have been stored"):
            await one.write(add, name)

    with ExitStack() as freeze:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write, "a")
            nursery.start_soon(write, "b")
    assert (await eventually(lambda: one.read(supplies.versions))).keys() == {"a", "b"}
    assert sorted(runs) == ["a", "b"]


@slow
async def test_a_frozen_server_loses_its_locks(postgres_url, two, monkeypatch):
    monkeypatch.setattr(backend, "SILENCE", 3)
    locked, thawed = threading.Event(), threading.Event()

    def freeze(db):
        exclusive(db, "x")
        tokens.add_tenant(db, "frozen")
        locked.set()
        assert thawed.wait(30)

    async def write(store):
        with refused("UNAVAILABLE"):
            await store.write(freeze)

    async with open_store(postgres_url) as frozen, trio.open_nursery() as nursery:
        nursery.start_soon(write, frozen)
        try:
            await eventually(locked.is_set)
            await two.write(exclusive, "x")
        finally:
            thawed.set()
    assert await two.read(supplies.versions) == {}
