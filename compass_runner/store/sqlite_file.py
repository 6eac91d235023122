"""Checks the SQLite library and a database's file before the file is opened for writing.

SQLite takes a file that was cut to nothing for a new database, and deletes its write-ahead log. It
reads other missing bytes as zeros, and a checkpoint then fills the gap for good. So we look first.

A database also has no tables while it is being made, or if its maker was killed. To tell that from
damage, a marker file is made before the database, and removed once the tables are committed.

Every call here blocks. None opens an existing database other than through SQLite, since closing it
would drop the locks of this process's other connections.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from ..protocol.errors import Code, CompassError

_OLDEST = (3, 35)  # This version added RETURNING.
_SMALLEST_PAGE = 512
# A server writes this beside its default database, and only after it has made the tables.
DEFAULT_NAME, _SIGN_OF_USE = "compass.db", "client.token"


def check_version() -> str:
    """Return the version of Python's SQLite. Raises `FAILED_PRECONDITION` if it is too old."""
    if sqlite3.sqlite_version_info < _OLDEST:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"this Python has SQLite {sqlite3.sqlite_version}, and the database needs"
            f" {_OLDEST[0]}.{_OLDEST[1]} or later; install compass-runner with a Python that brings"
            " its own, such as uv's or conda-forge's, or use PostgreSQL with `serve --db`."
            " `connect` needs no database",
        )
    return sqlite3.sqlite_version


def damaged(path: Path, reason: object) -> CompassError:
    """Return the error for a damaged database."""
    return CompassError(
        Code.UNAVAILABLE,
        f"the database {path} is damaged ({reason}); restore it from a backup, or move it aside,"
        " with any -wal and -shm file, to start afresh. Work that has landed is still in git",
    )


def is_damage(error: BaseException) -> bool:
    """Return whether SQLite raised this error because of what is in the file."""
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT"))


def create(path: Path) -> None:
    """Make an empty, private file unless there is one. Call `mark_made` once it has its tables."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        # SQLite gives its other files the mode of the database.
        for each in (_beside(path, "new"), path):
            with suppress(FileExistsError):
                os.close(os.open(each, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def mark_made(path: Path) -> None:
    """Record that the tables are committed, so that from now on their absence is damage."""
    with suppress(OSError):  # As a rule there is no marker.
        _beside(path, "new").unlink()


def check_whole(path: Path) -> None:
    """Raise `UNAVAILABLE` if the file has been cut short. The database is not changed.

    For a sound file this reads only the schema, however large the file is.
    """
    # The order matters. If the file is there and then the marker is not, it had tables by then.
    if not os.path.isfile(path) or os.path.exists(_beside(path, "new")):
        return
    used = path.name == DEFAULT_NAME and os.path.exists(path.with_name(_SIGN_OF_USE))
    if (size := _size(path)) < _SMALLEST_PAGE:
        # A user may supply an empty file, and another process may have just begun to fill it.
        if (size or used or _size(_beside(path, "wal"))) and _size(path) == size:
            raise damaged(path, f"it has been used, and is now {size} bytes long")
    elif _problem(path, used, with_log=False):
        # What the file lacks may be in the log, or may have been moved from there just now.
        with_log = _size(_beside(path, "wal")) > 0
        if problem := _problem(path, used, with_log=with_log):
            raise damaged(path, problem)


def _problem(path: Path, used: bool, *, with_log: bool) -> str | None:
    """Say what is wrong with the file alone, which is quick, or with the file and its log."""
    uri = f"{path.absolute().as_uri()}?{'mode=ro' if with_log else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as db:
            if used and not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                return "it has been used, and now has no tables"
            if with_log:
                whole = db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
            else:
                sizes = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                whole = db.execute(sizes).fetchall()[0][0] <= _size(path)
            return None if whole else "a part of it is missing"
    except sqlite3.Error as error:  # Opening it for use will report any other error.
        return str(error) if is_damage(error) else None


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{os.path.realpath(path)}-{suffix}")  # SQLite too follows links.


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
