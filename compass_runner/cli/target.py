"""Finds and connects to the server that a command acts on."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import trio
from attrs import field, frozen

from ..client import Client, open_client
from ..link import discovery
from .failures import Failed, Refused
from .signals import ShutdownSignals, run_command
from .this_process import importing

if TYPE_CHECKING:
    from ..hosting import Hosted

T = TypeVar("T")


@frozen
class Target:
    """The options that name a server. With no `url`, it is found through the state folder."""

    url: str | None
    token: str | None = field(repr=False)
    state_dir: Path
    db: str | None = None
    ca_file: Path | None = None
    allow_insecure: bool = False

    def open(self) -> AbstractAsyncContextManager[Client]:
        return open_client(
            self.url,
            self.token,
            state_dir=self.state_dir,
            ca_file=self.ca_file,
            allow_insecure=self.allow_insecure,
        )

    @asynccontextmanager
    async def open_or_embed(self) -> AsyncIterator[Client]:
        """Give a client. If no server is named or running, host one for the length of the block."""
        running = await trio.to_thread.run_sync(discovery.running_servers, self.state_dir)
        async with self.open() if self.url or running else self._embed() as client:
            yield client

    @asynccontextmanager
    async def open_lasting(self) -> AsyncIterator[Client]:
        """Do as `open_or_embed` does, but never use the server of a `run`, which may end first."""
        async with self.open() if self.url or await self.is_serving() else self._embed() as client:
            yield client

    async def is_serving(self) -> bool:
        """Return whether `serve` is running in the state folder."""
        find = partial(discovery.running_servers, self.state_dir, fleet_only=True)
        return bool(await trio.to_thread.run_sync(find))

    def host_folder(self, port: int = 0) -> AbstractAsyncContextManager["Hosted"]:
        """Give a server that reads the database and records decisions, and runs nothing."""
        with importing():
            from ..hosting import ServerOptions, host_server
            from ..server.scope import NO_WORK

        options = ServerOptions(state_dir=self.state_dir, db=self.db, port=port, scope=NO_WORK)
        return host_server(options)

    @asynccontextmanager
    async def _embed(self) -> AsyncIterator[Client]:
        async with self.host_folder() as hosted:
            from ..store.tokens import Identity  # Hosting has imported it by now.

            token = self.token or hosted.endpoints.invite(Identity())
            async with open_client(hosted.url, token) as client:
                yield client

    def require_persistent_server(self) -> None:
        """Raise `Refused` unless a server is named, or `serve` is running in the state folder.

        The server of another `run` does not count: it ends with that `run`, and a plan left with it
        would end too.
        """
        if self.url is None and not discovery.running_servers(self.state_dir, fleet_only=True):
            raise Refused(
                f"--detach needs a server, and none is running in {self.state_dir};"
                " start `compass-runner serve` and `connect`, or pass --server URL"
            )

    def require_history(self) -> None:
        """Raise `Failed` if the state folder is empty or missing and nothing else is named.

        Commands that add nothing call this, so that they do not create a mistyped folder and then
        report that it is empty.
        """
        if not (self.url or self.db or any(self.state_dir.glob("*"))):
            raise Failed(
                f"nothing has run in {self.state_dir}; start with `compass-runner run` or `serve`,"
                " or pass --state-dir or --server"
            )

    def ask(self, request: Callable[[Client], Awaitable[T]], *, embed: bool = False) -> T:
        """Connect, make the request, and return its answer. `embed` allows `open_or_embed`."""

        async def command(signals: ShutdownSignals) -> T:
            async with self.open_or_embed() if embed else self.open() as client:
                return await request(client)

        return run_command(command)
