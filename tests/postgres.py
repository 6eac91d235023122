"""A real PostgreSQL on loopback, started on first use and shared by the tests of one process.

Import the fixtures `postgres` (the server) and `postgres_url` (a new database on it).
"""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from compass_runner.store.database import Database

# PostgreSQL refuses to run as root.
_AS = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.getuid() == 0 else {}
_SETTINGS = """
listen_addresses = '127.0.0.1'
port = {port}
unix_socket_directories = ''
max_connections = 200
shared_buffers = 32MB
fsync = off
deadlock_timeout = 100ms
"""


class Postgres:
    """Every method blocks; call the slow ones through `trio.to_thread.run_sync`."""

    def __init__(self, programs):
        self._programs = programs
        self._names = (f"test{n}" for n in itertools.count())
        # Not under pytest's own folder, which no other user may enter.
        self._folder = Path(tempfile.mkdtemp(prefix="compass-postgres-"))
        self._data = self._folder / "data"
        self.password = secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        if _AS:
            shutil.chown(self._folder, "postgres")
        # It acts when its stdin closes, so even a pytest that is killed leaves nothing behind.
        script = 'read _; "$1" stop --silent --mode=immediate --pgdata="$2/data"; rm -rf "$2"'
        self._janitor = subprocess.Popen(
            ["sh", "-c", script, "sh", programs / "pg_ctl", self._folder],
            cwd="/",
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            **_AS,
        )

    def create(self):
        (self._folder / "password").write_text(self.password)
        if _AS:
            shutil.chown(self._folder / "password", "postgres")
        options = "--no-sync --username=compass --auth=scram-sha-256 --pwfile=password"
        self._run("initdb", *options.split(), "--encoding=UTF8", "--locale=C")
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(_SETTINGS.format(port=self.port))
        self.start()
        self.sql("CREATE DATABASE migrated")
        Database(self.url("migrated")).close()

    def destroy(self):
        self._janitor.communicate(timeout=90)

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata", self._data, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, timeout=90, **_AS)
        log = self._folder / "log"
        assert done.returncode == 0, (done.stderr, log.exists() and log.read_text()[-2000:])

    @property
    def running(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--log=log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash."""
        if self.running:
            self._run("pg_ctl", "stop", f"--mode={mode}")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @contextmanager
    def frozen(self, backend_pid):
        """One connection stays open and answers nothing."""
        os.kill(backend_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(backend_pid, signal.SIGCONT)

    def url(self, name):
        return f"postgresql://compass:{self.password}@127.0.0.1:{self.port}/{name}"

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, request, options="TEMPLATE migrated"):
        """The URL of a database that lasts as long as the test."""
        name = next(self._names)
        self.sql(f"CREATE DATABASE {name} {options}")

        def drop():
            self.start()  # The test may have left it stopped.
            self.sql(f"DROP DATABASE {name} WITH (FORCE)")

        request.addfinalizer(drop)
        return self.url(name)


_POOLER = """
[databases]
* = host=127.0.0.1 port={upstream}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
"""


@contextmanager
def pgbouncer(server, url, *settings):
    """Give the URL of the same database through a PgBouncer on loopback, with these settings."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        _missing("PgBouncer is not installed: apt-get install pgbouncer")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="compass-pgbouncer-") as folder:
        if _AS:
            shutil.chown(folder, "postgres")
        config = _POOLER.format(upstream=server.port, port=port) + "\n".join(settings)
        Path(folder, "config").write_text(
            f"{config}\nlog_connections = 0\nlog_disconnections = 0\n"
        )
        Path(folder, "users").write_text(f'"compass" "{server.password}"\n')
        command = [program, "config"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, **_AS) as pooler:
            try:
                assert any(b"process up" in line for line in pooler.stderr)
                yield url.replace(f":{server.port}/", f":{port}/")
            finally:
                pooler.kill()


def _missing(message):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


_SHARED = pytest.StashKey[Postgres]()


def _shared(config):
    # A session fixture would be made once for each module that imports it.
    if _SHARED not in config.stash:
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not found:
            _missing("PostgreSQL is not installed: apt-get install postgresql")
        server = Postgres(found[-1].parent)
        config.add_cleanup(server.destroy)
        server.create()
        config.stash[_SHARED] = server
    return config.stash[_SHARED]


def new_database(request):
    return _shared(request.config).new_database(request)


@pytest.fixture
def postgres(request):
    return _shared(request.config)


@pytest.fixture
def postgres_url(request):
    return new_database(request)
