"""What a runner calls to fill its containers' workspaces and to carry out the git commands."""

import hashlib
import logging
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TypeVar

import trio
from attrs import evolve

from ..artifacts.unpack import Tracked, Unpacked
from ..engines.deletion import delete
from ..engines.interface import Container, SharesFolders
from ..protocol.diffs import DiffPage, ReadDiff
from ..protocol.errors import Code, CompassError
from ..protocol.peers import PatchChunk
from ..protocol.workspaces import Keep, Land, Merge, Reopen, ReserveBranch, Reserved, Workspace
from . import patches, restored, secrets
from .branches import Reservations, check_name
from .clone import Clone
from .command import GitFailed
from .copies import copy_in, plain_paths
from .diff_pages import read_page
from .layout import object_folders
from .mirror import Mirror
from .record import CloneRecord
from .repository import HEADS, Repository, locate

logger = logging.getLogger(__name__)
T = TypeVar("T")
# Checking a mirror reads its whole history, so it is not done for these failures.
_NOT_DAMAGE = re.compile(r"^(pushing|uploading) |\bfilter '|\bsign|CRLF")


class Workspaces:
    """A runner's git state in `folder`: a record per clone, and a mirror per remote repository.

    Whoever calls a method for a container holds that container's lock. A method that is cancelled
    can be called again. Git is run only for workspaces that have a repository.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._reservations = Reservations(self._folder / "reserved")
        self._repositories: dict[str, Repository] = {}
        self._mirrors: dict[str, Mirror] = {}
        self._diffing = trio.CapacityLimiter(2)
        # Maps the name of each container that has a clone to the secrets of its sessions.
        self._clones: dict[str, list[Collection[str]]] = {}
        # The digests of the secrets of each other container, which has no record to keep them in.
        self._unrecorded: dict[str, set[str]] = {}

    def recover(self, containers: Collection[str]) -> None:
        """Find the clones of `containers` after a restart, and delete the rest. This blocks."""
        for path in list(self._folder.glob("clones/*")):
            if path.name in containers:
                self._clones[path.name] = []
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
                record = CloneRecord.load(folder, folder)
            except CompassError:  # It may need any of them.
                return []
            unused.discard(self._mirror_path(record.repository))
            if record.uses_old_mirror:
                unused.discard(self._old_mirror_path(record.repository))
        return sorted(unused)

    async def fill(
        self,
        container: Container,
        wanted: Workspace,
        source: Path | None,
        commit: str | None = None,
    ) -> None:
        """Give a new container the clone that it asked for, and its copies from `source`.

        The clone begins at `commit`, if that is given. If this fails or is cancelled, the caller
        destroys the container and calls `forget`.
        """
        copied = plain_paths(wanted.copy)
        if wanted.repository is not None:
            self._clones[container.name] = []
            await self._with_repository(
                locate(wanted.repository),
                lambda found: self._clone(found, container, wanted, copied, commit),
            )
        if source is not None and not wanted.in_place:
            await trio.to_thread.run_sync(copy_in, source, copied, container.workspace)
            if container.name in self._clones:
                await self._with_clone(container, Clone.note_copies)

    async def _clone(
        self,
        repository: Repository,
        container: Container,
        wanted: Workspace,
        copied: Iterable[str],
        commit: str | None,
    ) -> None:
        branch, refs = str(wanted.branch), await repository.refs()
        if (tip := refs.get(HEADS + branch)) is None:
            await check_name(branch)
        tip = None if commit else tip
        base = tip or await repository.resolve(commit or wanted.start or wanted.base)
        record = CloneRecord(
            repository=repository.location,
            branch=branch,
            base=base,
            start=wanted.since or wanted.start or (None if tip else base),
            copied=list(copied),
        )
        clone = Clone(repository, container.workspace, self._clone_folder(container.name), record)
        await clone.borrow([repository.common_dir / "objects"])
        record.shared = await _share(container, clone.objects)
        if record.shared is not None:
            record.has_filters = PurePath(container.paths.workspace) == container.workspace
        await clone.fill(refs, wanted.holds)
        if not wanted.holds:
            await self._reservations.confirm(repository, branch)

    async def base_of(self, container: Container) -> str | None:
        """Return the commit that a clone's work is on, or None for any other workspace."""
        is_clone = container.name in self._clones
        return (await self._read_record(container)).base if is_clone else None

    async def note_set_up(self, container: Container) -> None:
        """Record what set-up left in a clone, so that it is not taken for the step's work."""
        if container.name in self._clones:
            await self._with_clone(container, Clone.note_set_up)

    async def note_secrets(self, container: Container, values: Collection[str]) -> None:
        """Keep these out of a clone's commits, and any that are added to the collection later."""
        if (known := self._clones.get(container.name)) is not None:
            if not any(values is each for each in known):
                known.append(values)
            if values:
                await self._read_record(container)
        elif values:
            self._unrecorded.setdefault(container.name, set()).update(secrets.digests(values))

    async def secrets_of(self, container: Container) -> list[str]:
        """Return the digests of what `note_secrets` was given. Only a clone's survive a restart."""
        if container.name in self._clones:
            return (await self._read_record(container)).secrets
        return list(self._unrecorded.get(container.name, ()))

    async def tracked(self, container: Container) -> Tracked:
        """Return what git has in the workspace, as of its last merge if it has had one."""
        if container.name not in self._clones:
            return Tracked()
        return await self._with_clone(container, Clone.tracked)

    async def note_restored(self, container: Container, unpacked: Unpacked) -> None:
        """Record the artifacts in a clone, so that they are not taken for the step's work."""
        if container.name in self._clones:
            folder = self._clone_folder(container.name)
            await trio.to_thread.run_sync(restored.save, folder, container.workspace, unpacked)

    async def forget(self, name: str) -> None:
        """Delete what is kept for the container `name`, if anything is."""
        self._unrecorded.pop(name, None)
        if name in self._clones:
            await trio.to_thread.run_sync(delete, self._clone_folder(name))
            del self._clones[name]

    async def reserve(self, command: ReserveBranch) -> Reserved:
        """Create the plan's branch under the first free name, and return that name."""
        wanted = command.workspace
        if wanted.repository is None or wanted.branch is None:
            raise CompassError(Code.INVALID_ARGUMENT, "workspace needs a repository and a branch")
        await check_name(wanted.branch)
        return await self._with_repository(
            locate(wanted.repository),
            lambda repository: self._reservations.reserve(repository, wanted, command.key),
        )

    async def act(self, container: Container, command: Merge | Land | Keep | Reopen) -> object:
        """Carry out `command` on a clone. Raises `FAILED_PRECONDITION` for any other workspace."""
        self._require_clone(container)
        match command:
            case Merge():
                return await self._with_clone(container, lambda clone: clone.merge(command))
            case Land():
                return await self._with_clone(container, lambda clone: clone.land(command))
            case Keep():
                return await self._with_clone(container, lambda clone: clone.keep(command))
            case Reopen():
                return await self._with_clone(container, lambda clone: clone.reopen(command))

    async def read_patch(self, container: Container, offset: int) -> PatchChunk:
        """Return a chunk of a patch with a clone's changes. At `offset` 0, make the patch anew."""
        self._require_clone(container)
        if offset == 0:
            return await self._with_clone(container, Clone.make_patch)
        folder = self._clone_folder(container.name)
        return await trio.to_thread.run_sync(patches.read, folder, offset)

    def _require_clone(self, container: Container) -> None:
        if container.name not in self._clones:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"{container.name} was not provisioned from a repository"
            )

    async def read_diff(self, command: ReadDiff) -> DiffPage:
        """Return a page of a diff. A remote repository is read through its mirror."""

        async def read(repository: Repository) -> DiffPage:
            if repository.mirror is None:
                return await read_page(command)
            await repository.mirror.update()
            return await read_page(evolve(command, repository=str(repository.mirror.path)))

        async with self._diffing:
            return await self._with_repository(locate(command.repository), read)

    async def record(self, name: str, workspace: Path) -> CloneRecord:
        """Read the record of a container's clone. Raises `FAILED_PRECONDITION` if it has none."""
        return await trio.to_thread.run_sync(CloneRecord.load, self._clone_folder(name), workspace)

    async def _read_record(self, container: Container) -> CloneRecord:
        """Read a clone's record, after adding the secrets that it lacks."""
        record = await self.record(container.name, container.workspace)
        known = secrets.digests(each for values in self._clones[container.name] for each in values)
        if new := known.difference(record.secrets):
            record.secrets += new
            await trio.to_thread.run_sync(record.save, self._clone_folder(container.name))
        return record

    async def _with_clone(self, container: Container, use: Callable[[Clone], Awaitable[T]]) -> T:
        record, folder = await self._read_record(container), self._clone_folder(container.name)
        unused = [record]

        async def in_repository(repository: Repository) -> T:
            # A second try must not see what the first has changed and not saved.
            record = unused.pop() if unused else await self._read_record(container)
            clone = Clone(repository, container.workspace, folder, record)
            if record.uses_old_mirror:
                old = self._old_mirror_path(record.repository)
                await clone.borrow([repository.common_dir / "objects", old / "objects"])
            return await use(clone)

        return await self._with_repository(record.repository, in_repository)

    async def _with_repository(self, location: str, use: Callable[[Repository], Awaitable[T]]) -> T:
        """Call `use`. If git fails and the mirror turns out damaged, call it once more."""
        try:
            return await use(await self._open(location))
        except GitFailed as error:
            self._repositories.pop(location, None)  # It may have been moved or replaced.
            mirror = self._mirrors.get(location)
            is_denied = error.code == Code.PERMISSION_DENIED
            has_other_cause = error.code.transient or is_denied or _NOT_DAMAGE.search(error.message)
            if has_other_cause or mirror is None or not await mirror.rebuild_if_damaged():
                raise
        return await use(await self._open(location))

    async def _open(self, location: str) -> Repository:
        if location not in self._repositories:
            mirror = None
            if not await trio.to_thread.run_sync(_is_users_folder, location):
                mirror = Mirror(self._mirror_path(location), location)
                mirror = self._mirrors.setdefault(location, mirror)
            self._repositories[location] = await Repository.open(location, mirror)
        return self._repositories[location]

    def _mirror_path(self, location: str) -> Path:
        name = hashlib.sha256(os.fsencode(location)).hexdigest()[:32]
        return self._folder / "mirrors" / f"{name}.git"

    def _old_mirror_path(self, location: str) -> Path:
        """Return where clones of format 1 have their objects."""
        return self._mirror_path(location).with_suffix("")

    def _clone_folder(self, name: str) -> Path:
        return self._folder / "clones" / name


async def _share(container: Container, objects: Path) -> list[str] | None:
    """Return where the container sees `objects` and all that it borrows, or None if it cannot."""
    if not isinstance(container, SharesFolders):
        return None
    folders = await trio.to_thread.run_sync(object_folders, objects)
    try:
        return list(map(str, await container.share(folders)))
    except CompassError as error:
        if error.code != Code.FAILED_PRECONDITION:
            raise
        logger.warning("%s gets a copy of the history: %s", container.name, error.message)
        return None


def _is_users_folder(location: str) -> bool:
    """Return whether `location` is a folder whose git config can be trusted. This blocks.

    One inside a runner's container has a config that an agent wrote, so it is treated as remote.
    """
    if not (location.startswith("/") and os.path.isdir(location)):
        return False
    above = Path(location).resolve().parents
    return not any(each.name == "containers" and each.with_name("spool").is_dir() for each in above)
