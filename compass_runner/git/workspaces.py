"""What a runner calls to fill its containers' workspaces and to carry out the git commands."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import trio

from ..engines.deletion import delete
from ..engines.interface import Container
from ..protocol.errors import Code, CompassError
from ..protocol.workspaces import Keep, Land, Merge, ReserveBranch, Reserved, Workspace
from .clone import Clone
from .copies import copy_in, plain_paths
from .mirror import Mirror, locate
from .record import CloneRecord


class Workspaces:
    """A runner's git state, kept in `folder`: a mirror per repository and a record per clone.

    Whoever calls a method for a container holds that container's lock. A method that is cancelled
    can be called again. Git is run only for workspaces that have a repository.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._mirrors: dict[str, Mirror] = {}
        self._clones: set[str] = set()

    def recover(self, containers: Collection[str]) -> None:
        """Find the clones of `containers` after a restart, and delete the rest. This blocks."""
        for path in list(self._folder.glob("clones/*")):
            if path.name in containers:
                self._clones.add(path.name)
            else:
                delete(path)
        for path in self.unused_mirrors(containers):
            delete(path)
        with suppress(OSError):  # It is missing, or not empty.
            (self._folder / "mirrors").rmdir()

    def unused_mirrors(self, containers: Collection[str]) -> list[Path]:
        """Return the mirrors that none of `containers` needs. This blocks."""
        unused = set(self._folder.glob("mirrors/*"))
        for folder in filter(Path.exists, map(self._clone_folder, containers)):
            try:
                unused.discard(self._mirror_path(CloneRecord.load(folder, folder).repository))
            except CompassError:  # Its work may be in any of them.
                return []
        return sorted(unused)

    async def fill(self, container: Container, wanted: Workspace, source: Path | None) -> None:
        """Give a new container the clone that it asked for, and its copies from `source`.

        If this fails or is cancelled, the caller destroys the container and calls `forget`.
        """
        copied = plain_paths(wanted.copy)
        if wanted.repository is not None and wanted.branch is not None:
            mirror = self._mirror(repository := locate(wanted.repository))
            await mirror.check_name(wanted.branch)
            base = await mirror.tip(wanted.branch) or await mirror.start(wanted.start)
            record = CloneRecord(
                repository=repository,
                branch=wanted.branch,
                start=wanted.start,
                copied=list(copied),
                user_config=await mirror.user_config(),
                base=base,
            )
            self._clones.add(container.name)
            folder = self._clone_folder(container.name)
            await Clone(mirror, container.workspace, folder, record).fill()
        if source is not None and not wanted.in_place:
            await trio.to_thread.run_sync(copy_in, source, copied, container.workspace)

    async def note_set_up(self, container: Container) -> None:
        """Record what set-up left in a clone, so that it is not taken for the step's work."""
        if container.name in self._clones:
            await (await self._load(container)).note_set_up()

    async def forget(self, name: str) -> None:
        """Delete what is kept for the container `name`, if anything is."""
        if name in self._clones:
            await trio.to_thread.run_sync(delete, self._clone_folder(name))
            self._clones.remove(name)

    async def reserve(self, command: ReserveBranch) -> Reserved:
        """Create the plan's branch under the first free name, and return that name."""
        wanted = command.workspace
        if wanted.repository is None or wanted.branch is None:
            raise CompassError(Code.INVALID_ARGUMENT, "workspace needs a repository and a branch")
        mirror = self._mirror(locate(wanted.repository))
        await mirror.check_name(wanted.branch)
        return Reserved(await mirror.create(wanted.branch, await mirror.start(wanted.start)))

    async def act(self, container: Container, command: Merge | Land | Keep) -> object:
        """Carry out `command` on a clone. Raises `FAILED_PRECONDITION` for any other workspace."""
        clone = await self._load(container)
        match command:
            case Merge():
                return await clone.merge(command)
            case Land():
                return await clone.land()
            case Keep():
                return await clone.keep(command)

    async def record(self, name: str, workspace: Path) -> CloneRecord:
        """Read the record of a container's clone. Raises `FAILED_PRECONDITION` if it has none."""
        return await trio.to_thread.run_sync(CloneRecord.load, self._clone_folder(name), workspace)

    async def _load(self, container: Container) -> Clone:
        if container.name not in self._clones:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"{container.name} was not provisioned from a repository"
            )
        folder = self._clone_folder(container.name)
        record = await self.record(container.name, container.workspace)
        return Clone(self._mirror(record.repository), container.workspace, folder, record)

    def _mirror(self, location: str) -> Mirror:
        if location not in self._mirrors:
            self._mirrors[location] = Mirror(self._mirror_path(location), location)
        return self._mirrors[location]

    def _mirror_path(self, location: str) -> Path:
        return self._folder / "mirrors" / hashlib.sha256(os.fsencode(location)).hexdigest()[:32]

    def _clone_folder(self, name: str) -> Path:
        return self._folder / "clones" / name
