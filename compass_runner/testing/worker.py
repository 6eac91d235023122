"""The thread behind `connect_runner`, in which a runner has a `trio.run` of its own.

The test's threads never touch the runner. They `post` a function to its thread, or `call` an async
one there and block for the result. News comes back through one `threading.Condition`, which is
notified when the runner enrolls, when a call returns and when the thread ends. So every blocking
wait also ends if the runner fails.
"""

import tempfile
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import trio

from .._nursery import open_service_nursery
from ..agents.interface import Agent
from ..core import CauseScope
from ..link.errors import LinkError, TokenRefused
from ..link.redial import Dial
from ..protocol.errors import Code, CompassError
from ..runner.arguments import EngineFactory
from ..runner.options import RunnerOptions
from .cuttable import CuttableLink
from .harness import RunnerHarness, open_harness

# The harness's clean-up has a deadline that is well short of this many seconds.
_EXIT_TIMEOUT = 60


class Worker:
    """Runs one runner, through any number of restarts, between `start` and `stop`."""

    harness: RunnerHarness

    def __init__(
        self,
        find_server: Callable[[Path], Awaitable[tuple[Dial, str]]],
        options: RunnerOptions,
        make_engine: EngineFactory,
        agents: Mapping[str, Agent],
        timeout: float,
    ) -> None:
        self._find_server = find_server
        self._make_engine = make_engine
        self._agents = agents
        self._thread = threading.Thread(target=self._run, name="compass-runner", daemon=True)
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._scope = CauseScope()
        self._changed = threading.Condition()
        # Cuts and restarts take turns, and come after the first boot.
        self._transition = trio.Lock()
        self._accepting = self._was_cut = self._ended = self._reported = False
        self._failure: BaseException | None = None
        # The count of enrolls that `wait_enrolled` waits for by default.
        self._expected = 1
        self.options = options
        self.timeout = timeout
        self.enrolls = 0

    # These run in the test's threads.

    def start(self) -> None:
        """Start the thread, and do not wait for the runner."""
        self._thread.start()

    def post(self, work: Callable[[], object]) -> None:
        """Run `work` soon in the runner's thread, unless that has ended. It must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.result(_EXIT_TIMEOUT).run_sync_soon(work)

    def call(self, work: Callable[[], Awaitable[None]]) -> None:
        """Block until `await work()` has run in the runner's thread, and raise what it raised."""
        outcomes: list[Exception | None] = []

        async def run() -> None:
            try:
                await work()
                outcomes.append(None)
            except Exception as error:
                outcomes.append(error)
            self._notify()

        self.post(lambda: self._calls.start_soon(run) if self._accepting else None)
        with self._changed:
            self._changed.wait_for(lambda: outcomes or self._ended)
        if not outcomes:
            self._raise_failure()
        if outcomes[0] is not None:
            raise outcomes[0]

    def wait_enrolled(self, count: int | None) -> None:
        """Block until there have been `count` enrolls, or one since the last cut."""
        wanted = self._expected if count is None else count
        with self._changed:
            # The first enroll has its deadline in the runner's thread, which also knows the cause.
            self._changed.wait_for(lambda: self.enrolls or self._ended or self._was_cut)
            self._changed.wait_for(lambda: self.enrolls >= wanted or self._ended, self.timeout)
        if self.enrolls >= wanted:
            return
        if self._ended:
            self._raise_failure()
        raise CompassError(
            Code.UNAVAILABLE,
            f"runner {self.options.runner_id} has enrolled {self.enrolls} of {wanted} times after"
            f" {self.timeout:g} s; is the server listening, and does it answer every enroll?",
        )

    def stop(self) -> None:
        """End the runner, and block until its processes and its folder are gone."""
        self.post(lambda: self._scope.cancel(_Stopped()))
        self._thread.join(_EXIT_TIMEOUT)

    def check(self) -> None:
        """After `stop`, raise the runner's failure if no other call has raised it."""
        if self._thread.is_alive():
            problem = f"the runner's thread did not end in {_EXIT_TIMEOUT} s"
            raise CompassError(Code.INTERNAL, problem)
        if self._failure is not None and not self._reported:
            self._raise_failure()

    def _raise_failure(self) -> NoReturn:
        self._reported = True
        failure = self._failure
        if not isinstance(failure, LinkError):
            when = "" if self.enrolls else " before it enrolled"
            raise failure or CompassError(Code.ABORTED, f"the runner was stopped{when}")
        code = Code.PERMISSION_DENIED if isinstance(failure, TokenRefused) else Code.UNAVAILABLE
        what = "was turned away" if self.enrolls else "could not enroll"
        message = f"runner {self.options.runner_id} {what}: {failure}"
        if str(failure).startswith("no answer"):
            message += (
                "; if the server runs on the test's own event loop, use `async with`,"
                " or pass wait=False and call wait_enrolled in another thread"
            )
        raise CompassError(code, message) from None

    # These run in the runner's thread.

    def _run(self) -> None:
        try:
            with (
                tempfile.TemporaryDirectory(prefix="compass-runner-") as folder,
                suppress(_Stopped),
            ):
                trio.run(self._serve, Path(folder))
        except BaseException as error:  # It is raised again in the test's thread.
            self._failure = error
        finally:
            if not self._token.done():
                self._token.set_exception(trio.RunFinishedError())
            self._ended = True
            self._notify()

    async def _serve(self, folder: Path) -> None:
        async with (
            open_harness(folder, self.options, self._make_engine, self._agents) as self.harness,
            open_service_nursery() as self._calls,
        ):
            self._accepting = True
            try:
                with self._scope:
                    await self._boot(folder)
                    await trio.sleep_forever()
            finally:
                self._accepting = False

    async def _boot(self, folder: Path) -> None:
        async with self._transition:
            self._token.set_result(trio.lowlevel.current_trio_token())
            dial, _ = await self._find_server(folder)
            self._link = CuttableLink(self.harness, dial, self._count, self._scope.cancel)
            await self.harness.boot()
            self._connect()

    async def cut(self, *, redial: bool) -> None:
        async with self._transition:
            self._cut()
            if redial:
                self._connect()

    async def restart(self) -> None:
        async with self._transition:
            self._cut()
            await self.harness.kill()
            await self.harness.boot()
            self._connect()

    def _cut(self) -> None:
        self._link.cut()
        self._expected, self._was_cut = self.enrolls + 1, True

    def _connect(self) -> None:
        self._link.connect(None if self.enrolls else self.timeout)

    def _count(self) -> None:
        self.enrolls += 1
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


class _Stopped(Exception):
    """The test has left the block."""
