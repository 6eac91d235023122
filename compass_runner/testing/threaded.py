"""A real runner in a thread, for tests of a server that may not use Trio.

`RunnerThread` blocks. `AsyncRunnerThread` runs the same blocking calls in a spare thread, so that
the test's event loop, and a server on it, keep running.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import trio

from ..agents.scripted import Script, ScriptedAgent
from ..embedding import find_server
from ..link.address import parse_url
from ..protocol.tokens import runner_id_in
from ..runner.arguments import (
    Agents,
    EngineFactory,
    StrPath,
    check_agents,
    check_engine,
    check_options,
    check_value,
)
from .gates import RUNNER_OPERATIONS, Gate, check_error
from .worker import Worker


async def _in_thread(work: Callable[[], None], *, shield: bool = False) -> None:
    """Await blocking `work` under Trio or asyncio. Cancelling stops the wait, but not the work.

    `shield` makes Trio wait even so. Under asyncio only a new cancellation interrupts a wait.
    """
    if trio.lowlevel.in_trio_task():
        with trio.CancelScope(shield=shield):  # All such work has a deadline of its own.
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        return
    # This package runs nothing on asyncio, and does not import it. But a caller that is not a Trio
    # task is an asyncio task, so it has imported asyncio, and only its own loop can wake it.
    asyncio = sys.modules["asyncio"]
    # The loop's default pool is small, and waits that filled it could block each other.
    pool = ThreadPoolExecutor(1, "compass-wait")
    done = asyncio.wrap_future(pool.submit(work))
    pool.shutdown(wait=False)
    await (asyncio.shield(done) if shield else done)


class _GateControls:
    """The methods that the blocking and the async gate share."""

    def __init__(self, worker: Worker, operation: str, name: str | None) -> None:
        self._worker = worker
        self._gate = Gate(operation, name, choices=RUNNER_OPERATIONS, timeout=worker.timeout)
        worker.post(lambda: worker.harness.gates.gates.append(self._gate))

    def open(self, *, delay: float = 0) -> None:
        """Let operations through, now and later, each after `delay` seconds."""
        self._worker.post(partial(self._gate.open, delay=delay))

    def fail(self, error: Exception) -> None:
        """Make operations raise `error`, now and later, until the gate is opened."""
        self._worker.post(partial(self._gate.fail, check_error(error)))


class ThreadGate(_GateControls):
    """A `Gate` in the runner's thread. `RunnerThread.gate` makes one."""

    def reached(self, count: int = 1) -> None:
        """Block until this many operations have come, or raise `AssertionError` on a timeout."""
        self._worker.call(partial(self._gate.reached, count))


class AsyncThreadGate(_GateControls):
    """A `Gate` in the runner's thread. `AsyncRunnerThread.gate` makes one."""

    async def reached(self, count: int = 1) -> None:
        """Wait until this many operations have come, or raise `AssertionError` on a timeout."""
        await _in_thread(partial(self._worker.call, partial(self._gate.reached, count)))


class _RunnerControls:
    """The methods that `RunnerThread` and `AsyncRunnerThread` share."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.runner_id = worker.options.runner_id

    @property
    def enrolls(self) -> int:
        """How many times the runner has enrolled, including before a restart."""
        return self._worker.enrolls

    def agent(self, name: str, script: Script) -> None:
        """Offer an agent whose turns run `await script(turn)`, under Trio in the runner's thread.

        It can be started at once, but it is listed only in the next `enroll`.
        """
        agent = check_agents({name: ScriptedAgent(script)})[name]
        self._worker.post(lambda: self._worker.harness.offer(name, agent))


class RunnerThread(_RunnerControls):
    """What `with connect_runner(...)` and the `compass_connect` fixture give.

    Any thread may call its methods. If the runner has failed, those that block raise the cause.
    """

    def wait_enrolled(self, count: int | None = None) -> None:
        """Block until the server has answered `enroll`, or raise a `CompassError` saying why not.

        After `cut` or `restart` it waits for the next answer. With `count`, it waits until there
        have been that many in all, which suits a link that the server has closed.
        """
        self._worker.wait_enrolled(count)

    def gate(self, operation: str, name: str | None = None) -> ThreadGate:
        """Park an operation of the engine or of your agents, for one container or for all."""
        return ThreadGate(self._worker, operation, name)

    def cut(self, *, redial: bool = True) -> None:
        """Drop the link with no close frame, which cancels the commands that are running.

        The runner dials again as soon as they have ended. With `redial=False` it stays away until
        the next `cut` or `restart`.
        """
        self._worker.call(partial(self._worker.cut, redial=redial))

    def restart(self) -> None:
        """Kill the runner as SIGKILL would, and block until another has started on its folder."""
        self._worker.call(self._worker.restart)


class AsyncRunnerThread(_RunnerControls):
    """What `async with connect_runner(...)` gives, under asyncio or Trio.

    Its methods are those of `RunnerThread`. Cancelling one stops the wait, but not the work.
    """

    async def wait_enrolled(self, count: int | None = None) -> None:
        await _in_thread(partial(self._worker.wait_enrolled, count))

    def gate(self, operation: str, name: str | None = None) -> AsyncThreadGate:
        return AsyncThreadGate(self._worker, operation, name)

    async def cut(self, *, redial: bool = True) -> None:
        await _in_thread(partial(RunnerThread(self._worker).cut, redial=redial))

    async def restart(self) -> None:
        await _in_thread(RunnerThread(self._worker).restart)


class _RunnerContext:
    """Runs a runner in a thread for a `with` or an `async with` block."""

    def __init__(self, make_worker: Callable[[], Worker], wait: bool) -> None:
        self._make_worker = make_worker
        self._wait = wait

    def __enter__(self) -> RunnerThread:
        self._worker = self._make_worker()
        runner = RunnerThread(self._worker)
        self._worker.start()
        try:
            if self._wait:
                runner.wait_enrolled()
        except BaseException:
            self._worker.stop()
            raise
        return runner

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._worker.stop()
        if kind is None:
            self._worker.check()

    async def __aenter__(self) -> AsyncRunnerThread:
        self._worker = self._make_worker()
        runner = AsyncRunnerThread(self._worker)
        self._worker.start()
        try:
            if self._wait:
                await runner.wait_enrolled()
        except BaseException:
            await _in_thread(self._worker.stop, shield=True)
            raise
        return runner

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await _in_thread(self._worker.stop, shield=True)
        if kind is None:
            self._worker.check()


def connect_runner(
    url: str,
    token: str = "test",
    *,
    wait: bool = True,
    timeout: float = 10,
    engine: EngineFactory | None = None,
    agents: Agents | None = None,
    ca_file: StrPath | None = None,
    allow_insecure: bool = False,
    keepalive: float = 10,
    **options: Any,
) -> _RunnerContext:
    """Run a real runner for the server at `url`, in a thread and a temporary folder.

    Use it with `with`, or with `async with` under asyncio or Trio. Entering waits until it has
    enrolled, unless `wait` is false, and raises `CompassError` if the first attempt fails. From
    then on it redials a link that breaks. Leaving kills its processes and deletes its folder, and
    needs no answer from the server. A wait for an enroll or at a gate may take `timeout` seconds.
    The other arguments are those of `open_runner`.
    """

    def make_worker() -> Worker:
        parse_url(url)
        check_value("timeout", timeout)
        return Worker(
            lambda state: find_server(url, token, state, ca_file, allow_insecure, keepalive),
            check_options({"runner_id": runner_id_in(token) or "test", **options}),
            check_engine(engine),
            check_agents(agents),
            timeout,
        )

    return _RunnerContext(make_worker, wait)
