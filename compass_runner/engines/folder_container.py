"""The part of a container that both built-in engines share: its folder and its tags."""

import abc
from collections.abc import Mapping

from ..protocol.bundle import File
from . import tags
from .folder import Folder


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
