"""The `store` fixture, and short ways to fill it."""

import json
import shutil
from contextlib import contextmanager

import pytest
import trio

from compass_runner.protocol.api import NewSession
from compass_runner.protocol.calls import Enroll, NewEntry
from compass_runner.protocol.errors import CompassError
from compass_runner.server import transactions
from compass_runner.store import archive, placement, sessions, transcripts
from compass_runner.store.database import Database
from compass_runner.store.store import open_store
from compass_runner.store.tokens import Identity

from ..postgres import new_database


async def inline(work):
    """A run_blocking with no thread, which a virtual clock would take for idleness."""
    await trio.lowlevel.checkpoint()
    return work()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "compass.db"
    Database(path).close()
    return path


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, empty_database, tmp_path):
    """What to give `open_store`, for each kind of database."""
    if request.param == "postgresql":
        return new_database(request)
    return f"sqlite:///{shutil.copy(empty_database, tmp_path)}"


@pytest.fixture
async def store(database):
    async with open_store(database, run_blocking=inline) as opened:
        yield opened


@contextmanager
def refused(code, match=None):
    with pytest.raises(CompassError, match=match) as caught:
        yield caught
    assert caught.value.code == code


def entry(seq, type="output", *, life="a", checkpoint=False, **fields):
    return NewEntry(seq, json.dumps({"type": type, **fields}), f"{life}-{seq}", checkpoint)


async def enroll(store, runner="r1", *, tenant="default", boot="b1", starting=(), **has):
    """Gives the lease, whether the runner was known, and the sessions that it must give up."""
    hello = Enroll(runner, boot, (), **{"containers": (), "sessions": (), **has})
    return await store.write(transactions.enroll, tenant, hello, starting, "server")


async def begin(store, lease, session="s", container="c", account="default"):
    who = Identity(lease.tenant, account)
    await store.write(placement.place_container, who, container, lease.runner_id)
    await store.write(sessions.create, who, session, NewSession(container))


async def commit(store, lease, *entries, session="s"):
    await store.write(transcripts.commit, lease, session, entries)


async def row(store, session="s", tenant="default"):
    return await store.read(sessions.get, tenant, session)


async def stored(store, session="s", *, after=0, tenant="default"):
    last, found = (await row(store, session, tenant)).last_seq, []
    while page := await store.read(archive.page, session, after, last):
        found += page
        after = page[-1].entry_seq
    return found


async def types(store, session="s"):
    return [json.loads(each.entry_json)["type"] for each in await stored(store, session)]
