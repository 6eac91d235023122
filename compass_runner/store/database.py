"""Connections and transactions, and all that differs between the databases. Everything blocks."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy import URL, Connection, Table, event, exc, func, select
from sqlalchemy.dialects import postgresql, sqlite

from ..protocol.errors import Code, CompassError
from . import migrate

T = TypeVar("T")
READERS = 4
_BUSY_TIMEOUT = 30


def insert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that can take ON CONFLICT."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def exclusive(db: Connection, name: str) -> None:
    """Wait for other transactions that have asked for this name. SQLite runs only one anyway."""
    if db.dialect.name == "postgresql":
        db.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"compass.{name}"))))


def _parse(url: str | Path) -> URL:
    if isinstance(url, Path):
        return URL.create("sqlite", database=str(url))
    try:
        parsed = sqlalchemy.make_url(url)
    except (exc.ArgumentError, ValueError):
        parsed = None
    if parsed and parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed
    raise CompassError(Code.INVALID_ARGUMENT, "the database URL must be sqlite:///PATH")


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would not begin for a SELECT or for DDL.
    connection.execute("PRAGMA synchronous = FULL")


class Database:
    def __init__(self, url: str | Path) -> None:
        parsed = _parse(url)
        self.name = parsed.database
        path = Path(str(parsed.database))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its other files this one's mode. An existing one is left unopened,
            # since closing it would drop the locks of this process's other connections.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            pass
        except OSError as error:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"cannot make the database {path}: {error}"
            ) from None
        self._engine = sqlalchemy.create_engine(
            parsed,
            pool_size=READERS + 1,
            hide_parameters=True,  # They may be secrets.
            connect_args={"timeout": _BUSY_TIMEOUT, "check_same_thread": False},
        )
        event.listen(self._engine, "connect", _set_up_sqlite)
        try:
            if not self.read(migrate.is_current):
                self.read(_use_wal)
                self.write(migrate.upgrade)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    def read(self, query: Callable[[Connection], T]) -> T:
        with self._connect() as db:
            return query(db)

    def write(self, query: Callable[[Connection], T]) -> tuple[T, set[str]]:
        """The query's result, and the topics it announced."""
        with self._connect() as db:
            topics: set[str] = set()
            db.info["topics"] = topics
            # SQLite ignores FOR UPDATE. Taking the write lock first gives the same order.
            db.exec_driver_sql("BEGIN IMMEDIATE")
            result = query(db)
            db.commit()
            return result, topics

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as db:
                yield db
        except (exc.IntegrityError, exc.ProgrammingError):
            raise
        except exc.DBAPIError as error:
            reason = str(error.orig).strip()
            if getattr(error.orig, "sqlite_errorname", None) in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                reason += "; restore it from a backup, or move it aside to start afresh"
            raise CompassError(Code.UNAVAILABLE, f"the database {self.name}: {reason}") from None


def _use_wal(db: Connection) -> Any:
    # This pragma ignores the busy timeout, and two processes may make one database at once.
    for _ in range(_BUSY_TIMEOUT * 100):
        try:
            return db.exec_driver_sql("PRAGMA journal_mode = WAL").scalar()
        except exc.OperationalError as error:
            if "locked" not in str(error.orig):
                raise
            time.sleep(0.01)
    raise CompassError(Code.UNAVAILABLE, "the database stays locked by another process")
