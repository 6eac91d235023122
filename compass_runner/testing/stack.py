"""The whole product in the test's process, with nothing faked."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import trio
import trio.testing
from attrs import frozen

from ..client import Client
from ..engines.interface import Engine
from ..engines.process import ProcessEngine
from ..runner.options import RunnerOptions


@frozen
class Stack:
    """Made by `open_stack`, or by the `compass_stack` fixture."""

    client: Client
    url: str
    #: Give it to `open_client`, or to a command as `--state-dir`, to reach this server.
    state_dir: Path


@asynccontextmanager
async def open_stack(
    state_dir: str | os.PathLike[str],
    *,
    engine: Callable[[Path], Engine] = ProcessEngine,
    **options: Any,
) -> AsyncIterator[Stack]:
    """A server on a loopback port with a SQLite store, an enrolled runner, and a client.

    `engine` is called with a folder of its own. The options are those of `open_rig`.
    """
    from ..local import open_local  # Users of the rig alone need not wait for SQLAlchemy.

    if isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
        raise RuntimeError(
            "a stack waits on real sockets and processes, so it needs the real clock;"
            " use it in a test without compass_rig, autojump_clock or mock_clock"
        )
    async with open_local(Path(state_dir), RunnerOptions(**options), engine) as local:
        yield Stack(local.client, local.hosted.url, Path(state_dir))
