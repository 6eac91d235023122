"""What the runner needs from an engine.

An engine refuses with a `CompassError`; an `OSError` is translated by the runner.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

import trio
from attrs import frozen

from ..protocol.bundle import File


@frozen
class Paths:
    """A container's folders, as its processes see them."""

    workspace: PurePosixPath
    home: PurePosixPath
    # What the runner hands in: scripts, history, config, secrets. Not for the agent to write.
    files: PurePosixPath


class Output(Protocol):
    """The reading end of a process's stdout or stderr."""

    async def receive_some(self, max_bytes: int) -> bytes:
        """The next bytes, or `b""` once every writer has gone. Cancelling it loses nothing."""

    def unread(self) -> int:
        """How many bytes can be received without waiting."""


class Process(Protocol):
    """A process in a container. Whoever spawned it must `close` it."""

    @property
    def stdin(self) -> trio.abc.SendStream: ...

    @property
    def stdout(self) -> Output: ...

    @property
    def stderr(self) -> Output: ...

    async def wait(self) -> int:
        """Wait for the process, not for its children. Death by signal N is `-N`."""

    async def end(self, grace: float) -> None:
        """End it and everything it started: TERM, then KILL after `grace` seconds."""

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
        """Replace the file `paths.files / name` in one step."""

    async def append(self, name: str, data: bytes) -> None:
        """Add to the end of a file that was `put`."""

    async def put_tree(self, name: str, files: Mapping[str, File]) -> None:
        """Replace the folder `paths.files / name` in one step."""

    async def commit(self) -> None:
        """Provision is complete: from now on `Engine.recover` keeps this container."""

    async def end_processes(self, grace: float) -> None:
        """End every process: TERM, then KILL after `grace` seconds. The container stays usable."""

    async def destroy(self) -> None:
        """Kill every process, then delete everything inside and nothing outside."""


class Engine(Protocol):
    """Makes containers, and finds them again after a restart."""

    async def create(self, name: str, borrowed: Path | None = None) -> Container:
        """Make a container. If this fails or is cancelled, nothing is left.

        Its workspace is empty; or it is the folder `borrowed`, which is never deleted.
        """

    async def recover(self) -> Sequence[Container]:
        """End an earlier runner's processes, delete its half-made containers, return the rest."""
