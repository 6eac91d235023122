"""`serve`."""

from pathlib import Path

import click
import trio

from . import options, values
from .equipment import raise_open_files_limit
from .output import STDOUT, Console
from .signals import Signals, run_service


@click.command()
@options.setting(
    "--listen",
    type=values.address,
    default="127.0.0.1:7433",
    metavar="HOST:PORT",
    help="Where to listen. Port 0 takes any free one.",
)
@options.setting(
    "--max-parallel",
    type=click.IntRange(1, 1_000_000),
    default=16,
    metavar="N",
    help="How many steps run at once, across all plans.",
)
@options.setting(
    "--lost-after",
    type=values.positive_seconds,
    default="60",
    metavar="TIME",
    help="How long a runner may be away before its work goes to others.",
)
@options.keepalive
@options.state_dir
@options.db
@options.verbose
def serve(
    listen: tuple[str, int],
    max_parallel: int,
    lost_after: float,
    keepalive: float,
    state_dir: Path,
    db: str | None,
) -> None:
    """Be the server, until a signal ends it. Prints its URL when it is ready.

    It speaks plain ws://, so put a TLS proxy in front of it for other machines. Its first start
    leaves client.token and runner.token in the state folder, where other commands find them.

    \b
    Example:
      compass-runner serve --listen 127.0.0.1:7433
    """
    from ..hosting import ServerOptions, host_server

    host, port = listen

    async def service(signals: Signals) -> None:
        settings = ServerOptions(
            state_dir=state_dir,
            host=host,
            port=port,
            db=db,
            max_parallel=max_parallel,
            lost_after=lost_after,
            keepalive=keepalive,
        )
        async with host_server(settings) as hosted:
            with signals.until_first():
                await Console().write(STDOUT, f"{hosted.url}\n")
                await trio.sleep_forever()

    raise_open_files_limit()
    run_service(service)
