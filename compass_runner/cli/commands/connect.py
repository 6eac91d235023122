"""The `connect` command."""

import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import attrs
import click
import trio

from ..._nursery import open_service_nursery
from ...embedding import open_in_folder
from ...link import discovery
from ...link.destination import Destination
from ...link.errors import LinkError
from ...protocol.errors import CompassError
from ...protocol.frames import RUNNER_PATH
from ...protocol.tokens import runner_id_in
from ...runner.folder import claim_folder
from ...runner.options import RunnerOptions
from ...runner.runner import Runner
from .. import options, trace_writer, values
from ..engine_options import EngineOptions, flags
from ..signals import ShutdownSignals, run_service
from ..this_process import raise_open_files_limit

log = logging.getLogger(__name__)


@click.command()
@click.argument("url", required=False, envvar="COMPASS_URL")
@options.token_file
@options.trust
@options.setting(
    "--runner-id", type=values.name, metavar="ID", help="By default, the id in the token."
)
@options.state_dir
@flags
@options.runner
@options.setting(
    "--max-provisions",
    type=click.IntRange(min=1),
    default=8,
    metavar="N",
    help="How many containers are made at once.",
)
@options.setting(
    "--max-sessions",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many sessions may be live; by default any number.",
)
@options.setting(
    "--label",
    "labels",
    type=values.label,
    multiple=True,
    metavar="LABEL",
    help="Work that asks for labels goes only to runners that have them all. Repeatable.",
)
@options.keepalive
@options.setting(
    "--drain-timeout",
    type=values.seconds,
    default="30",
    metavar="SECONDS",
    help="How long running turns get to end after TERM.",
)
@options.setting(
    "--once",
    is_flag=True,
    help="Exit when the link ends, instead of redialling: 0 after a clean close, otherwise 1.",
)
@options.verbose
def connect(
    url: str | None,
    token_file: Path | None,
    ca_file: Path | None,
    allow_insecure: bool,
    runner_id: str | None,
    state_dir: Path,
    engine_options: EngineOptions,
    runner_options: RunnerOptions,
    trace: Path | None,
    max_provisions: int,
    max_sessions: int | None,
    labels: tuple[str, ...],
    keepalive: float,
    drain_timeout: float,
    once: bool,
) -> None:
    """Start a runner for the server at URL (or COMPASS_URL). It redials if the link breaks.

    The token comes from COMPASS_TOKEN or --token-file. On the server's own machine, neither it
    nor the URL is needed. HTTPS_PROXY and NO_PROXY are honoured.

    TERM lets running turns end first. Ctrl-C and HUP stop every session now, and a second signal
    kills them. Containers and unsent transcripts stay for the next start.

    \b
    Example:
      compass-runner connect wss://compass.example.com --token-file runner.token
    """
    server = Destination(
        url=url,
        token=options.given_token(token_file),
        state_dir=state_dir,
        token_file=discovery.RUNNER_TOKEN,
        ca_file=ca_file,
        allow_insecure=allow_insecure,
    )
    dial_server = partial(server.dial, RUNNER_PATH, keepalive=keepalive)
    token = server.find().token
    settings = attrs.evolve(
        runner_options,
        runner_id=runner_id or runner_id_in(token) or "local",
        max_provisions=max_provisions,
        max_sessions=max_sessions,
        labels=tuple(dict.fromkeys(labels)),
    )
    defined = engine_options.definitions()

    @asynccontextmanager
    async def open_configured_runner(folder: Path) -> AsyncIterator[Runner]:
        root = folder / "containers"
        await engine_options.check_engine(root)
        # Set-up may install a program that is missing now.
        agents = engine_options.agents(
            defined if settings.setup else await engine_options.offered(defined, root)
        )
        log.info("offering the agents %s", ", ".join(agents))
        async with open_in_folder(folder, settings, engine_options.make_engine, agents) as runner:
            yield runner

    async def service(signals: ShutdownSignals) -> None:
        async with (
            claim_folder(state_dir, settings.runner_id) as folder,
            trace_writer.recording(trace),
            open_configured_runner(folder) as runner,
            open_service_nursery() as nursery,
        ):
            link_ended = trio.Event()
            failure: LinkError | CompassError | None = None

            # The link has its own task, so that transcripts are still uploaded during the drain.
            async def run_link() -> None:
                nonlocal failure
                try:
                    await runner.connect(dial_server, once=once)
                except (LinkError, CompassError) as error:
                    failure = error
                link_ended.set()

            nursery.start_soon(run_link)
            with signals.until_first():
                await link_ended.wait()
            timeout = drain_timeout if signals.first == signal.SIGTERM else 0
            log.info("stopping; running turns have %g s to end", timeout)
            await runner.drain(timeout)
            await runner.wait_until_written()
            if failure is not None and signals.first is None:
                raise failure

    raise_open_files_limit()
    run_service(service)
