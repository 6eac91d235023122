"""A whole runner inside the caller's Trio program.

`open_runner` checks its arguments, locks the runner's folder, recovers what is in it, and starts
one task that keeps a link to the server. That task ends only when dialling again would be of no
use. It then cancels the caller's block through a `CauseScope`, which raises the link's error.

The testing kit is built from the same pieces: `runner.arguments`, `find_server` and
`Runner.connect`.
"""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import trio

from ._nursery import open_service_nursery
from .agents.interface import Agent
from .core import CauseScope
from .link import discovery
from .link.destination import Destination
from .link.errors import LinkError
from .link.redial import Dial
from .protocol.errors import CompassError
from .protocol.frames import RUNNER_PATH
from .protocol.tokens import runner_id_in
from .runner.arguments import (
    Agents,
    EngineFactory,
    StrPath,
    check_agents,
    check_engine,
    check_options,
    check_value,
)
from .runner.folder import claim_folder
from .runner.options import RunnerOptions
from .runner.runner import Runner, RunnerStatistics, assemble_runner

log = logging.getLogger(__name__)


class RunnerHandle:
    """A runner that has enrolled. `open_runner` gives one."""

    def __init__(self, runner: Runner, runner_id: str) -> None:
        self._runner = runner
        self.runner_id = runner_id

    def statistics(self) -> RunnerStatistics:
        """Return counts of what the runner holds now."""
        return self._runner.statistics()

    async def drain(self, seconds: float) -> None:
        """Refuse new work for good, give running turns `seconds` to end, and stop every session.

        Leaving the block does the same with no time for turns, so call this first to let them end.
        """
        await self._runner.drain(seconds)


@asynccontextmanager
async def open_runner(
    url: str | None = None,
    token: str | None = None,
    *,
    state_dir: StrPath | None = None,
    engine: EngineFactory | None = None,
    agents: Agents | None = None,
    ca_file: StrPath | None = None,
    allow_insecure: bool = False,
    keepalive: float = 10,
    enroll_timeout: float = 30,
    **options: Any,
) -> AsyncIterator[RunnerHandle]:
    """Be a runner for the server at `url` during the block, which begins once it has enrolled.

    On the server's machine, the state folder supplies the URL and a token. `engine` makes an engine
    from a folder, and is `ProcessEngine` by default. `agents` are offered in addition to `shell`.

    A bad argument raises `TypeError` or `ValueError`. A bad URL or token, or a folder that another
    runner has locked, raises `CompassError`. If the first attempt to enroll fails, its `LinkError`
    is raised. After that the runner redials a broken link, unless the token is revoked or another
    runner takes its id: then the block is cancelled, and `TokenRefused` or `Replaced` is raised.

    Leaving the block normally stops every session and stores its last entries, which takes at most
    `stop_grace` plus five seconds. A cancellation kills the agents at once, and an exception does
    once any `stop` in progress has ended. However it ends, containers and unsent entries stay in
    the folder for the next runner with this id.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("open_runner needs Trio; under asyncio, use testing.connect_runner")
    settings = check_options(options)
    make_engine, offered = check_engine(engine), check_agents(agents)
    check_value("enroll_timeout", enroll_timeout)
    state = (discovery.default_state_dir() if state_dir is None else Path(state_dir)).absolute()
    dial, token = await find_server(url, token, state, ca_file, allow_insecure, keepalive)
    if "runner_id" not in options:
        settings = attrs.evolve(settings, runner_id=runner_id_in(token) or settings.runner_id)
    async with (
        claim_folder(state, settings.runner_id) as folder,
        open_in_folder(folder, settings, make_engine, offered) as runner,
        open_link(runner, dial, enroll_timeout),
    ):
        yield RunnerHandle(runner, settings.runner_id)
        await runner.drain(0)


@asynccontextmanager
async def open_in_folder(
    folder: Path,
    options: RunnerOptions,
    make_engine: EngineFactory,
    agents: Mapping[str, Agent],
    *,
    how_to_store: str = "start this runner again to send them",
) -> AsyncIterator[Runner]:
    """Recover the runner whose state is in `folder`, which the caller has locked.

    However the block ends, a warning counts the entries left in the spool, with `how_to_store`.
    """
    engine, spool, runner = make_engine(folder / "containers"), folder / "spool", None
    try:
        async with assemble_runner(options, engine, agents, spool) as runner:
            yield runner
    finally:
        if runner is not None and (unsent := runner.statistics().unsent_entries):
            log.warning(
                "transcript entries that are not stored yet: %d, in %s; %s",
                unsent,
                spool,
                how_to_store,
            )


async def find_server(
    url: str | None,
    token: str | None,
    state_dir: Path,
    ca_file: StrPath | None,
    allow_insecure: bool,
    keepalive: float,
) -> tuple[Dial, str]:
    """Return a way to dial the server, and the token. Raises `CompassError` if there is none."""
    check_value("keepalive", keepalive)
    for name, value in {"url": url, "token": token}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    server = Destination(
        url=url,
        token=token,
        state_dir=state_dir,
        token_file=discovery.RUNNER_TOKEN,
        ca_file=None if ca_file is None else Path(ca_file),
        allow_insecure=allow_insecure,
    )
    found = await trio.to_thread.run_sync(server.find)
    return partial(server.dial, RUNNER_PATH, keepalive=keepalive), found.token


@asynccontextmanager
async def open_link(runner: Runner, dial: Dial, enroll_timeout: float) -> AsyncIterator[None]:
    """Keep the runner linked during the block, which begins once it has enrolled.

    An error from `Runner.connect` cancels the block, and is raised in its place.
    """
    scope, enrolled = CauseScope(), trio.Event()

    async def link() -> None:
        try:
            await runner.connect(dial, on_enroll=enrolled.set, enroll_timeout=enroll_timeout)
        except (LinkError, CompassError) as error:
            scope.cancel(error)

    async with open_service_nursery() as nursery:
        nursery.start_soon(link)
        with scope:
            await enrolled.wait()
            yield
