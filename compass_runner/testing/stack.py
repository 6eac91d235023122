"""The whole product in the test's process, with nothing faked."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from attrs import frozen

from ..client import Client
from ..runner.arguments import (
    Agents,
    EngineFactory,
    StrPath,
    check_agents,
    check_engine,
    check_options,
)
from .gates import on_virtual_clock


@frozen
class Stack:
    """What `open_stack` and the `compass_stack` fixture give."""

    client: Client
    url: str
    #: Give it to `open_client`, or to a command as `--state-dir`, to reach this server.
    state_dir: Path


@asynccontextmanager
async def open_stack(
    state_dir: StrPath,
    *,
    engine: EngineFactory | None = None,
    agents: Agents | None = None,
    **options: Any,
) -> AsyncIterator[Stack]:
    """Run a server on a loopback port with a SQLite store, an enrolled runner, and a client.

    `engine`, `agents` and the options are those of `open_runner`, but the stack chooses the
    runner's id. It raises `RuntimeError` on a virtual clock.
    """
    from ..local import open_local  # Users of the rig alone need neither SQLAlchemy nor Linux.

    if on_virtual_clock():
        raise RuntimeError(
            "a stack waits on real sockets and processes, so it needs the real clock;"
            " use it in a test without compass_rig, autojump_clock or mock_clock"
        )
    async with open_local(
        Path(state_dir), check_options(options), check_engine(engine), check_agents(agents)
    ) as local:
        yield Stack(local.client, local.hosted.url, Path(state_dir))
