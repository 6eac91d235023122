"""Reads and writes a workspace that an agent may have changed in any way.

It is tempting to run git in the workspace. But its `.git` may be gone, or may name the agent's own
hooks and filters. So git runs on the mirror, with an index of ours, and the workspace is only its
work tree. Even then, `git add` would run `git status` in nested repositories, with their config.
That is why paths are listed first and then given to `update-index`.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import trio
from attrs import evolve, frozen

from ..engines.deletion import delete
from ..protocol.errors import Code, CompassError
from .command import Git
from .mirror import FETCH, GitUserConfig, Mirror, object_format
from .paths import nul_terminated, prefixes

_SUBMODULE = "160000"


@frozen
class MergeConflict:
    """The paths that could not be merged."""

    paths: tuple[str, ...]


class Worktree:
    """A workspace, used as a work tree of the mirror.

    Our indexes are kept in `folder`, which is outside the container. The `copied` paths are neither
    read nor written. Each operation starts from a clean scratch folder, so it can be repeated after
    a cancellation.
    """

    def __init__(
        self,
        mirror: Mirror,
        workspace: Path,
        folder: Path,
        copied: Iterable[str],
        user_config: GitUserConfig,
    ) -> None:
        self._mirror = mirror
        self._workspace = workspace
        self._copied = frozenset(copied)
        self._user_config = user_config
        # The first checkout's index has file times, so untouched files need not be read again.
        self._first_index = folder / "index"
        self._scratch = folder / "scratch"
        self._git = self._git_with("index", workspace)

    async def fill(self, branch: str, commit: str) -> None:
        """Make the empty workspace a clone, with `branch` checked out at `commit`."""
        await trio.to_thread.run_sync(self._reset)
        await self._git("read-tree", "--reset", "-u", commit)
        await trio.to_thread.run_sync(shutil.copy2, self._scratch / "index", self._first_index)
        await self._replace_git_folder(branch, commit)

    async def snapshot(self, base: str) -> str:
        """Return the tree of what is in the workspace, which was filled from `base`."""
        await trio.to_thread.run_sync(self._reset)
        if not await trio.Path(self._first_index).exists():
            await self._git("read-tree", base)
        await self._scan()
        return await self._git("write-tree")

    async def submodules(self, base: str) -> dict[str, str]:
        """Return the tree of each submodule that has files. A snapshot leaves those files out."""
        trees = {}
        for entry in (await self._mirror.git.run("ls-tree", "-rdz", base)).fields:
            path = entry.partition("\t")[2]
            if not entry.startswith(_SUBMODULE) or self._is_copied(path):
                continue
            if await trio.to_thread.run_sync(self._is_folder, path):
                inner = Worktree(
                    self._mirror,
                    self._workspace / path,
                    self._scratch / "inner",
                    (),
                    self._user_config,
                )
                await trio.to_thread.run_sync(inner._reset)
                await inner._scan()
                if await inner._git("ls-files"):
                    trees[path] = await inner._git("write-tree")
        return trees

    async def merge(self, base: str, tip: str, work: str) -> str | MergeConflict:
        """Return the tree of `tip` with the changes from `base` to `work`, or the conflict.

        The workspace is neither read nor changed.
        """
        await trio.to_thread.run_sync(self._reset)
        git = self._git_with("merging", self._scratch / "empty")
        await git("read-tree", tip)
        result = await git.run("merge-recursive", base, "--", tip, work, check=False)
        if result.code == 0:
            return await git("write-tree")
        if result.code != 1:
            raise result.error("merging")
        unmerged = (await git.run("ls-files", "-z", "--unmerged")).fields
        return MergeConflict(tuple(sorted({entry.partition("\t")[2] for entry in unmerged})))

    async def move_to(self, branch: str, commit: str) -> None:
        """Make the workspace a clean clone at `commit`, keeping its ignored and copied files."""
        await trio.to_thread.run_sync(self._reset)
        await self._scan()
        tree = commit
        if self._copied:
            target = self._git_with("target", self._scratch / "empty")
            await target("read-tree", commit)
            for git in (target, self._git):
                paths = (await git.run("ls-files", "-z")).fields
                await _drop(git, [path for path in paths if self._is_copied(path)])
            tree = await target("write-tree")
        await self._git("read-tree", "--reset", "-u", tree)
        await self._replace_git_folder(branch, commit)

    def _git_with(self, index: str, work_tree: Path) -> Git:
        env = {"GIT_INDEX_FILE": str(self._scratch / index), "GIT_WORK_TREE": str(work_tree)}
        return Git(work_tree, {**self._mirror.git.env, **env})

    def _reset(self) -> None:
        """Make a new scratch folder, in place of whatever an interrupted operation left."""
        if self._workspace.is_symlink() or not self._workspace.is_dir():
            raise CompassError(
                Code.FAILED_PRECONDITION, "the workspace was deleted or replaced; run it again"
            )
        delete(self._scratch)
        (self._scratch / "empty").mkdir(parents=True)
        copied = ("/" + re.sub(r"([\\*?\[ ])", r"\\\1", name) for name in self._copied)
        patterns = "".join(name.replace("\n", "?") + "\n" for name in copied)
        (self._scratch / "exclude").write_bytes(
            self._user_config.ignored.encode() + os.fsencode(patterns)
        )
        if self._first_index.exists():
            shutil.copy2(self._first_index, self._scratch / "index")

    def _is_folder(self, path: str) -> bool:
        """Return whether `path` is a folder that is reached through no link."""
        parts = [self._workspace / part for part in prefixes(path)]
        return all(part.is_dir() and not part.is_symlink() for part in parts)

    def _is_copied(self, path: str) -> bool:
        return not self._copied.isdisjoint(prefixes(path))

    async def _scan(self) -> None:
        """Update the index to match the workspace."""
        git = self._git
        staged = (await git.run("ls-files", "-z", "--stage")).fields
        files, gone = await trio.to_thread.run_sync(self._split_tracked, staged)
        await _drop(git, gone)
        # Git does not look into a nested repository, unless the index has a path in it. So we
        # put one there for a moment, and the repository's files are taken like any others.
        placeholders: list[str] = []
        excludes = ("--exclude-standard", f"--exclude-from={self._scratch / 'exclude'}")
        while True:
            others = (await git.run("ls-files", "-z", "--others", *excludes)).fields
            others = [path for path in others if not self._is_copied(path)]
            nested = [f"{path}.compass-placeholder" for path in others if path.endswith("/")]
            if not (nested := [path for path in nested if path not in placeholders]):
                break
            placeholders += nested
            blob = await git("hash-object", "-w", "--stdin")
            entries = nul_terminated(f"100644 {blob}\t{path}" for path in nested)
            await git("update-index", "-z", "--index-info", stdin=entries)
        await _drop(git, placeholders)
        update = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        await git(*update, stdin=nul_terminated(files + others))

    def _split_tracked(self, staged: Iterable[str]) -> tuple[list[str], list[str]]:
        """Return the tracked paths that are still files or links, and those that are gone."""

        @cache
        def kind(path: str) -> int | None:
            parent = path.rpartition("/")[0]
            if parent and kind(parent) != stat.S_IFDIR:  # A link may lead out of the workspace.
                return None
            try:
                return stat.S_IFMT((self._workspace / path).lstat().st_mode)
            except FileNotFoundError:
                return None

        files, gone = [], []
        for entry in staged:
            path = entry.partition("\t")[2]
            if self._is_copied(path):
                continue
            if kind(path) in (stat.S_IFREG, stat.S_IFLNK):
                files.append(path)
            elif not (entry.startswith(_SUBMODULE) and kind(path) == stat.S_IFDIR):
                gone.append(path)
        return files, gone

    async def _replace_git_folder(self, branch: str, commit: str) -> None:
        """Replace `.git` with a new one, which shares no file with ours and has no remote."""
        draft = self._scratch / "clone" / ".git"
        git = Git(self._scratch)
        options = ("-q", "--template=", object_format(commit), f"--initial-branch={branch}")
        await git("init", *options, "clone")
        git = evolve(git, cwd=draft.parent)
        refspec = f"{commit}:refs/heads/{branch}"
        await git(*FETCH, "--keep", "--update-head-ok", str(self._mirror.path), refspec)
        await trio.to_thread.run_sync(shutil.copy2, self._scratch / "index", draft / "index")
        if self._copied:
            await git("read-tree", "--reset", commit)
        # The agent has a home of its own, so this is how it can commit.
        await git("config", "--", "user.name", self._user_config.name)
        await git("config", "--", "user.email", self._user_config.email)

        def install() -> None:
            for part in ("info", "hooks"):
                (draft / part).mkdir(exist_ok=True)
            shutil.copy(self._scratch / "exclude", draft / "info")
            delete(self._workspace / ".git")
            shutil.move(draft, self._workspace / ".git")

        await trio.to_thread.run_sync(install)


async def _drop(git: Git, paths: list[str]) -> None:
    if paths:
        await git("update-index", "--force-remove", "-z", "--stdin", stdin=nul_terminated(paths))
