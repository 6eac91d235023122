"""Writes that share a transaction: what a group costs, and what a refused write leaves behind."""

from collections import Counter

import pytest
import trio
from sqlalchemy import event
from sqlalchemy.exc import StatementError
from sqlalchemy.pool import Pool

from compass_runner.protocol.errors import Code, CompassError
from compass_runner.store import schema, supplies, tokens
from compass_runner.store.changes import Changes, announce
from compass_runner.store.prepared import Prepared
from compass_runner.store.store import open_store

from .support import inline

NAMES = [f"t{number}" for number in range(50)]
ADD = Prepared(schema.tenants.insert())


@pytest.fixture
def statements(tmp_path):
    """Gives a function that counts, by first word, the statements sent since its last call."""
    seen, traced = [], []

    def trace(driver, _):
        if hasattr(driver, "set_trace_callback"):
            driver.set_trace_callback(seen.append)
        else:
            traced.append(driver.pgconn)

    def count():
        for connection in traced:
            connection.untrace()  # This flushes the trace.
            connection.trace(log.fileno())
        for line in reader:
            if "\tQuery\t" in line:
                seen.append(line.split('"')[1])
        words = ["UNDO" if each.startswith("ROLLBACK TO") else each.split()[0] for each in seen]
        seen.clear()
        return Counter(word for word in words if word in controls)

    controls = ("BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE", "UNDO")
    event.listen(Pool, "connect", trace)
    with (tmp_path / "trace").open("w") as log, (tmp_path / "trace").open() as reader:
        yield count
    event.remove(Pool, "connect", trace)


def add(db, name):
    tokens.add_tenant(db, name)
    announce(db, name)


def refuse(db):
    raise CompassError(Code.NOT_FOUND, "no such thing")


def break_a_constraint(db):
    """This goes straight to the driver, and on PostgreSQL it aborts the transaction."""
    ADD.run(db, id=None)


def pass_a_bad_value(db):
    """SQLAlchemy refuses this before the driver sees it."""
    db.execute(schema.plan_events.insert(), {"plan_id": "p", "seq": 1, "event": object()})


async def write_as_one_group(database, statements, queries):
    """Return the errors by name, the topics that woke, the stored names and the statements."""
    go, errors, woken = trio.Event(), {}, set()

    async def run_blocking(work):
        await go.wait()
        return await inline(work)

    async def write(name):
        with store.changes.watch(name) as watch:
            try:
                await store.write(queries[name], name)
            except Exception as error:
                errors[name] = error
            if watch.changed.is_set():
                woken.add(name)

    go.set()
    async with open_store(database, run_blocking) as store:
        go = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.write, lambda db: statements())  # The rest queue behind this.
            for name in queries:
                await trio.testing.wait_all_tasks_blocked()
                nursery.start_soon(write, name)
            await trio.testing.wait_all_tasks_blocked()
            go.set()
        sent = statements() - Counter(COMMIT=1)
        return errors, woken, set(await store.read(supplies.versions)), sent


async def test_a_group_with_no_refusal_costs_one_savepoint(database, statements):
    errors, woken, stored, sent = await write_as_one_group(
        database, statements, dict.fromkeys(NAMES, add)
    )
    assert (errors, woken, stored) == ({}, set(NAMES), set(NAMES))
    assert sent == {"BEGIN": 1, "SAVEPOINT": 1, "COMMIT": 1}


async def test_a_lone_write_costs_no_savepoint(database, statements):
    *_, sent = await write_as_one_group(database, statements, {"t0": add})
    assert sent == {"BEGIN": 1, "COMMIT": 1}


@pytest.mark.parametrize(
    ("fail", "refused"),
    [(refuse, ["t25"]), (refuse, ["t0", "t1", "t49"]), (break_a_constraint, ["t25"])],
)
async def test_a_refused_write_leaves_nothing_and_its_group_is_one_transaction(
    database, statements, fail, refused
):
    def add_and_fail(db, name):
        add(db, name)
        fail(db)

    queries = dict.fromkeys(NAMES, add) | dict.fromkeys(refused, add_and_fail)
    errors, woken, stored, sent = await write_as_one_group(database, statements, queries)
    assert errors.keys() == set(refused)
    assert woken == stored == set(NAMES) - set(refused)
    assert (sent["BEGIN"], sent["COMMIT"], sent["ROLLBACK"]) == (1, 1, 0)


async def test_sqlalchemy_does_not_roll_back_a_group_for_one_bad_value(database, statements):
    queries = {"bad": lambda db, _: pass_a_bad_value(db), "good": add}
    errors, _, stored, sent = await write_as_one_group(database, statements, queries)
    assert isinstance(errors.pop("bad"), StatementError)
    assert (errors, stored, sent["BEGIN"]) == ({}, {"good"}, 1)


def test_a_topic_can_be_watched_twice_over():
    with (changes := Changes()).watch("a", "a") as watch:
        changes.wake(["a"])
    assert watch.changed.is_set()
