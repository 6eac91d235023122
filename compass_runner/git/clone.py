"""Takes the work in one container's clone to the branch: merge, then land, or else keep.

The first `merge` takes a snapshot of the workspace, and that tree is the work from then on. Each
`merge` puts the work on top of the branch's tip as one commit, and checks that commit out, so that
the step's check sees what would land. `land` pushes it, but only if the branch is still at that
tip; otherwise the caller merges again. `keep` puts the unmerged work on a branch of its own.
`reopen` hands the work back to the step, and the next `merge` is a first one again.

Each of these may be cancelled or killed at any point, and then sent again. Two rules make that
safe. The record is saved before the workspace or the repository changes. And whether work has
landed is never remembered: it is read from the branch, where the commit's message has its key.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import trio

from ..artifacts.unpack import Tracked
from ..protocol.errors import Code, CompassError
from ..protocol.peers import PatchChunk
from ..protocol.workspaces import Keep, Kept, Land, Landed, Merge, Merged, Merging, Reopen, Reopened
from . import branches, filters, history, kept, notes, patches, reopening, secrets, work
from .files import fingerprint
from .layout import write_git_folder
from .message import commit_message
from .paths import folders_of, readable
from .record import CloneRecord
from .repository import HEADS, CheckedOut, Repository
from .settings import Settings
from .worktree import MergeConflict, Worktree, private_git, private_objects

_MAX_CONFLICTS = 1000


class Clone:
    """One container's clone, for the length of one command.

    Its record is saved in `folder`. So are the objects that it adds, until they are pushed.
    """

    def __init__(
        self, repository: Repository, workspace: Path, folder: Path, record: CloneRecord
    ) -> None:
        self._repository = repository
        self._workspace = workspace
        self._folder = folder
        self._record = record
        self._plain = private_git(folder)
        self.objects = private_objects(folder)
        self._pusher = repository.git.with_env(GIT_OBJECT_DIRECTORY=self.objects)

    async def borrow(self, folders: Sequence[Path]) -> None:
        """Make the clone's private repository, which reads the objects in `folders`."""
        repository = self._repository

        def write() -> None:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            object_format, shallow = repository.object_format, repository.common_dir / "shallow"
            write_git_folder(self.objects.parent, object_format, folders, shallow=shallow)

        await trio.to_thread.run_sync(write)

    async def fill(self, refs: Mapping[str, str], holds: Sequence[str]) -> None:
        """Check out the base commit in the empty workspace, and save the record."""
        record = self._record
        await self._require_work(holds, refs.get(HEADS + record.branch))
        await (await self._worktree()).fill(refs)
        record.git_folder = await trio.to_thread.run_sync(fingerprint, self._workspace, [".git"])
        await self._save()

    async def note_copies(self) -> None:
        """Record what was copied in."""
        await work.note_uncommitted(self._record, self._workspace)
        await self._save()

    async def note_set_up(self) -> None:
        """Record what set-up left."""
        await work.note_set_up(await self._worktree())
        await self._save()

    async def tracked(self) -> Tracked:
        """List the last merge, or else the work, or else the base."""
        record = self._record
        tree = record.merged or record.work or record.first_tree
        listed = (await self._plain.run("ls-tree", "-rz", tree)).fields
        modes = {line.partition("\t")[2]: line.partition(" ")[0] for line in listed}
        submodules = {path for path, mode in modes.items() if mode == history.SUBMODULE}
        return Tracked(modes.keys() - submodules, folders_of(modes) | submodules)

    async def make_patch(self) -> PatchChunk:
        """Do as `patches.make`. The record is not saved, so the work can be taken again."""
        return await patches.make(await self._worktree())

    async def merge(self, command: Merge) -> Merged:
        """Make the workspace hold the work merged with the branch's tip, unless they conflict."""
        record, refs = self._record, await self._repository.refs()
        onto = refs.get(HEADS + record.branch)
        record.key, record.onto, record.merged = command.key, onto, None
        if landed := await self._landed(command.key, onto):
            await self._save()
            diffstat = await history.diffstat(self._plain, landed)
            return Merged(Merging.LANDED, landed, notes=tuple(record.notes), diffstat=diffstat)
        await self._require_work(command.holds, onto)
        tip, worktree, fresh = onto or record.base, await self._worktree(), None
        await self._finish_reopening(refs)
        if record.work is None:
            fresh = await work.take_work(worktree, command.artifacts)
            if fresh.problem:
                raise CompassError(Code.FAILED_PRECONDITION, fresh.problem)
            record.work = fresh.tree
        await self._save()
        if record.unresolved:
            return Merged(Merging.CONFLICT, conflicts=self._shown(record.unresolved))

        tree = record.work if tip == record.base else await self._merged(worktree, tip, record.work)
        if isinstance(tree, MergeConflict):
            return Merged(Merging.CONFLICT, conflicts=self._shown(tree.paths))
        if fresh and tip == record.base:
            changed, in_workspace = fresh.changed, fresh.in_workspace
        else:
            changed, in_workspace = bool(await history.changes(self._plain, tip, tree)), False
        commit = await self._commit(worktree, tree, tip, command) if changed else tip
        if not in_workspace:
            await worktree.move_to(commit)
        await worktree.replace_git_folder(commit, refs)
        record.merged = commit
        await self._save()
        if not changed:
            return Merged(Merging.NO_CHANGES, notes=tuple(record.notes))
        known = fresh.diffstat if fresh and tip == record.base else None
        diffstat = known or await history.diffstat(self._plain, commit)
        return Merged(Merging.MERGED, notes=tuple(record.notes), diffstat=diffstat)

    async def land(self, command: Land) -> Landed:
        """Push the last merge. The answer has no commit if the branch has moved since.

        Raises `FAILED_PRECONDITION` if there is no merge to land.
        """
        landed = await self._land(command)
        if landed.commit is None:
            return landed
        found = [note for branch in command.drop_kept for note in await self._drop_kept(branch)]
        return Landed(landed.commit, (*landed.notes, *found))

    async def _drop_kept(self, branch: str) -> list[str]:
        """Delete `branch` if it is at a commit that kept this work. A failure is only a note."""
        commits = (self._record.kept, *self._record.kept_before)
        try:
            await branches.delete_kept(self._repository, branch, commits)
        except CompassError as error:
            return [
                f"the branch {branch} is no longer needed, but was not deleted: {error.message}"
            ]
        return []

    async def _land(self, command: Land) -> Landed:
        record, tip = self._record, await self._tip()
        if landed := await self._landed(record.key, tip):
            return Landed(landed)
        if command.drop_kept and await self._edited_tip():
            return Landed(edited=True)
        await self._require_work(command.holds, tip)
        if record.merged is None:
            raise CompassError(Code.FAILED_PRECONDITION, "there is no merge to land; merge first")
        parent = record.onto or record.base
        if record.merged != parent and tip != record.onto:  # A branch that has moved gets no push.
            return Landed()
        found = tuple(await self._notes_on_check()) if command.checked else ()
        try:
            if record.merged == parent or await self._push(record.merged, parent):
                return Landed(record.merged, found)
        except CheckedOut as error:
            code = Code.UNAVAILABLE if command.can_wait else error.code
            raise CompassError(code, error.message) from None
        return Landed(await self._landed(record.key, await self._tip()))

    async def keep(self, command: Keep) -> Kept:
        """Put the work on a new branch, unless there is none or it has landed."""
        record = self._record
        await branches.check_name(command.branch)
        if landed := await self._landed(command.key, await self._tip()):
            return Kept(landed=landed, notes=tuple(record.notes))
        if await self._edited_tip():
            return Kept(record.kept_on)
        if record.kept is None:
            worktree = await self._worktree()
            taken = record.reopened if record.is_reopening else record.work
            tree = taken or (await work.take_work(worktree)).tree
            if not await history.changes(self._plain, record.base, tree):
                return Kept()
            record.kept = await self._commit(worktree, tree, record.base, command)
            await self._save()
        repository, name = self._repository, command.branch
        if record.has_large_files:
            await repository.upload_large_files(self._pusher, name, record.kept, record.base)
        record.kept_on = await branches.keep_on_new_branch(
            repository, self._pusher, name, record.kept
        )
        await self._save()
        return Kept(record.kept_on)

    async def _edited_tip(self) -> str | None:
        """Return the tip of the branch that `keep` made, if someone has changed the work there."""
        record = self._record
        if record.kept_on is None or record.key is None:
            return None
        ref = HEADS + record.kept_on
        tip = (await self._repository.refs(ref)).get(ref)
        if tip is None or tip == record.kept:
            return None
        return tip if await kept.is_on(self._plain, record.key, tip, record.base) else None

    async def reopen(self, command: Reopen) -> Reopened:
        """Make the work uncommitted changes on the branch's tip, unless it is that already."""
        record, refs = self._record, await self._repository.refs()
        onto = refs.get(HEADS + record.branch)
        await self._require_work(command.holds, onto)
        tip = onto or record.base
        is_new = not (
            record.reopened or record.kept or record.kept_before or record.kept_is_missing
        )
        if record.work is not None and (edited := await self._edited_tip()):
            await self._take_kept(str(record.kept_on), edited, tip)
        elif record.work is not None:
            await reopening.decide(await self._worktree(), tip, None)
        elif is_new and command.kept is not None:
            await self._take_kept(command.kept, refs.get(HEADS + command.kept), tip)
        elif not record.is_reopening:
            record.release_not_work()  # A `keep` may have taken the work.
        if record.kept is not None:
            record.kept_before.append(record.kept)
            record.kept = record.kept_on = None
        await self._save()
        await self._finish_reopening(refs)
        return Reopened(self._shown(record.conflicts), record.kept_is_missing)

    async def _take_kept(self, branch: str, commit: str | None, tip: str) -> None:
        if commit is None:
            self._record.kept_is_missing = True
            return
        found = await kept.read(self._plain, branch, commit, tip)
        await reopening.decide(await self._worktree(), tip, found)
        self._record.kept_before.append(found.commit)

    async def _finish_reopening(self, refs: Mapping[str, str]) -> None:
        if self._record.is_reopening:
            await reopening.carry_out(await self._worktree(), refs)
            await self._save()

    def _shown(self, conflicts: Iterable[str]) -> tuple[str, ...]:
        paths = (secrets.mask(readable(path), self._record.secrets) for path in conflicts)
        return tuple(paths)[:_MAX_CONFLICTS]

    async def _merged(self, worktree: Worktree, tip: str, tree: str) -> str | MergeConflict:
        if isinstance(merged := await worktree.merge(tip, tree), MergeConflict):
            return merged
        arrived = await history.changes(self._plain, tree, merged)
        new_attributes = any(path.rpartition("/")[2] == ".gitattributes" for path in arrived)
        if new_attributes and (paths := await filters.changed_by_merge(worktree, tree, merged)):
            return MergeConflict(tuple(paths))  # They would land in plain text, for example.
        known = self._record.notes
        known += [note for note in await notes.on_merge(worktree, arrived) if note not in known]
        return merged

    async def _notes_on_check(self) -> list[str]:
        try:
            return await notes.on_check(await self._worktree())
        except CompassError as error:  # What was checked is committed already, so it can land.
            if error.code.transient:
                raise
            return [f"what its check changed could not be read: {error.message}"]

    async def _push(self, commit: str, parent: str) -> bool:
        record, repository = self._record, self._repository
        if record.has_large_files:
            await repository.upload_large_files(self._pusher, record.branch, commit, parent)
        return await repository.push(self._pusher, record.branch, commit, record.onto)

    async def _require_work(self, commits: Sequence[str], tip: str | None) -> None:
        await history.require_work(self._repository, self._plain, commits, self._record.branch, tip)

    async def _tip(self) -> str | None:
        ref = HEADS + self._record.branch
        return (await self._repository.refs(ref)).get(ref)

    async def _landed(self, key: str | None, tip: str | None) -> str | None:
        """Return the commit up to `tip` that has `key`, or None."""
        return key and tip and await history.find(self._plain, key, tip, self._record.start)

    async def _commit(
        self, worktree: Worktree, tree: str, parent: str, command: Merge | Keep
    ) -> str:
        """Make a commit on no branch. Kept work is not signed, so that a locked key loses none."""
        record, lands = self._record, isinstance(command, Merge)
        bodies = record.messages or ([command.summary] if isinstance(command, Merge) else [])
        key = command.key
        trailers = f"{history.KEY}: {key}" if lands else kept.trailers(key, record.unresolved)
        message = commit_message(
            command.message.strip() or command.key,
            bodies,
            trailers,
            record.secrets,
        )
        sign = ["-S"] if lands and worktree.settings.signs else []
        commit = ("commit-tree", *sign, "-p", parent, tree)
        return await worktree.committer(*commit, stdin=message.encode())

    async def _worktree(self) -> Worktree:
        settings = await Settings.read(self._repository)
        return Worktree(self._workspace, self._folder, self._record, settings)

    async def _save(self) -> None:
        await trio.to_thread.run_sync(self._record.save, self._folder)
