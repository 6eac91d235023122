"""The `Backend` for PostgreSQL. Every call here blocks, and every wait has a deadline."""

import json
import secrets
import time
from collections.abc import Collection
from typing import Any, TypeVar

import psycopg
import sqlalchemy
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import Dumper, Loader
from sqlalchemy import URL, Connection, exc, text

from ..protocol.errors import Code, CompassError
from .failures import Conflict, Outage

T = TypeVar("T")

# These timeouts are in seconds, and each is longer than the last. So a frozen server loses its
# locks before others give up waiting, and a slow statement is cancelled before it is disconnected.
SILENCE = 10.0
STATEMENT = 15.0
ANSWER = 20.0

CHANNEL = "compass"
_MAX_PAYLOAD = 7999
_NOTIFY = text(f"SELECT pg_notify('{CHANNEL}', :payload)")
_OLDEST = 14  # This version added idle_session_timeout.
_POOLER_ROUNDS = 3  # A busy pool may give each connection its last session again by chance.
_DEFAULTS = {"connect_timeout": "5", "fallback_application_name": "compass-runner"}
_DURABLE = """
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""


class _TextDumper(Dumper):
    """PostgreSQL's text cannot hold NUL. It is stored as bytes 1 1, and byte 1 as 1 2."""

    def dump(self, obj: str) -> bytes:
        return obj.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode()


class Driver(psycopg.Connection[Any]):
    """A connection that times out if the database is frozen or cut off, which libpq never does."""

    answer_timeout = ANSWER

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._with_deadline(gen), *args, **kwargs)

    def _with_deadline(self, steps: PQGen[T]) -> PQGen[T]:
        # psycopg resumes this ten times a second, whether or not the socket is ready.
        deadline = time.monotonic() + self.answer_timeout
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as stop:
            result: T = stop.value
            return result
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer in {self.answer_timeout:g} s")


def first_line(error: BaseException) -> str:
    """Return an error's first line. The others may quote a row, and so a secret."""
    return " ".join(str(error).strip().partition("\n")[0].split())


class Postgres:
    # The queries' row locks are written for this level, whatever the database's default is.
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

    def __init__(self, url: URL, connections: int) -> None:
        url = url.set(drivername="postgresql+psycopg")
        self.name = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        ).render_as_string()
        # Tells our own notifications from other servers'.
        self.origin = secrets.token_hex(8)
        try:
            self.engine = sqlalchemy.create_engine(
                url,
                creator=self.connect,
                pool_size=connections,
                paramstyle="format",  # `Prepared` passes parameters by position.
                pool_pre_ping=True,  # A connection from before a restart must cost no request.
                hide_parameters=True,  # They may be secrets.
                use_native_hstore=False,
            )
        except exc.ArgumentError:
            raise CompassError(
                Code.INVALID_ARGUMENT, f"the database {self.name}: its hosts and ports do not match"
            ) from None
        self._parameters = _DEFAULTS | dict(self.engine.dialect.create_connect_args(url)[1])
        self._parameters["client_encoding"] = "utf8"
        try:
            self._require_own_sessions()
        except psycopg.Error as error:
            raise self.explain(error) or error from None

    def _require_own_sessions(self) -> None:
        """Refuse a pooler that lends a session for only a transaction at a time.

        Behind one, LISTEN hears nothing, and two servers can both get the leader's lock. It does
        not say so, but two connections that take turns then share a session or change theirs.
        """
        with self.connect() as one, self.connect() as other:
            sessions = {
                (each, each.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])
                for each in (one, other, other, one) * _POOLER_ROUNDS
            }
        if len(sessions) != 2 or len({pid for _, pid in sessions}) != 2:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"the database {self.name} is behind a pooler that shares sessions between"
                " connections, which would let two servers lead; connect directly, or through"
                " session pooling (in PgBouncer, `pool_mode = session`)",
            )

    def connect(self) -> Driver:
        """Open a connection. Outside an explicit BEGIN, each statement is its own transaction."""
        parameters: dict[str, Any] = self._parameters
        try:
            connection = Driver.connect(autocommit=True, **parameters)
        except (psycopg.ProgrammingError, UnicodeError) as error:
            problem = f"the URL of the database {self.name}: {first_line(error)}"
            raise CompassError(Code.INVALID_ARGUMENT, problem) from None
        try:
            connection.adapters.register_dumper(str, _TextDumper)
            connection.adapters.register_loader("text", _TextLoader)
            connection.execute(
                f"SET statement_timeout = {STATEMENT * 1000:.0f};"
                f"SET idle_in_transaction_session_timeout = {SILENCE * 1000:.0f};"
                f"{_DURABLE}"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def prepare(self, db: Connection) -> None:
        if (db.dialect.server_version_info or ()) < (_OLDEST,):
            problem = f"needs PostgreSQL {_OLDEST} or later; upgrade it"
        elif db.scalar(text("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
            problem = "cannot hold all text; make one with `createdb -E UTF8 -T template0`"
        else:
            return
        raise CompassError(Code.FAILED_PRECONDITION, f"the database {self.name} {problem}")

    def ready(self) -> None:
        pass

    def publish(self, db: Connection, topics: Collection[str]) -> None:
        """Notify other servers at the commit. Too many topics are sent as null, which means all."""
        payload = json.dumps([self.origin, list(topics)])
        if len(payload) > _MAX_PAYLOAD:
            payload = json.dumps([self.origin, None])
        db.execute(_NOTIFY, {"payload": payload})

    def explain(self, error: BaseException) -> CompassError | None:
        if not isinstance(error, psycopg.Error):
            return None
        message = f"the database {self.name}: {first_line(error)}"
        state = error.sqlstate or ""
        # These are a serialization failure, a deadlock, and a race to insert the same new row.
        if state in ("40001", "40P01", "23505"):
            return Conflict(Code.UNAVAILABLE, message)
        if state in ("42501", "3F000"):  # We lack a privilege, or a schema to create tables in.
            return CompassError(Code.FAILED_PRECONDITION, f"{message}; connect as its owner")
        if isinstance(error, psycopg.DataError) or state.startswith("54"):  # A limit was passed.
            return CompassError(Code.INVALID_ARGUMENT, f"cannot store that: {first_line(error)}")
        if isinstance(error, psycopg.IntegrityError | psycopg.ProgrammingError):
            return None
        return Outage(Code.UNAVAILABLE, message)
