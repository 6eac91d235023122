"""A prepared statement does what SQLAlchemy would have done with it."""

import pytest
from sqlalchemy import bindparam, exc, select, update

from compass_runner.store.prepared import Prepared
from compass_runner.store.schema import containers, entries, sessions

SESSION = {
    "tenant": "t",
    "account": "a",
    "runner_id": "r",
    "container_name": "100% '?' :name",
    "agent": "shell",
    "env": {"A": "\0é"},
    "labels": ["gpu"],
    "updated_at": 1.5,
}
ADD = Prepared(sessions.insert())
FIND = Prepared(select(sessions).where(sessions.c.id == bindparam("session")))


async def test_defaults_json_and_booleans_are_as_through_sqlalchemy(store):
    def both(db):
        ADD.run(db, id="prepared", **SESSION)
        db.execute(sessions.insert(), {"id": "plain", **SESSION})
        theirs = db.execute(select(sessions).order_by(sessions.c.id)).all()
        return [*theirs, FIND.one(db, session="plain"), FIND.one(db, session="prepared")]

    first, *others = (repr(tuple(row)[1:]) for row in await store.write(both))
    assert others == [first] * 3


async def test_an_update_sets_only_the_columns_it_is_given(store):
    change = Prepared(update(sessions).where(sessions.c.id == bindparam("session")))
    await store.write(ADD.run, id="s", **SESSION)
    assert await store.write(change.run, session="s", base=7) == 1
    assert await store.write(change.run, session="s", env={}) == 1
    assert await store.write(change.run, session="absent", base=9) == 0
    row = await store.read(FIND.one, session="s")
    assert (row.base, row.env, row.labels) == (7, {}, ["gpu"])


async def test_a_parameter_that_is_left_out_is_an_error_and_not_null(store):
    with pytest.raises(exc.InvalidRequestError, match="session"):
        await store.read(FIND.all)


@pytest.mark.parametrize("count", [0, 31, 32, 70])
async def test_rows_are_inserted_whether_or_not_they_fill_a_statement(store, count):
    rows = [
        {"session_id": "s", "seq": n, "size": 1, "checkpoint": n == 3, "entry_json": f"{n} VALUES"}
        for n in range(count)
    ]
    await store.write(Prepared(entries.insert()).insert_all, rows)
    stored = await store.read(Prepared(select(entries).order_by(entries.c.seq)).all)
    assert [row._asdict() for row in stored] == rows


async def test_a_write_that_fails_is_rolled_back_and_the_next_goes_on(store):
    add = Prepared(containers.insert())
    row = {"tenant": "t", "name": "c", "account": "a", "runner_id": "r"}

    def add_and_fail(db):
        add.run(db, **row)
        raise ValueError

    def add_twice(db):
        add.run_each(db, [row, row])

    for query in (add_and_fail, add_twice):
        with pytest.raises(Exception, match=r"(?i)unique|^$"):
            await store.write(query)
        assert await store.read(Prepared(select(containers)).all) == []
    await store.write(add.run, **row)
    assert len(await store.write(Prepared(select(containers)).all)) == 1
