"""A real runner in a thread, for tests of a server that do not use Trio."""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import trio

from .._nursery import open_service_nursery
from ..agents.shell import ShellAgent
from ..engines.process import ProcessEngine
from ..link.address import parse_url
from ..link.dial import dial
from ..link.errors import DialFailed, LinkError, Replaced, TokenRefused
from ..link.redial import Dial
from ..protocol.errors import Code, CompassError
from ..protocol.frames import RUNNER_PATH
from ..protocol.tokens import runner_id_in
from ..runner.options import RunnerOptions
from ..runner.runner import Runner, open_runner

# Seconds. Every teardown in a runner has a deadline well short of this.
_EXIT = 60


class RunnerThread:
    """Made by `connect_runner`, or by the `compass_connect` fixture."""

    def __init__(self, server: Dial, options: RunnerOptions, timeout: float) -> None:
        self.runner_id = options.runner_id
        self._dial = server
        self._options = options
        self._timeout = timeout
        self._scope = trio.CancelScope()
        self._loop: Future[trio.lowlevel.TrioToken] = Future()
        self._enrolled = False
        self._settled = threading.Event()
        self._failure: BaseException | None = None
        self._reported = False

    def wait_enrolled(self) -> None:
        """Block until the server has answered `enroll`, or raise a `CompassError` saying why not.

        Any thread may call it.
        """
        self._settled.wait()
        if not self._enrolled:
            self._report()

    def _report(self) -> None:
        self._reported = True
        failure = self._failure
        if isinstance(failure, LinkError):
            code = Code.PERMISSION_DENIED if isinstance(failure, TokenRefused) else Code.UNAVAILABLE
            what = "was turned away" if self._enrolled else "could not enroll"
            raise CompassError(code, f"runner {self.runner_id} {what}: {failure}") from None
        raise failure or CompassError(Code.ABORTED, "the runner was stopped before it enrolled")

    def _run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="compass-runner-") as folder:
                trio.run(self._live, Path(folder))
        except BaseException as error:  # Raised again in the test's thread.
            self._failure = error
        finally:
            if not self._loop.done():
                self._loop.set_exception(trio.RunFinishedError())
            self._settled.set()

    def _stop(self) -> None:
        with suppress(trio.RunFinishedError):
            self._loop.result(_EXIT).run_sync_soon(self._scope.cancel)

    async def _live(self, folder: Path) -> None:
        self._loop.set_result(trio.lowlevel.current_trio_token())
        engine, agents = ProcessEngine(folder / "containers"), {"shell": ShellAgent()}
        try:
            with self._scope:
                async with open_runner(self._options, engine, agents, folder / "spool") as runner:
                    await self._first_link(runner)
                    await runner.connect(self._dial)
        finally:
            with trio.move_on_after(_EXIT / 2, shield=True):
                for container in await engine.recover():
                    await container.destroy()

    async def _first_link(self, runner: Runner) -> None:
        """Serve one link. A failure to enroll is final here, where `connect` would dial again."""

        async def watch() -> None:
            await runner.has_enrolled.wait()
            patience.deadline = float("inf")
            self._enrolled = True
            self._settled.set()

        try:
            with trio.move_on_after(self._timeout) as patience:
                async with self._dial() as transport, open_service_nursery() as nursery:
                    nursery.start_soon(watch)
                    await runner.serve(transport)
        except LinkError as error:
            if not self._enrolled or isinstance(error, TokenRefused | Replaced):
                raise
        if not self._enrolled and patience.cancelled_caught:
            raise DialFailed(
                f"no answer in {self._timeout:g} s; if the server runs on the test's own event"
                " loop, pass wait=False and call wait_enrolled in another thread"
            )
        if not self._enrolled:
            raise DialFailed("the server closed the link without answering enroll")


@contextmanager
def connect_runner(
    url: str, token: str = "test", *, wait: bool = True, timeout: float = 10, **options: Any
) -> Iterator[RunnerThread]:
    """A real runner, with real processes in a temporary folder, dialling the server at `url`.

    Entering blocks until it has enrolled, unless `wait` is false; it has `timeout` seconds to.
    From then on it redials a link that breaks. Leaving kills its processes and deletes its folder,
    and needs no answer from the server. The options are `runner_id` and those of `open_rig`.
    """
    parse_url(url)
    settings = RunnerOptions(**{"runner_id": runner_id_in(token) or "test", **options})
    runner = RunnerThread(partial(dial, url, RUNNER_PATH, token), settings, timeout)
    thread = threading.Thread(target=runner._run, name="compass-runner", daemon=True)
    thread.start()
    try:
        if wait:
            runner.wait_enrolled()
        yield runner
    finally:
        runner._stop()
        thread.join(_EXIT)
    if thread.is_alive():
        raise CompassError(Code.INTERNAL, f"the runner's thread did not end in {_EXIT} s")
    if runner._failure is not None and not runner._reported:
        runner._report()
