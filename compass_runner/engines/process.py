"""The process engine: a container is a folder, and ordinary processes that start in it.

It is not a sandbox. Its processes can do whatever the runner's user can.
"""

import logging
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import trio

from ..protocol.errors import Code, CompassError
from . import tags
from .child import Child
from .folder import Folder
from .folder_container import FolderContainer, Folders
from .interface import Container, Paths, Process
from .linux import require_linux
from .user_tools import UserTools, find_user_tools

logger = logging.getLogger(__name__)

# A child waits here until it is tagged. If the runner dies first, the read fails and nothing runs.
_WAIT_FOR_TAG = ("/bin/sh", "-c", 'read -r _ && exec "$@"', "sh")
_ROLL_BACK_SECONDS = 30


class ProcessEngine:
    """An engine whose containers are folders, with ordinary processes. It is not a sandbox.

    `root` is the folder that holds each container's workspace and home. It is made when first
    needed, and only one runner may use it at a time. A runner calls its `engine` argument with
    that folder, so `engine=ProcessEngine` is enough.

    A process gets its container's own HOME. Of this program's environment, as it is when the engine
    is made, it inherits PATH, the locale and what finds the user's tools, proxies and package
    indexes, but no keys. With `cache`, the containers share package downloads in that folder.

    Raises `CompassError` on a system other than Linux.
    """

    def __init__(
        self, root: str | os.PathLike[str], *, cache: str | os.PathLike[str] | None = None
    ) -> None:
        require_linux("process")
        self._folders = Folders(Path(root).absolute())
        self._cache = None if cache is None else Path(cache).absolute()
        self._environ = dict(os.environ)
        self._tools: UserTools | None = None

    async def _user_tools(self) -> UserTools:
        if self._tools is None:
            found = await trio.to_thread.run_sync(find_user_tools, self._environ, self._cache)
            self._tools = self._tools or found  # Another task may have been faster.
        return self._tools

    async def create(self, name: str, borrowed: Path | None = None) -> Container:
        """Make a container. If this fails or is cancelled, nothing is left."""
        tools = await self._user_tools()
        folder = await self._folders.create(name, borrowed)
        try:
            if tools.files or tools.links:
                await trio.to_thread.run_sync(tools.fill, folder.home)
        except BaseException:
            with trio.move_on_after(_ROLL_BACK_SECONDS, shield=True):
                await self._folders.discard(folder)
            raise
        return _ProcessContainer(folder, tools)

    async def recover(self) -> Sequence[Container]:
        """End an earlier runner's processes, and return its committed containers.

        The others are deleted. What cannot be cleaned up is logged.
        """

        async def end_orphans(folder: Folder) -> None:
            try:
                await tags.end(tags.of_container(folder.tag), tags.ORPHAN_GRACE)
            except (OSError, CompassError) as error:
                logger.error("could not end the processes of %s: %s", folder.path, error)

        folders = await Folder.find_all(self._folders.root)
        async with trio.open_nursery() as nursery:
            for folder in folders:
                nursery.start_soon(
                    end_orphans if folder.committed else self._folders.discard, folder
                )
        return [
            _ProcessContainer(folder, await self._user_tools())
            for folder in folders
            if folder.committed
        ]


class _ProcessContainer(FolderContainer):
    """A folder, and the local processes that were started in it."""

    def __init__(self, folder: Folder, tools: UserTools) -> None:
        super().__init__(folder)
        self.paths = Paths(*map(PurePosixPath, (folder.workspace, folder.home, folder.files)))
        self._env = {**tools.env, "HOME": str(folder.home), "COMPASS_CONTAINER": self.name}
        # The engine's containers share these, so that each is logged once.
        self._warnings = tools.warnings
        self._children: set[trio.Process] = set()
        # While these are equal there is no process, and /proc need not be read.
        self._spawned = self._ended = 0

    async def share(self, folders: Sequence[Path]) -> Sequence[PurePosixPath]:
        return [PurePosixPath(folder) for folder in folders]

    async def listen(self) -> trio.SocketListener:
        # The user's proxy could not reach the port, and must not see what is sent to it.
        for name, other in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
            hosts = self._env.get(name) or self._env.get(other) or "127.0.0.1"
            is_listed = hosts == "*" or "127.0.0.1" in hosts.split(",")
            self._env[name] = hosts if is_listed else f"{hosts},127.0.0.1"
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        return listener

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> Process:
        # A process with no variables is one of the runner's own short scripts.
        for name in sorted(self._warnings.keys() - env.keys()) if env else ():
            logger.warning("%s", self._warnings.pop(name))
        tag = self._take_tag()
        try:
            child = await trio.lowlevel.open_process(
                [*_WAIT_FOR_TAG, *argv],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._folder.workspace,
                env={**self._env, **_as_utf8(env), **tags.environment(tag)},
                # A Ctrl-C on the runner's terminal must reach only the runner.
                start_new_session=True,
            )
        except ValueError as error:
            raise CompassError(
                Code.INVALID_ARGUMENT, f"bad argument or variable: {error}"
            ) from None
        except FileNotFoundError as error:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"{error.filename} is gone; remove the container and provision it again",
            ) from None

        process = Child(child, tag)
        try:
            if self._destroyed:
                raise CompassError(Code.NOT_FOUND, f"the container {self.name} was removed")
            self._children -= {old for old in self._children if old.poll() is not None}
            self._children.add(child)
            self._spawned += 1
            tags.attach(child.pid, tag)
            os.write(process.stdin.fileno(), b"\n")
        except BaseException:
            process.close()
            child.kill()
            with trio.move_on_after(5, shield=True):
                await child.wait()
            raise
        return process

    async def end_processes(self, grace: float) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._ended != (spawned := self._spawned):
            await tags.end(self._tags, grace, self._children)
            self._ended = spawned
        await trio.lowlevel.cancel_shielded_checkpoint()


def _as_utf8(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` in a form that the child receives as UTF-8.

    Python encodes an environment by the locale, which may not have these characters.
    """
    return {
        name: os.fsdecode(value.encode(errors="surrogateescape")) for name, value in env.items()
    }
