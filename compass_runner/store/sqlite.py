"""The `Backend` for SQLite. Every call here blocks."""

import os
import sqlite3
import time
from collections.abc import Collection
from pathlib import Path

import sqlalchemy
from sqlalchemy import URL, Connection, event, exc

from ..protocol.errors import Code, CompassError

_BUSY_TIMEOUT = 30
_OUR_MISTAKES = (sqlite3.IntegrityError, sqlite3.ProgrammingError)


def _set_up(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would not begin for a SELECT or for DDL.
    connection.execute("PRAGMA synchronous = FULL")
    # A savepoint keeps a copy of each page that changes. A temporary file makes that slow.
    connection.execute("PRAGMA temp_store = MEMORY")


class Sqlite:
    # SQLite ignores FOR UPDATE. Taking the write lock first gives the same order.
    begin = "BEGIN IMMEDIATE"
    remote = False

    def __init__(self, url: URL, connections: int) -> None:
        self.name = str(url.database)
        path = Path(self.name)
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

    def publish(self, db: Connection, topics: Collection[str]) -> None:
        """Do nothing. SQLite cannot notify another process, so its watchers poll."""

    def explain(self, error: BaseException) -> CompassError | None:
        if not isinstance(error, sqlite3.Error) or isinstance(error, _OUR_MISTAKES):
            return None
        reason = str(error).strip()
        kind = getattr(error, "sqlite_errorname", None)
        if kind == "SQLITE_CANTOPEN":  # SQLite does not pass on the system's reason.
            reason += "; check its permissions, or if too many files are open, raise `ulimit -n`"
        if kind in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            reason += "; restore it from a backup, or move it aside to start afresh"
        return CompassError(Code.UNAVAILABLE, f"the database {self.name}: {reason}")
