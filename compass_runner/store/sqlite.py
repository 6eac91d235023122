"""The `Backend` for SQLite. Every call here blocks."""

import sqlite3
import time
from collections.abc import Collection
from pathlib import Path

import sqlalchemy
from sqlalchemy import URL, Connection, event, exc

from ..protocol.errors import Code, CompassError
from . import sqlite_file

_BUSY_TIMEOUT = 30
_OUR_MISTAKES = (sqlite3.IntegrityError, sqlite3.ProgrammingError)
_FIXES = {
    "SQLITE_CANTOPEN": "; check its permissions, or if too many files are open, raise `ulimit -n`",
    "SQLITE_FULL": "; free some space",
}


def _set_up(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would not begin for a SELECT or for DDL.
    connection.execute("PRAGMA synchronous = FULL")
    # A savepoint keeps a copy of each page that changes. A temporary file makes that slow.
    connection.execute("PRAGMA temp_store = MEMORY")


class Sqlite:
    # SQLite ignores FOR UPDATE. Taking the write lock first gives the same order.
    begin = "BEGIN IMMEDIATE"

    def __init__(self, url: URL, connections: int) -> None:
        self.name = str(url.database)
        self._path = path = Path(self.name)
        sqlite_file.check_version()
        sqlite_file.check_whole(path)
        try:
            sqlite_file.create(path)
        except OSError as error:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"cannot make the database {path}: {error}"
            ) from None
        self.engine = sqlalchemy.create_engine(
            url,
            pool_size=connections,
            hide_parameters=True,  # They may be secrets.
            connect_args={"timeout": _BUSY_TIMEOUT, "check_same_thread": False},
        )
        event.listen(self.engine, "connect", _set_up)

    def prepare(self, db: Connection) -> None:
        # This pragma ignores the busy timeout, and two processes may make one database at once.
        for _ in range(_BUSY_TIMEOUT * 100):
            try:
                db.exec_driver_sql("PRAGMA journal_mode = WAL").scalar()
                return
            except exc.OperationalError as error:
                if "locked" not in str(error.orig):
                    raise
                time.sleep(0.01)
        raise CompassError(Code.UNAVAILABLE, "the database stays locked by another process")

    def ready(self) -> None:
        sqlite_file.mark_made(self._path)

    def publish(self, db: Connection, topics: Collection[str]) -> None:
        """Do nothing. SQLite cannot notify another process, so its watchers poll."""

    def explain(self, error: BaseException) -> CompassError | None:
        if not isinstance(error, sqlite3.Error) or isinstance(error, _OUR_MISTAKES):
            return None
        reason = str(error).strip()
        if sqlite_file.is_damage(error):
            return sqlite_file.damaged(self._path, reason)
        reason += _FIXES.get(getattr(error, "sqlite_errorname", ""), "")
        return CompassError(Code.UNAVAILABLE, f"the database {self.name}: {reason}")
