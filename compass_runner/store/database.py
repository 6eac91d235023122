"""Makes connections and transactions work alike on both databases. Every call here blocks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import outcome
import sqlalchemy
from sqlalchemy import URL, Connection, Engine, Table, exc, func, select
from sqlalchemy.dialects import sqlite

from ..protocol.errors import Code, CompassError
from . import migrate
from .changes import News
from .failures import Outage
from .sqlite import Sqlite

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

T = TypeVar("T")
READERS = 4


def insert(db: Connection, table: Table) -> "sqlite.Insert | postgresql.Insert":
    """Return an INSERT that can take ON CONFLICT."""
    if db.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql  # It is slow to import.

    return postgresql.insert(table)


def exclusive(db: Connection, name: str) -> None:
    """Wait for other transactions that have asked for this name. SQLite runs only one anyway."""
    if db.dialect.name == "postgresql":
        db.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"compass.{name}"))))


class Backend(Protocol):
    """All that differs between the databases."""

    engine: Engine
    # This is shown in messages, so it has no password.
    name: str
    # The statement that begins a write.
    begin: str

    def prepare(self, db: Connection) -> None:
        """Check or set up the database before a migration, outside its transaction."""

    def ready(self) -> None:
        """Note that the database has today's schema."""

    def publish(self, db: Connection, topics: Collection[str]) -> None:
        """Have the commit tell other processes."""

    def explain(self, error: BaseException) -> CompassError | None:
        """Translate an error of the driver. Return None for any other, or for a bug in a query."""


def _parse(url: str) -> URL | None:
    try:
        return sqlalchemy.make_url(url)
    except (exc.ArgumentError, ValueError):
        return None


def _backend(url: str | Path) -> Backend:
    parsed = URL.create("sqlite", database=str(url)) if isinstance(url, Path) else _parse(url)
    if parsed and parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return Sqlite(parsed, READERS + 1)
    if not parsed or parsed.drivername not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise CompassError(
            Code.INVALID_ARGUMENT,
            "the database URL must be sqlite:///PATH or postgresql://USER@HOST:PORT/NAME",
        )
    if str(url).count("@") > 1:  # The rest of a password would be taken for the host, and shown.
        raise CompassError(
            Code.INVALID_ARGUMENT, "in the database URL, write an @ in a name or password as %40"
        )
    try:
        from .postgres import Postgres
    except ImportError as error:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"PostgreSQL needs psycopg ({str(error).splitlines()[0]});"
            " install it with `pip install 'compass-runner[postgres]'`",
        ) from None
    return Postgres(parsed, READERS + 1)


class Database:
    """A database at today's schema. Any thread may use it. Driver errors become `CompassError`."""

    def __init__(self, url: str | Path) -> None:
        self.backend = _backend(url)
        try:
            if not self.read(migrate.is_current):
                self.read(self.backend.prepare)
                self.write(migrate.upgrade)
            self.backend.ready()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.backend.engine.dispose()

    def read(self, query: Callable[[Connection], T]) -> T:
        with self._connect() as db:
            return query(db)

    def write(self, query: Callable[[Connection], T]) -> tuple[T, News]:
        """Run the query as one transaction. Return its result and the topics that it announced.

        Raises `Outage` if it is not known whether the commit took effect.
        """
        with self._connect() as db:
            topics: News = {}
            db.info["topics"] = topics
            driver = db.connection.dbapi_connection
            assert driver is not None
            driver.cursor().execute(self.backend.begin)
            result = query(db)
            if topics:
                self.backend.publish(db, topics)
            try:
                driver.commit()
            except Exception as error:
                if (known := self._explain(error)) is None:
                    raise
                db.invalidate()
                doubt = f"{known.message}; the change may or may not have been stored"
                raise Outage(Code.UNAVAILABLE, doubt) from None
            return result, topics

    def write_group(
        self, queries: Sequence[Callable[[Connection], Any]]
    ) -> tuple[list["outcome.Outcome[Any]"], News]:
        """Commit the queries together, and return each outcome. One that raises leaves nothing.

        Raises, and stores nothing, if the failure is the database's and not one query's.
        """
        if len(queries) > 1:
            return self.write(partial(self._run_group, queries))
        value, topics = self.write(queries[0])
        return [outcome.Value(value)], topics

    def _run_group(
        self, queries: Sequence[Callable[[Connection], Any]], db: Connection
    ) -> list["outcome.Outcome[Any]"]:
        """Refusals are rare, so the queries get a savepoint each only after one has raised."""
        if not db.in_transaction():
            db.begin()  # This sends nothing. Without it, SQLAlchemy rolls back after a bad value.
        execute = db.connection.cursor().execute
        execute("SAVEPOINT whole")
        try:
            return [outcome.Value(query(db)) for query in queries]
        except Exception as error:
            self._as_refusal(error)
        execute("ROLLBACK TO whole")
        topics: News = db.info["topics"]
        topics.clear()
        results: list[outcome.Outcome[Any]] = []
        for query in queries:
            announced = dict(topics)
            execute("SAVEPOINT one")
            try:
                results.append(outcome.Value(query(db)))
            except Exception as error:
                results.append(outcome.Error(self._as_refusal(error)))
                execute("ROLLBACK TO one")
                topics.clear()
                topics.update(announced)
            execute("RELEASE one")
        return results

    def _as_refusal(self, error: Exception) -> Exception:
        """Return what a query's caller is to see, or raise `error` if the transaction is lost."""
        known = self._explain(error)
        if known is not None and known.code == Code.UNAVAILABLE:
            raise error
        return known or error

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            with self.backend.engine.connect() as db:  # Leaving it rolls back.
                try:
                    yield db
                except db.dialect.loaded_dbapi.Error:
                    db.invalidate()  # It came straight from the driver, unseen by the pool.
                    raise
        except Exception as error:
            if (known := self._explain(error)) is None:
                raise
            raise known from None

    def _explain(self, error: Exception) -> CompassError | None:
        wrapped = error.orig if isinstance(error, exc.DBAPIError) else None
        return self.backend.explain(wrapped or error)
