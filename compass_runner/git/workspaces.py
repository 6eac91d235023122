"""Git workspaces: a clone for each container, and the way from there to the branch.

Each command can be cut short anywhere and sent again. The record is saved before the workspace or
the repository changes, and whether work has landed is read from the branch, never remembered.
"""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

import trio
from attrs import Factory, asdict, define

from ..engines.deletion import delete
from ..engines.interface import Container
from ..engines.source import copy_in, plain_paths
from ..protocol.errors import Code, CompassError
from ..protocol.workspaces import (
    Keep,
    Kept,
    Land,
    Landed,
    Merge,
    Merged,
    Merging,
    ReserveBranch,
    Reserved,
    Workspace,
)
from .mirror import GitUserConfig, Mirror, locate
from .worktree import MergeConflict, Worktree

VERSION = 1
_KEY = "Compass-Key"
# Not `_KEY`: kept work is unverified, and must not pass for landed if someone merges it.
_KEPT = "Compass-Kept"
_MAX_CONFLICTS = 1000


@define(kw_only=True)
class _Record:
    version: int = VERSION
    repository: str
    branch: str
    start: str | None
    # Never committed, and never overwritten.
    copied: list[str]
    habits: dict[str, str]
    # The commit that the workspace was filled from, its tree after set-up, and at the first merge.
    base: str
    set_up: str | None = None
    work: str | None = None
    # The tree of each submodule that set-up filled.
    submodules: dict[str, str] = Factory(dict)
    # The last merge: its key, the tip it was made on (`None` with no branch yet), and its commit.
    key: str | None = None
    onto: str | None = None
    merged: str | None = None
    kept: str | None = None


class Workspaces:
    """Keeps its mirrors and records in `folder`. Callers hold the container's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._mirrors: dict[str, Mirror] = {}
        self._clones: set[str] = set()

    def recover(self, containers: Collection[str]) -> None:
        """Delete what no container needs. Blocks."""
        for path in list(self._folder.glob("clones/*")):
            if path.name in containers:
                self._clones.add(path.name)
            else:
                delete(path)
        if not self._clones:
            delete(self._folder / "mirrors")

    async def fill(self, container: Container, wanted: Workspace, source: Path | None) -> None:
        """Give a new container what it was asked to start with."""
        copied = plain_paths(wanted.copy)
        if wanted.repository is not None and wanted.branch is not None:
            mirror = self._mirror(repository := locate(wanted.repository))
            await mirror.check_name(wanted.branch)
            base = await mirror.tip(wanted.branch) or await mirror.start(wanted.start)
            record = _Record(
                repository=repository,
                branch=wanted.branch,
                start=wanted.start,
                copied=list(copied),
                habits=asdict(await mirror.user_config()),
                base=base,
            )
            self._clones.add(container.name)
            await self._save(container, record)
            await self._worktree(container, record).fill(record.branch, base)
        if source is not None and not wanted.in_place:
            await trio.to_thread.run_sync(copy_in, source, copied, container.workspace)

    async def note_set_up(self, container: Container) -> None:
        """What set-up has left is not work, unless it is changed afterwards."""
        if container.name in self._clones:
            record = await self._load(container)
            record.set_up = await self._worktree(container, record).snapshot(record.base)
            record.submodules = await self._worktree(container, record).submodules(record.base)
            await self._save(container, record)

    async def forget(self, name: str) -> None:
        if name in self._clones:
            await trio.to_thread.run_sync(delete, self._place(name))
            self._clones.remove(name)

    async def reserve(self, command: ReserveBranch) -> Reserved:
        wanted = command.workspace
        if wanted.repository is None or wanted.branch is None:
            raise CompassError(Code.INVALID_ARGUMENT, "workspace needs a repository and a branch")
        mirror = self._mirror(locate(wanted.repository))
        await mirror.check_name(wanted.branch)
        return Reserved(await mirror.create(wanted.branch, await mirror.start(wanted.start)))

    async def act(self, container: Container, command: Merge | Land | Keep) -> object:
        record = await self._load(container)
        match command:
            case Merge():
                return await self._merge(container, record, command)
            case Land():
                return await self._land(record)
            case Keep():
                return await self._keep(container, record, command)

    async def _merge(self, container: Container, record: _Record, command: Merge) -> Merged:
        mirror = self._mirror(record.repository)
        onto, landed = await self._read_branch(record, command.key)
        record.key, record.onto, record.merged = command.key, onto, None
        if landed:
            await self._save(container, record)
            return Merged(Merging.LANDED, landed)
        tree = record.work = record.work or await self._snapshot(container, record)
        await self._save(container, record)

        tip, worktree = onto or record.base, self._worktree(container, record)
        if tip != record.base:
            work = await self._commit(record, tree, record.base, command)
            merged = await worktree.merge(record.base, tip, work)
            if isinstance(merged, MergeConflict):
                paths = merged.paths[:_MAX_CONFLICTS]
                readable = (os.fsencode(path).decode(errors="replace") for path in paths)
                return Merged(Merging.CONFLICT, conflicts=tuple(readable))
            tree = merged
        changed = tree != await mirror.git("rev-parse", f"{tip}^{{tree}}")
        commit = await self._commit(record, tree, tip, command) if changed else tip
        await worktree.move_to(record.branch, commit)
        record.merged = commit
        await self._save(container, record)
        return Merged(Merging.MERGED if changed else Merging.NO_CHANGES)

    async def _land(self, record: _Record) -> Landed:
        if record.merged == (record.onto or record.base):  # There were no changes.
            return Landed(record.merged)
        # A branch that has moved, perhaps by this very work, is not pushed to at all.
        tip, landed = await self._read_branch(record, record.key)
        if landed:
            return Landed(landed)
        if record.merged is None:
            raise CompassError(Code.FAILED_PRECONDITION, "there is no merge to land; merge first")
        if tip != record.onto:
            return Landed()
        if await self._mirror(record.repository).push(record.branch, record.merged, record.onto):
            return Landed(record.merged)
        return Landed((await self._read_branch(record, record.key))[1])

    async def _keep(self, container: Container, record: _Record, command: Keep) -> Kept:
        mirror = self._mirror(record.repository)
        await mirror.check_name(command.branch)
        if landed := (await self._read_branch(record, command.key))[1]:
            return Kept(landed=landed)
        if record.kept is None:
            tree = record.work or await self._snapshot(container, record)
            if tree == await mirror.git("rev-parse", f"{record.base}^{{tree}}"):
                return Kept()
            record.kept = await self._commit(record, tree, record.base, command)
            await self._save(container, record)
        return Kept(await mirror.create(command.branch, record.kept, reuse=True))

    async def _snapshot(self, container: Container, record: _Record) -> str:
        """The tree of the work. Set-up's untouched set_up_only count as copies from here on."""
        tree = await self._worktree(container, record).snapshot(record.base)
        await self._refuse_work_in_submodules(container, record)
        if record.set_up is not None:
            mirror = self._mirror(record.repository)
            set_up_only = await mirror.differences(record.base, record.set_up)
            set_up_only -= await mirror.differences(record.set_up, tree)
            # A file that set-up deleted may be a folder of work by now.
            for path in await mirror.differences(record.base, tree) - set_up_only:
                set_up_only -= set(map(str, PurePosixPath(path).parents))
            if set_up_only:
                record.copied += set_up_only
                return await self._worktree(container, record).snapshot(record.base)
        return tree

    async def _refuse_work_in_submodules(self, container: Container, record: _Record) -> None:
        """No commit of ours can hold it, so it would vanish with the container."""
        found = await self._worktree(container, record).submodules(record.base)
        for path, tree in found.items():
            if tree != record.submodules.get(path):
                name = os.fsencode(path).decode(errors="replace")
                raise CompassError(
                    Code.FAILED_PRECONDITION,
                    f"files changed in the submodule {name}, where work cannot be committed;"
                    " run the plan in that repository, or to only read it, fill it with --setup",
                )

    async def _read_branch(self, record: _Record, key: str | None) -> tuple[str | None, str | None]:
        """The branch's tip, and the commit on it that has `key`."""
        mirror = self._mirror(record.repository)
        tip = await mirror.tip(record.branch)
        return tip, tip and key and await mirror.find(_KEY, key, tip, record.start)

    async def _commit(self, record: _Record, tree: str, parent: str, command: Merge | Keep) -> str:
        trailer = _KEY if isinstance(command, Merge) else _KEPT
        message = f"{command.message.strip() or command.key}\n\n{trailer}: {command.key}\n"
        mirror = self._mirror(record.repository)
        return await mirror.commit(tree, parent, message, GitUserConfig(**record.habits))

    def _mirror(self, location: str) -> Mirror:
        if location not in self._mirrors:
            name = hashlib.sha256(os.fsencode(location)).hexdigest()[:32]
            self._mirrors[location] = Mirror(self._folder / "mirrors" / name, location)
        return self._mirrors[location]

    def _worktree(self, container: Container, record: _Record) -> Worktree:
        mirror, place = self._mirror(record.repository), self._place(container.name)
        habits = GitUserConfig(**record.habits)
        return Worktree(mirror, container.workspace, place, record.copied, habits)

    def _place(self, name: str) -> Path:
        return self._folder / "clones" / name

    async def _save(self, container: Container, record: _Record) -> None:
        def save(place: Path) -> None:
            # Private, since the repository's URL may hold a password.
            place.mkdir(0o700, parents=True, exist_ok=True)
            with open(place / "draft.json", "w", encoding="ascii") as draft:
                json.dump(asdict(record), draft)
                draft.flush()
                os.fsync(draft)
            os.replace(draft.name, place / "record.json")

        await trio.to_thread.run_sync(save, self._place(container.name))

    async def _load(self, container: Container) -> _Record:
        if container.name not in self._clones:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"{container.name} was not provisioned from a repository"
            )
        path = self._place(container.name) / "record.json"
        try:
            fields = json.loads(await trio.Path(path).read_bytes())
            if fields["version"] <= VERSION:
                return _Record(**fields)
            problem = "is of a later format; upgrade compass-runner"
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            problem = f"is missing or damaged; the work is still in {container.workspace}"
        raise CompassError(Code.FAILED_PRECONDITION, f"{path} {problem}")
