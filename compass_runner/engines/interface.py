"""The protocols that an engine implements.

An engine refuses a request by raising `CompassError`. It may also let an `OSError` escape, which
the runner translates.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path, PurePosixPath
from typing import Protocol, runtime_checkable

import trio
from attrs import frozen

from ..protocol.bundle import File


@frozen
class Paths:
    """A container's folders, as its processes see them."""

    workspace: PurePosixPath
    home: PurePosixPath
    # The runner puts scripts, history, config and secrets here. The agent should only read them.
    files: PurePosixPath


class Output(Protocol):
    """The reading end of a process's stdout or stderr."""

    async def receive_some(self, max_bytes: int) -> bytes:
        """Return the next bytes, or `b""` once every writer has closed the pipe.

        If this is cancelled, no bytes are lost.
        """

    def unread(self) -> int:
        """Return how many bytes can be received without waiting."""


class Process(Protocol):
    """A process in a container. Whoever spawned it must `close` it."""

    @property
    def stdin(self) -> trio.abc.SendStream: ...

    @property
    def stdout(self) -> Output: ...

    @property
    def stderr(self) -> Output: ...

    async def wait(self) -> int:
        """Wait for the process, but not for its children, and return its exit code.

        Death by signal N is returned as `-N`.
        """

    async def end(self, grace: float) -> None:
        """End the process and all that it started: TERM, then KILL after `grace` seconds."""

    def close(self) -> None:
        """Close our ends of its pipes."""


class Container(Protocol):
    """A workspace and a home, and the processes that run in them."""

    @property
    def name(self) -> str: ...

    @property
    def paths(self) -> Paths: ...

    @property
    def workspace(self) -> Path:
        """The workspace, as the runner sees it."""

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> Process:
        """Start a process in the workspace, with `env` on top of the engine's few basics.

        If this is cancelled, no process is left.
        """

    async def put(self, name: str, data: bytes) -> None:
        """Create or replace the file `paths.files / name` atomically."""

    async def append(self, name: str, data: bytes) -> None:
        """Add `data` to the end of a file that `put` wrote."""

    async def put_tree(self, name: str, files: Mapping[str, File]) -> None:
        """Create or replace the folder `paths.files / name` atomically."""

    async def commit(self) -> None:
        """Mark the provision as complete. From now on, `Engine.recover` keeps this container."""

    async def end_processes(self, grace: float) -> None:
        """End every process: TERM, then KILL after `grace` seconds. The container stays usable."""

    async def destroy(self) -> None:
        """Kill every process, then delete everything inside the container and nothing outside."""


@runtime_checkable
class SharesFolders(Protocol):
    """A container may implement this too. Otherwise its clone gets a copy of the history."""

    async def share(self, folders: Sequence[Path]) -> Sequence[PurePosixPath]:
        """Let its processes read these folders of the runner's, and return where they see each.

        This is called before the first `spawn`, and holds after a restart too. A sandbox must not
        let its processes write to them.
        """


@runtime_checkable
class OpensPorts(Protocol):
    """A container may implement this too. Otherwise its sessions cannot have a gateway."""

    async def listen(self) -> trio.SocketListener:
        """Listen on a free port of 127.0.0.1, as the container's processes see that address.

        It is reachable until the next `end_processes`. The caller must close it.
        """


@runtime_checkable
class LimitsHosts(Protocol):
    """A container may implement this too, if a proxy is its way to the network."""

    def open_proxy(self, on_refusal: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """Serve the processes that are spawned during the block. One block is open at a time.

        For each refused connection, `on_refusal` gets a phrase that names the host and the fix.
        """

    def allow_providers(self, urls: Sequence[str]) -> None:
        """Allow the hosts of these URLs too, until the open block ends."""


class Engine(Protocol):
    """Makes containers, and finds them again after a restart."""

    async def create(self, name: str, borrowed: Path | None = None) -> Container:
        """Make a container. If this fails or is cancelled, nothing is left.

        Its workspace is empty; or it is the folder `borrowed`, which is never deleted.
        """

    async def recover(self) -> Sequence[Container]:
        """Return the committed containers that an earlier runner left.

        First end all of that runner's processes, and delete the containers that it did not commit.
        """
