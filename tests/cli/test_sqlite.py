"""What the commands say when SQLite or its file cannot be used."""

import os
import sqlite3

import pytest

from compass_runner.store.database import Database

RUN = ("run", "--agent", "shell", "-p", "true")


@pytest.mark.parametrize("command", [("doctor", "--agent", "shell"), RUN, ("serve",)])
def test_an_old_sqlite_is_named_with_the_fix(here, tmp_path, monkeypatch, command):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    said = "".join(here(*command, code=1))
    assert all(part in said for part in ("SQLite 3.34.1", "3.35 or later", "serve --db"))
    assert not (tmp_path / "state/compass.db").exists()


def test_the_oldest_sqlite_is_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 0))
    Database(tmp_path / "db").close()
    assert (tmp_path / "db").stat().st_size


def test_a_database_that_was_emptied_is_called_damaged(here, tmp_path):
    here(*RUN)
    os.truncate(database := tmp_path / "state/compass.db", 0)
    (plan := tmp_path / "plan.md").write_text("- one\n  run: `true`\n")
    for command in (
        ("run", "--continue", plan),
        ("plan", "list"),
        ("token", "list"),
        ("doctor", "--agent", "shell"),
    ):
        assert f"{database} is damaged" in "".join(here(*command, code=1))
        assert database.stat().st_size == 0
