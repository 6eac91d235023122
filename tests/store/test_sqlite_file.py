"""A SQLite file that was cut short is told from a new one, and is left as it is."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from compass_runner.store import sqlite_file, supplies, tokens
from compass_runner.store.database import Database

from .support import refused

KILLED = """
import os, pathlib, sys
from compass_runner.store import database, migrate, sqlite, tokens
def die(*_):
    os._exit(9)
{before}
made = database.Database(pathlib.Path(sys.argv[1]))
made.write(lambda db: tokens.add_tenant(db, "last"))
die()
"""


def run_and_kill(path, before=""):
    done = subprocess.run([sys.executable, "-c", KILLED.format(before=before), path])
    assert done.returncode == 9


def tenants(path):
    with closing(Database(path)) as database:
        return set(database.read(supplies.versions))


def contents(folder):
    """Every file but the log's index, which any reader rebuilds."""
    return {each: each.read_bytes() for each in folder.iterdir() if "-shm" not in each.name}


@pytest.fixture
def path(tmp_path):
    """Where the database is in a state folder that a server has used."""
    (tmp_path / "client.token").touch()
    return tmp_path / "compass.db"


@pytest.mark.parametrize("log", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [0, 1, 99, 512, 4096, 50_000, -4096, -512, -1])
def test_a_file_that_is_cut_short_is_refused_untouched(path, size, log):
    with closing(Database(path)) as database:
        database.write(lambda db: tokens.add_tenant(db, "first"))
    if log:
        run_and_kill(path)
    whole = path.read_bytes()
    os.truncate(path, size % len(whole))
    before = contents(path.parent)
    try:
        found = tenants(path)
    except Exception:
        assert contents(path.parent) == before
        with refused("UNAVAILABLE", "compass.db is damaged.*backup.*move it aside"):
            raise
    else:  # Only a log can make up for the loss.
        assert log and found == {"first", "last"}
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_young_database_is_whole_only_with_its_log(path):
    run_and_kill(path)
    sqlite_file.check_whole(path)
    os.truncate(f"{path}-wal", 0)
    with refused("UNAVAILABLE", "damaged.*no tables"):
        Database(path)


def test_moving_it_aside_starts_afresh(path):
    path.touch()
    with refused("UNAVAILABLE", "damaged"):
        Database(path)
    path.rename(path.with_name("old"))
    assert tenants(path) == set()


@pytest.mark.parametrize("name", ["unused/compass.db", "own.db"])
def test_an_empty_file_that_was_never_used_is_a_new_database(path, name):
    (empty := path.parent / name).parent.mkdir(exist_ok=True)
    empty.touch()
    assert tenants(empty) == set()


@pytest.mark.slow
@pytest.mark.parametrize("at", ["sqlite.Sqlite.prepare", "migrate.upgrade", "sqlite.Sqlite.ready"])
def test_a_process_that_is_killed_while_it_makes_one_does_no_damage(path, at):
    run_and_kill(path, f"{at} = die")
    assert tenants(path) == set()
    os.truncate(path, 0)
    with refused("UNAVAILABLE", "damaged"):
        Database(path)


def test_looking_keeps_the_locks_of_an_open_database(path):
    read = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM tenants')"
    with closing(Database(path)):
        sqlite_file.check_whole(path)
        # A process that took itself for the last one would remove the log as it ended.
        subprocess.run([sys.executable, "-c", read, path], check=True)
        assert os.path.exists(f"{path}-wal")
