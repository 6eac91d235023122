"""A whole runner: the parts that outlive every link, and the tasks of one link."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from attrs import frozen

from .._nursery import open_service_nursery
from ..agents.interface import Agent
from ..core import Ledger
from ..engines.interface import Engine
from ..git.workspaces import Workspaces
from ..link.calls import new_id
from ..link.errors import DialFailed, LinkError, PeerSilent, Replaced, TokenRefused
from ..link.link import Link
from ..link.redial import Dial, redial
from ..link.transport import Transport
from ..protocol import frames
from ..protocol.calls import Enroll
from ..protocol.commands import Stop
from ..protocol.errors import Code, CompassError
from ..protocol.figures import ReportMetrics
from ..protocol.limits import MAX_UNANSWERED
from .artifacts import Artifacts
from .handler import CommandHandler
from .host import Host
from .inputs import SessionInputs
from .killer import kill_when_cancelled
from .launcher import Launcher
from .options import RunnerOptions
from .provisioner import Provisioner
from .refresh import ConfigWorker
from .reporting import report
from .spool.disk import Disk
from .spool.spool import Spool
from .spool.uploader import Uploader
from .uplink import CALL_TIMEOUT, Uplink

logger = logging.getLogger(__name__)

FEATURES = (
    *("batch", "secrets", "config", "workspaces", "metrics", "begin", "branches"),
    *("artifacts", "inputs", "setup", "model", "repair", "inspect", "diffs", "gateway"),
)
_LAST_UPLOAD = 5
# `finish` reports this often, and gives up once nothing has been stored for this long.
_REPORT_EVERY, _STALLED_AFTER = 2, 30
_ENROLL_REFUSALS: dict[Code, type[LinkError]] = {
    Code.PERMISSION_DENIED: TokenRefused,
    Code.ALREADY_RUNNING: Replaced,
}


@frozen
class RunnerStatistics:
    """What a runner holds at one moment. With no link, no command, lock or slot is in use."""

    containers: int
    live_sessions: int
    lifetimes: int
    commands_running: int
    results_recorded: int
    locks_in_use: int
    provisions_running: int
    provisions_waiting: int
    unsent_entries: int


class Runner:
    """A runner that is ready to serve one link at a time. `assemble_runner` makes it."""

    def __init__(
        self,
        options: RunnerOptions,
        agents: Mapping[str, Agent],
        spool: Spool,
        uplink: Uplink,
        inputs: SessionInputs,
        provisioner: Provisioner,
        launcher: Launcher,
        host: Host,
    ) -> None:
        self._options = options
        self._agents = agents
        self._spool = spool
        self._uplink = uplink
        self._inputs = inputs
        self._provisioner = provisioner
        self._launcher = launcher
        self._host = host
        self._boot_id = new_id()
        self._ledger = Ledger[object](2 * MAX_UNANSWERED)
        self._handler = CommandHandler(host, self._ledger)

    async def connect(
        self,
        dial: Dial,
        *,
        once: bool = False,
        on_enroll: Callable[[], None] = lambda: None,
        enroll_timeout: float | None = None,
    ) -> None:
        """Serve one link after another until cancelled, and call `on_enroll` as each one enrolls.

        Raises `TokenRefused` or `Replaced` whenever the server says so. With `once`, this serves
        only one link, and ends as `serve` does. Otherwise, with `enroll_timeout`, the first link
        must enroll within that many seconds, or its `LinkError` is raised: a wrong URL should fail
        at once, and not be dialled for ever.
        """
        if once:
            async with dial() as transport:
                await self.serve(transport, on_enroll)
            return
        if enroll_timeout is not None:
            await self._serve_first_link(dial, on_enroll, enroll_timeout)
        await redial(dial, partial(self.serve, on_enroll=on_enroll))

    async def _serve_first_link(
        self, dial: Dial, on_enroll: Callable[[], None], seconds: float
    ) -> None:
        """Serve one link, and return only if it enrolled and dialling again could help."""
        scope, has_enrolled = trio.move_on_after(seconds), False

        def enrolled() -> None:
            nonlocal has_enrolled
            scope.deadline, has_enrolled = math.inf, True
            on_enroll()

        try:
            with scope:
                await self.connect(dial, once=True, on_enroll=enrolled)
        except LinkError as error:
            if not has_enrolled or isinstance(error, TokenRefused | Replaced):
                raise
        if not has_enrolled and scope.cancelled_caught:
            raise DialFailed(f"no answer in {seconds:g} s")
        if not has_enrolled:
            raise DialFailed("the server closed the link without answering enroll")

    async def serve(
        self, transport: Transport, on_enroll: Callable[[], None] = lambda: None
    ) -> None:
        """Serve one link, and call `on_enroll` when the server accepts this runner.

        Returns after a clean close, and otherwise raises the link's `LinkError`.
        """
        link = Link(transport, frames.RUNNER)
        with self._uplink.using(link):
            refresh = ConfigWorker(self._host, self._inputs).run
            background = partial(self._run_background, link, on_enroll)
            signals = self._host.unfinished_rotations()
            rotations = [partial(self._handler.handle, signal) for signal in signals]
            await link.serve(self._handler.handle, background, refresh, *rotations)

    async def _run_background(self, link: Link, on_enroll: Callable[[], None]) -> None:
        try:
            await self._enroll(link)
        except LinkError as cause:
            link.fail(cause)
            return
        on_enroll()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Uploader(self._spool, link, self._options.linger).run)
            if await self._uplink.agreed("metrics"):
                nursery.start_soon(report, link, self._figures)

    def _figures(self) -> ReportMetrics:
        return ReportMetrics(
            self._spool.unsent, self._host.lock_waits.so_far, self._provisioner.waits.so_far
        )

    async def _enroll(self, link: Link) -> None:
        enroll = Enroll(
            self._options.runner_id,
            self._boot_id,
            FEATURES,
            tuple(self._host.containers),
            self._host.sessions.statuses(),
            spooled=tuple(self._spool.logs),
            agents=tuple(self._agents),
            max_sessions=self._options.max_sessions,
            labels=self._options.labels,
        )
        try:
            with trio.fail_after(CALL_TIMEOUT):
                reply = await link.call(enroll)
        except trio.TooSlowError:
            raise PeerSilent(f"no answer to enroll in {CALL_TIMEOUT} s") from None
        except CompassError as error:
            kind = _ENROLL_REFUSALS.get(error.code, DialFailed)
            raise kind(f"the server refused to enroll this runner: {error.message}") from None
        features = frozenset(reply.features).intersection(FEATURES)
        if "batch" in features:
            link.allow_batches()
        for session_id in reply.disowned:
            for log in self._spool.logs.get(session_id, ()):
                log.lose("the server has given it up as lost")
        self._uplink.mark_enrolled(features)
        logger.info("enrolled as %s", self._options.runner_id)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, give running turns `seconds` to end, stop every session, and upload.

        It takes at most that long, plus the stop grace, plus five seconds. Entries that have not
        been sent by then stay in the spool.
        """
        self._host.draining = True
        with trio.move_on_after(seconds):
            for lifetime in list(self._launcher.running):
                await lifetime.idle()
        with trio.move_on_after(self._options.stop_grace + _LAST_UPLOAD):
            await self._stop_all()
            with trio.move_on_after(_LAST_UPLOAD):
                for session_id in list(self._spool.logs):
                    if self._uplink.connected:
                        await self._spool.drained(session_id)

    async def finish(self, *, wait_for_space: bool = True) -> None:
        """Refuse new work, stop every session, and upload while the server keeps storing entries.

        This is for a runner whose server ends with it. A long upload logs its progress.
        """
        self._host.draining = True
        with trio.move_on_after(self._options.stop_grace + _LAST_UPLOAD):
            await self._stop_all()
        if wait_for_space:
            await self.wait_until_written()
        left, stored_at = self._spool.unsent, trio.current_time()
        while trio.current_time() - stored_at < _STALLED_AFTER:
            with trio.move_on_after(_REPORT_EVERY):
                for session_id in list(self._spool.logs):
                    await self._spool.drained(session_id)
                return
            if self._spool.unsent < left:
                stored_at = trio.current_time()
            left = self._spool.unsent
            logger.warning("still storing transcripts; entries left: %d", left)

    async def wait_until_written(self) -> None:
        """Wait for as long as a full disk keeps transcript entries in memory, and log that."""
        await self._spool.wait_until_written()

    async def _stop_all(self) -> None:
        async with trio.open_nursery() as nursery:
            for status in self._host.sessions.statuses():
                nursery.start_soon(self._stop, status.session_id)

    async def _stop(self, session_id: str) -> None:
        try:
            await self._host.stop(Stop(session_id))
        except CompassError as error:
            logger.warning("%s", error.message)

    def statistics(self) -> RunnerStatistics:
        """Count what the runner holds now."""
        return RunnerStatistics(
            containers=len(self._host.containers.keys() | self._provisioner.teardowns.removals),
            live_sessions=sum(session.live for session in self._host.sessions),
            lifetimes=len(self._launcher.running),
            commands_running=self._ledger.running,
            results_recorded=self._ledger.recorded,
            locks_in_use=len(self._host.locks),
            provisions_running=self._provisioner.running,
            provisions_waiting=self._provisioner.waiting,
            unsent_entries=self._spool.unsent,
        )


@asynccontextmanager
async def assemble_runner(
    options: RunnerOptions,
    engine: Engine,
    agents: Mapping[str, Agent],
    spool_folder: Path,
    disk: Disk | None = None,
) -> AsyncIterator[Runner]:
    """Recover what an earlier runner left, and be ready to connect.

    Leaving the block kills every agent at once, as does a cancellation. Call `drain` first to let
    their turns end. Containers and unsent entries stay for the next runner.
    """
    spool = None
    try:
        # `services-last`: the block ends first, then the lifetimes, and then the spool's writers.
        async with open_service_nursery() as writers, open_service_nursery() as lifetimes:
            spool = Spool(spool_folder, disk or Disk(), options.spool_limit, writers)
            died = await spool.recover()
            containers = await engine.recover()
            workspaces = Workspaces(spool_folder.with_name("git"))
            await spool.disk.run(partial(workspaces.recover, {each.name for each in containers}))

            uplink = Uplink()
            inputs = SessionInputs(uplink, spool.disk, workspaces)
            artifacts = Artifacts(uplink, workspaces)
            provisioner = Provisioner(engine, workspaces, options, artifacts)
            lifetimes.start_soon(provisioner.teardowns.retry)
            launcher = Launcher(agents, spool, uplink, inputs, options, lifetimes)
            host = Host(
                provisioner,
                launcher,
                inputs,
                workspaces,
                artifacts,
                spool,
                lifetimes,
                containers,
                died,
            )
            async with open_service_nursery(shield=False) as unshielded:
                unshielded.start_soon(kill_when_cancelled, launcher.running, host.containers)
                yield Runner(options, agents, spool, uplink, inputs, provisioner, launcher, host)
    finally:
        if spool is not None:
            with trio.move_on_after(10, shield=True):
                await spool.write_last()
