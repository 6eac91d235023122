"""The part of a container that both built-in engines share: its folder and its tags."""

import abc
import logging
from collections.abc import Mapping
from pathlib import Path

from ..protocol.bundle import File
from ..protocol.errors import CompassError
from . import tags
from .folder import Folder

logger = logging.getLogger(__name__)


class Folders:
    """Makes an engine's folders under `root`, and deletes those that never became containers."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._undeleted: dict[str, Folder] = {}

    async def create(self, name: str, borrowed: Path | None) -> Folder:
        """Make a pending folder, in place of any that `discard` could not delete."""
        if name in self._undeleted:
            await self._delete(self._undeleted[name])
        return await Folder.create(self.root, name, borrowed)

    async def discard(self, folder: Folder) -> None:
        """End the folder's processes and delete it. A failure is only logged."""
        self._undeleted[folder.path.name] = folder
        try:
            await self._delete(folder)
        except (OSError, CompassError) as error:
            logger.error("could not clean up the container in %s: %s", folder.path, error)

    async def _delete(self, folder: Folder) -> None:
        await tags.end(tags.of_container(folder.tag), tags.ORPHAN_GRACE)
        await folder.delete()
        del self._undeleted[folder.path.name]


class FolderContainer(abc.ABC):
    """A container whose only persistent state is a folder. A subclass runs its processes."""

    def __init__(self, folder: Folder) -> None:
        self.name = folder.path.name
        self.workspace = folder.workspace
        self._folder = folder
        self._tags = tags.of_container(folder.tag)
        self._next_tag = 0
        self._destroyed = False

    def _take_tag(self) -> int:
        tag = self._tags[self._next_tag % len(self._tags)]
        self._next_tag += 1
        return tag

    async def put(self, name: str, data: bytes) -> None:
        await self._folder.put(name, data)

    async def append(self, name: str, data: bytes) -> None:
        await self._folder.append(name, data)

    async def put_tree(self, name: str, files: Mapping[str, File]) -> None:
        await self._folder.put_tree(name, files)

    async def commit(self) -> None:
        await self._folder.commit()

    @abc.abstractmethod
    async def end_processes(self, grace: float) -> None: ...

    async def destroy(self) -> None:
        self._destroyed = True
        await self.end_processes(0)
        await self._folder.delete()
