"""Takes the work in one container's clone to the branch: merge, then land, or else keep.

The first `merge` takes a snapshot of the workspace, and that tree is the work from then on. Each
`merge` puts the work on top of the branch's tip as one commit, and checks that commit out, so that
the step's check sees what would land. `land` pushes it, but only if the branch is still at that
tip; otherwise the caller merges again. `keep` puts the unmerged work on a branch of its own.

Each of these may be cancelled or killed at any point, and then sent again. Two rules make that
safe. The record is saved before the workspace or the repository changes. And whether work has
landed is never remembered: it is read from the branch, where the commit's message has its key.
"""

from pathlib import Path, PurePosixPath

import trio

from ..protocol.errors import Code, CompassError
from ..protocol.workspaces import Keep, Kept, Landed, Merge, Merged, Merging
from .mirror import Mirror
from .paths import readable
from .record import CloneRecord
from .worktree import MergeConflict, Worktree

_KEY = "Compass-Key"
# Kept work is unverified. With its own trailer, it cannot pass for landed if someone merges it.
_KEPT = "Compass-Kept"
_MAX_CONFLICTS = 1000


class Clone:
    """One container's clone, for the length of one command. Its record is saved in `folder`."""

    def __init__(self, mirror: Mirror, workspace: Path, folder: Path, record: CloneRecord) -> None:
        self._mirror = mirror
        self._workspace = workspace
        self._folder = folder
        self._record = record

    async def fill(self) -> None:
        """Save the record, and check out its base commit in the empty workspace."""
        await self._save()
        await self._worktree().fill(self._record.branch, self._record.base)

    async def note_set_up(self) -> None:
        """Record what set-up left, which counts as work only if it is changed afterwards."""
        record = self._record
        record.set_up = await self._worktree().snapshot(record.base)
        record.submodules = await self._worktree().submodules(record.base)
        await self._save()

    async def merge(self, command: Merge) -> Merged:
        """Make the workspace hold the work merged with the branch's tip, unless they conflict."""
        record = self._record
        onto, landed = await self._read_branch(command.key)
        record.key, record.onto, record.merged = command.key, onto, None
        if landed:
            await self._save()
            return Merged(Merging.LANDED, landed)
        tree = record.work = record.work or await self._snapshot()
        await self._save()

        tip, worktree = onto or record.base, self._worktree()
        if tip != record.base:
            work = await self._commit(tree, record.base, command)
            merged = await worktree.merge(record.base, tip, work)
            if isinstance(merged, MergeConflict):
                paths = merged.paths[:_MAX_CONFLICTS]
                return Merged(Merging.CONFLICT, conflicts=tuple(map(readable, paths)))
            tree = merged
        changed = tree != await self._mirror.tree_of(tip)
        commit = await self._commit(tree, tip, command) if changed else tip
        await worktree.move_to(record.branch, commit)
        record.merged = commit
        await self._save()
        return Merged(Merging.MERGED if changed else Merging.NO_CHANGES)

    async def land(self) -> Landed:
        """Push the last merge. The answer has no commit if the branch has moved since.

        Raises `FAILED_PRECONDITION` if there is no merge to land.
        """
        record = self._record
        if record.merged == (record.onto or record.base):  # There were no changes.
            return Landed(record.merged)
        # A branch that has moved, perhaps by this very work, is not pushed to at all.
        tip, landed = await self._read_branch(record.key)
        if landed:
            return Landed(landed)
        if record.merged is None:
            raise CompassError(Code.FAILED_PRECONDITION, "there is no merge to land; merge first")
        if tip != record.onto:
            return Landed()
        if await self._mirror.push(record.branch, record.merged, record.onto):
            return Landed(record.merged)
        return Landed((await self._read_branch(record.key))[1])

    async def keep(self, command: Keep) -> Kept:
        """Put the work on a new branch, unless there is none or it has landed."""
        record = self._record
        await self._mirror.check_name(command.branch)
        if landed := (await self._read_branch(command.key))[1]:
            return Kept(landed=landed)
        if record.kept is None:
            tree = record.work or await self._snapshot()
            if tree == await self._mirror.tree_of(record.base):
                return Kept()
            record.kept = await self._commit(tree, record.base, command)
            await self._save()
        return Kept(await self._mirror.create(command.branch, record.kept, reuse=True))

    async def _snapshot(self) -> str:
        """Return the tree of the work. Files that only set-up changed count as copied from now."""
        record, mirror = self._record, self._mirror
        tree = await self._worktree().snapshot(record.base)
        await self._refuse_work_in_submodules()
        if record.set_up is not None:
            set_up_only = await mirror.differences(record.base, record.set_up)
            set_up_only -= await mirror.differences(record.set_up, tree)
            # A file that set-up deleted may be a folder of work by now.
            for path in await mirror.differences(record.base, tree) - set_up_only:
                set_up_only -= set(map(str, PurePosixPath(path).parents))
            if set_up_only:
                record.copied += set_up_only
                return await self._worktree().snapshot(record.base)
        return tree

    async def _refuse_work_in_submodules(self) -> None:
        """Raise if a submodule was edited. Our commit cannot hold that, so it would be lost."""
        found = await self._worktree().submodules(self._record.base)
        for path, tree in found.items():
            if tree != self._record.submodules.get(path):
                raise CompassError(
                    Code.FAILED_PRECONDITION,
                    f"files changed in the submodule {readable(path)}, where work cannot be"
                    " committed; run the plan in that repository, or to only read it, fill it with"
                    " --setup",
                )

    async def _read_branch(self, key: str | None) -> tuple[str | None, str | None]:
        """Return the branch's tip, and the commit on it that has `key`. Either may be None."""
        tip = await self._mirror.tip(self._record.branch)
        return tip, tip and key and await self._mirror.find(_KEY, key, tip, self._record.start)

    async def _commit(self, tree: str, parent: str, command: Merge | Keep) -> str:
        trailer = _KEY if isinstance(command, Merge) else _KEPT
        message = f"{command.message.strip() or command.key}\n\n{trailer}: {command.key}\n"
        return await self._mirror.commit(tree, parent, message, self._record.user_config)

    def _worktree(self) -> Worktree:
        """Make a new one each time, because `_snapshot` may add to the copied paths."""
        copied, user_config = self._record.copied, self._record.user_config
        return Worktree(self._mirror, self._workspace, self._folder, copied, user_config)

    async def _save(self) -> None:
        await trio.to_thread.run_sync(self._record.save, self._folder)
