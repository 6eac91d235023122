import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import trio
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from compass_runner.store import migrate, schema, supplies, tokens
from compass_runner.store.database import Database
from compass_runner.store.store import open_store

from .support import refused


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


async def test_the_migrations_make_the_schema(store):
    def differences(db):
        return compare_metadata(MigrationContext.configure(db), schema.metadata)

    def migrate_from_nothing(db):
        schema.metadata.drop_all(db)
        db.exec_driver_sql("DELETE FROM alembic_version")
        migrate.run_migrations(db)

    assert await store.read(differences) == []
    await store.write(migrate_from_nothing)
    assert await store.read(differences) == []
    assert await store.read(migrate.is_current)


def test_every_revision_is_listed():
    scripts = ScriptDirectory(str(Path(migrate.__file__).with_name("migrations")))
    assert tuple(each.revision for each in scripts.walk_revisions())[::-1] == migrate.REVISIONS


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('9')",
            "upgrade compass-runner",
        ),
        ("CREATE TABLE recipes (name)", "another program's tables"),
    ],
    ids=["newer", "foreign"],
)
def test_a_database_that_is_not_ours_to_change_is_refused_untouched(tmp_path, script, message):
    run_sql(path := tmp_path / "db", script)
    before = path.read_bytes()
    with refused("FAILED_PRECONDITION", message):
        Database(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("damage", [lambda _: b"nonsense" * 99, lambda whole: whole[:5000]])
def test_a_corrupt_file_is_named_with_a_fix_and_kept(tmp_path, empty_database, damage):
    (path := tmp_path / "db").write_bytes(before := damage(empty_database.read_bytes()))
    with refused("UNAVAILABLE", "move it aside") as caught:
        Database(path)
    assert str(path) in caught.value.message
    assert path.read_bytes() == before


@pytest.mark.parametrize("url", ["", "compass.db", "sqlite://", "mysql://me:hunter2@db/x"])
def test_a_bad_url_is_refused_without_being_repeated(url):
    with refused("INVALID_ARGUMENT", "sqlite:///PATH") as caught:
        Database(url)
    assert "hunter2" not in caught.value.message


MAKE = """
import pathlib, sys
import alembic.command
from compass_runner.store import database, tokens
print(flush=True)
sys.stdin.read()
database.Database(pathlib.Path(sys.argv[1])).write(lambda db: tokens.add_tenant(db, sys.argv[2]))
"""


@pytest.mark.slow
def test_two_processes_can_make_one_database_at_once(tmp_path):
    (tmp_path / "client.token").touch()  # Even so, neither may take it for a damaged one.
    command = [sys.executable, "-c", MAKE, tmp_path / "compass.db"]
    with (
        Popen([*command, "a"], stdin=PIPE, stdout=PIPE) as a,
        Popen([*command, "b"], stdin=PIPE, stdout=PIPE) as b,
    ):
        for each in (a, b):
            each.stdout.readline()
        for each in (a, b):
            each.stdin.close()
    assert (a.returncode, b.returncode) == (0, 0)
    with closing(Database(tmp_path / "compass.db")) as made:
        assert made.read(supplies.versions).keys() == {"a", "b"}


async def test_two_threads_can_make_two_databases_at_once(tmp_path):
    made = []

    async def make(name):
        async with open_store(tmp_path / name) as store:
            made.append(await store.read(migrate.is_current))

    async with trio.open_nursery() as nursery:
        for name in "abcd":
            nursery.start_soon(make, name)
    assert made == [True] * 4


async def test_a_failed_write_is_undone_and_spares_its_group(store):
    def add_then_fail(db):
        tokens.add_tenant(db, "bad")
        raise KeyError

    async def fail():
        with pytest.raises(KeyError):
            await store.write(add_then_fail)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.write, tokens.add_tenant, "a")
        nursery.start_soon(fail)
        nursery.start_soon(store.write, tokens.add_tenant, "b")
    assert (await store.read(supplies.versions)).keys() == {"a", "b"}


async def test_a_closed_store_is_unavailable(database):
    async with open_store(database) as store:
        pass
    for use in (store.read, store.write):
        with refused("UNAVAILABLE"):
            await use(supplies.versions)


async def test_a_runner_id_belongs_to_one_tenant(store):
    await store.write(tokens.create, "t1", tokens.Identity("a", runner_id="r"))
    with refused("FAILED_PRECONDITION", "another tenant's"):
        await store.write(tokens.create, "t2", tokens.Identity("b", runner_id="r"))


@pytest.mark.parametrize("value", ["a\0b", "\1\1\0\1\2\1", "é😀%s\\'"])
async def test_any_text_is_stored_and_found_as_it_is(store, value):
    await store.write(tokens.add_tenant, value)
    await store.write(supplies.set_secret, value, "NAME", value)
    assert (await store.read(supplies.read_secrets, value)).secrets == {"NAME": value}
    with refused("NOT_FOUND"):
        await store.write(tokens.revoke, value)


async def test_a_number_may_need_64_bits(store):
    await store.write(tokens.add_tenant, "a")
    assert (await store.read(supplies.config, "a", 2**63 - 1)).version == 0
