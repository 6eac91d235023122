"""The server that a command acts on."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TypeVar

import trio
from attrs import field, frozen

from ..client import Client, open_client
from ..link import discovery
from .failures import Failed, Refused
from .signals import ShutdownSignals, run_command
from .this_process import importing

T = TypeVar("T")


@frozen
class Target:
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
        """With no server named or running, host one on the state folder for the time being."""
        running = await trio.to_thread.run_sync(discovery.running_servers, self.state_dir)
        if self.url or running:
            async with self.open() as client:
                yield client
            return
        with importing():
            from ..hosting import ServerOptions, host_server
            from ..store.tokens import Identity

        options = ServerOptions(
            state_dir=self.state_dir, db=self.db, lasting=False, advertised=False
        )
        async with (
            host_server(options) as hosted,
            open_client(hosted.url, self.token or hosted.endpoints.invite(Identity())) as client,
        ):
            yield client

    def require_persistent_server(self) -> None:
        """The server of a `run` ends with it, and would take a plan left there along."""
        if self.url is None and not discovery.running_servers(self.state_dir, lasting=True):
            raise Refused(
                f"--detach needs a server, and none is running in {self.state_dir};"
                " start `compass-runner serve` and `connect`, or pass --server URL"
            )

    def require_history(self) -> None:
        """For commands that add nothing: a mistyped folder is not to be made and found empty."""
        if not (self.url or self.db or any(self.state_dir.glob("*"))):
            raise Failed(
                f"nothing has run in {self.state_dir}; start with `compass-runner run` or `serve`,"
                " or pass --state-dir or --server"
            )

    def ask(self, request: Callable[[Client], Awaitable[T]], *, embed: bool = False) -> T:
        """Connect, make the request, and return its answer."""

        async def command(signals: ShutdownSignals) -> T:
            async with self.open_or_embed() if embed else self.open() as client:
                return await request(client)

        return run_command(command)
