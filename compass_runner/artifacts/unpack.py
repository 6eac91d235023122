"""Writes an archive into a folder, one chunk at a time."""

import os
import secrets
import shutil
import stat
from collections.abc import Awaitable, Callable, Iterator, Set
from contextlib import contextmanager, suppress
from itertools import accumulate, count
from pathlib import Path

import trio
from attrs import Factory, define, frozen

from ..protocol.artifacts import Chunk
from .folders import naming, open_folder
from .format import ArchiveEntry, Kind, refusal, shown
from .reader import ArchiveReader, Reading


@frozen
class Tracked:
    """What git has in a workspace, which an artifact never replaces."""

    files: Set[str] = frozenset()
    # A submodule counts as a folder.
    folders: Set[str] = frozenset()

    def is_in_the_way(self, entry: ArchiveEntry) -> bool:
        if not self.files.isdisjoint(accumulate(entry.path.split("/"), "{}/{}".format)):
            return True
        return entry.path in self.folders and entry.kind != Kind.FOLDER


@define
class Unpacked:
    # The files and links that were written.
    paths: list[str] = Factory(list)
    # Those that were not, because git has something else there.
    skipped: list[str] = Factory(list)


async def unpack(
    fetch: Callable[[int], Awaitable[Chunk]], root: Path, tracked: Tracked | None = None
) -> Unpacked:
    """Write the archive whose chunks `fetch` returns by number. `root` must not be a link.

    With `tracked`, the folder is a step's workspace, where all else that is in the way is replaced.
    Without, it is the user's, and only files are. If this raises or is cancelled, the files that
    were written stay, and each is whole.
    """
    writer = _Writer(root, tracked)
    try:
        for seq in count():
            chunk = await fetch(seq)
            await trio.to_thread.run_sync(writer.feed, chunk)
            if chunk.last:
                break
    finally:
        # This has no deadline, as an abandoned thread would leave half a file in the folder.
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(writer.reading.close)
    return writer.unpacked


class _Writer(ArchiveReader):
    def __init__(self, root: Path, tracked: Tracked | None) -> None:
        super().__init__()
        self._root = root
        self._tracked = tracked
        self.unpacked = Unpacked()

    def _begin(self) -> None:
        with naming("make", str(self._root)):
            self._root.mkdir(parents=True, exist_ok=True)

    def _write(self, entry: ArchiveEntry) -> Reading:
        if (tracked := self._tracked) and (entry.committed or tracked.is_in_the_way(entry)):
            if not entry.committed and entry.kind != Kind.FOLDER:
                self.unpacked.skipped.append(entry.path)
            yield from self._copy(entry.size, len)
            return
        parent = os.path.dirname(entry.path)
        with naming("write", entry.path), open_folder(self._root, parent, self._make_folder) as at:
            if entry.kind == Kind.FOLDER:
                self._make_folder(at, entry.path)
                return
            with self._draft(at, entry.path) as draft:
                if entry.kind == Kind.LINK:
                    os.symlink(entry.target, draft, dir_fd=at)
                else:
                    yield from self._write_file(at, draft, entry)
        self.unpacked.paths.append(entry.path)

    def _write_file(self, folder: int, name: str, entry: ArchiveEntry) -> Reading:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if entry.executable else 0o666
        with open(os.open(name, flags, mode, dir_fd=folder), "wb") as file:
            yield from self._copy(entry.size, file.write)
            file.flush()
            # With today's time, `make` would take it for newer than sources that have changed.
            os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))

    @contextmanager
    def _draft(self, folder: int, path: str) -> Iterator[str]:
        """Give a new name, and then rename it to `path`, so nothing is written through a link."""
        draft, name = f".compass-{secrets.token_hex(8)}", os.path.basename(path)
        try:
            yield draft
            if stat.S_ISDIR(_mode(folder, name)):
                self._require_workspace(path, "a folder")
                shutil.rmtree(name, dir_fd=folder)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise

    def _make_folder(self, parent: int, path: str) -> None:
        if not stat.S_ISDIR(mode := _mode(parent, name := os.path.basename(path))):
            if mode:
                self._require_workspace(path, "a link" if stat.S_ISLNK(mode) else "a file")
                os.unlink(name, dir_fd=parent)
            os.mkdir(name, dir_fd=parent)

    def _require_workspace(self, path: str, what: str) -> None:
        if self._tracked is None:
            raise refusal(
                f"{shown(path)} is {what} in {self._root}, but not in the artifacts; move it away,"
                " or choose another folder"
            )


def _mode(folder: int, name: str) -> int:
    """Return the mode of a name in a folder, or 0 if it is not there."""
    try:
        return os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        return 0
