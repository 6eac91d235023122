"""Real `compass-runner` processes that share one state folder.

A conftest imports the `processes` fixture. Everything here blocks, which does no harm in an async
test as long as nothing that it waits for runs on that test's event loop.
"""

import itertools
import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trio

from compass_runner.client import open_client

from .forking import PROGRAM, Process
from .waiting import eventually

PATIENCE = 60
_READ_AT_START = re.compile("PYTHON|LC_|LANG")
_LOG_NUMBERS = itertools.count()


def until(look, seconds=30):
    """`eventually`, for a sync test."""
    return trio.run(eventually, look, seconds)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Child(Process):
    """A process whose stdout is a text pipe and whose stderr goes to a file."""

    def __init__(self, argv, log, **options):
        self.log = log
        with log.open("wb") as stderr:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
            super().__init__(argv, encoding="utf-8", start_new_session=True, **defaults | options)

    @property
    def errors(self):
        """Its stderr so far."""
        return self.log.read_text(errors="replace")

    @errors.setter
    def errors(self, policy):
        """Popen stores its decoding policy under this name, but its streams keep their own."""

    def line(self):
        line = self.stdout.readline()
        assert line, f"it exited with {self.wait(PATIENCE)}: {self.errors}"
        return line.removesuffix("\n")

    def end(self, how=signal.SIGINT):
        """Signal it, and return its exit code."""
        self.send_signal(how)
        return self.wait(PATIENCE)


class Processes:
    """Keyword arguments go to `subprocess`, but `env` adds to the environment.

    `run` works on the current folder, so that is `cwd`, an empty one, and never this checkout.
    """

    def __init__(self, folder, program=PROGRAM):
        self._program = program
        self.folder = folder
        self.state_dir = folder / "state"
        self.cwd = folder / "cwd"
        self.cwd.mkdir(parents=True, exist_ok=True)
        self._children = []

    def _environment(self, extra):
        ours = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("COMPASS_") or name.upper().endswith("_PROXY"))
            and name != "PYTHONDONTWRITEBYTECODE"  # Or each process would compile the package.
        }
        # The code under test is the tree that holds this file, which may be a copy.
        path = [str(Path(__file__).parents[1]), *filter(None, [ours.get("PYTHONPATH")])]
        return {
            **ours,
            "COMPASS_STATE_DIR": str(self.state_dir),
            "GIT_CEILING_DIRECTORIES": str(self.folder),
            "PYTHONPATH": os.pathsep.join(path),
            **(extra or {}),
        }

    def _options(self, env=None, **options):
        """Fork, unless this is a benchmark, or the test is about how Python starts."""
        is_special = "preexec_fn" in options or any(map(_READ_AT_START.match, env or ()))
        fork = self._program == PROGRAM and "PYTEST_CURRENT_TEST" in os.environ and not is_special
        return {"cwd": self.cwd, "env": self._environment(env), "fork": fork, **options}

    def spawn(self, *args, **options):
        log = self.folder / f"stderr-{next(_LOG_NUMBERS)}.log"
        child = Child([*self._program, *args], log, **self._options(**options))
        self._children.append(child)
        return child

    def run(self, *args, code=0, input="", **options):
        """Run a command to its end and check its exit code. Returns the `CompletedProcess`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*self._program, *args]
        with Process(argv, encoding="utf-8", **pipes, **self._options(**options)) as process:
            try:
                printed = process.communicate(input, PATIENCE)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(argv, process.returncode, *printed)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def serve(self, *args, listen="127.0.0.1:0", **options):
        """A server that is ready, with its `url`."""
        server = self.spawn("serve", "--listen", listen, *args, **options)
        server.url = server.line()
        return server

    def connect(self, *args, **options):
        """A runner. It may not have enrolled yet: `until(lambda: "enrolled" in runner.errors)`."""
        return self.spawn("connect", "-v", *args, **options)

    def ask(self, request):
        """Await `request(client)` on the folder's server, from a sync test. It costs no process."""

        async def main():
            with trio.fail_after(PATIENCE):
                async with open_client(state_dir=self.state_dir) as client:
                    return await request(client)

        return trio.run(main)

    def close(self):
        """The newest first, and gently, so that runners end their agents while a server listens."""
        for child in reversed(self._children):
            with child:
                child.send_signal(signal.SIGCONT)
                child.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(20)
                child.kill()


@contextmanager
def open_processes(folder):
    processes = Processes(folder)
    try:
        yield processes
    finally:
        processes.close()


@pytest.fixture
def processes(tmp_path):
    with open_processes(tmp_path) as processes:
        yield processes
