"""Starts `compass-runner` as a fork of a process that has already imported it.

Imports are most of a short command's time, and the tests run thousands of commands. A fork is a
real process with its own session, streams, folder and environment. It differs only in how Python
starts and exits, which the tests of installing, of the manual and of imports cover.
"""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import DupFd
from pathlib import Path

PROGRAM = (sys.executable, "-m", "compass_runner")
# The mutation check shares this fork server, and needs Hypothesis to be imported in it.
_PRELOADED = """
    hypothesis pytest sqlalchemy.dialects.sqlite tests.forking
    compass_runner.cli.commands.run compass_runner.cli.commands.plan
    compass_runner.cli.commands.connect compass_runner.cli.local_runner
"""
_forks = multiprocessing.get_context("forkserver")
# Starting a fork polls all the others, and only one thread may read a fork's exit code.
_POLLING = threading.Lock()


class _Descriptor(int):
    """A file descriptor that is sent to the fork along with its arguments."""

    def __reduce__(self):
        return _detach, (DupFd(int(self)),)


def _detach(sent):
    return sent.detach()


def _run_program(args, cwd, env, streams):
    """The whole life of a fork."""
    from compass_runner import cli

    assert Path(cli.__file__).is_relative_to(Path(__file__).parents[1]), "it is another tree"
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    cli.main(args)


class Process(subprocess.Popen):
    """A `Popen` that, with `fork`, forks `PROGRAM`. It then needs to be given all three streams."""

    def __init__(self, argv, *, fork=False, **options):
        self._is_fork = fork
        super().__init__(argv, **options)

    def _execute_child(self, argv, *more):
        if not self._is_fork:
            return super()._execute_child(argv, *more)
        (cwd, env), pipes = more[4:6], more[9:15]
        args = [os.fsdecode(each) for each in argv[len(PROGRAM) :]]
        streams = [_Descriptor(pipes[at]) for at in (0, 3, 5)]
        self._fork = _forks.Process(target=_run_program, args=(args, cwd, env, streams))
        with _POLLING:
            _forks.set_forkserver_preload(_PRELOADED.split())
            self._fork.start()
        self.pid = self._fork.pid
        return self._close_pipe_fds(*pipes)

    def poll(self):
        if not self._is_fork:
            return super().poll()
        with _POLLING:
            self.returncode = self._fork.exitcode
        return self.returncode

    def wait(self, timeout=None):
        if not self._is_fork:
            return super().wait(timeout)
        multiprocessing.connection.wait([self._fork.sentinel], timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode
