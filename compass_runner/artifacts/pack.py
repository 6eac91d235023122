"""Chooses what a step's artifacts are, and reads them as chunks."""

import os
import stat
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from pathlib import Path

from attrs import Factory, define, evolve

from ..protocol.limits import ARTIFACT_CHUNK_BYTES, MAX_ARTIFACT_BYTES, MAX_ARTIFACT_FILES, MiB
from .folders import naming, open_folder
from .format import END, ArchiveEntry, Kind, compress, refusal, shown
from .patterns import find

# It is given a path and its pieces, which it passes on. It raises to refuse the file.
Inspect = Callable[[str, Iterator[bytes]], Iterator[bytes]]


@define
class Selection:
    entries: list[ArchiveEntry] = Factory(list)
    # The paths that matched and cannot be stored: special files, `.git`, and links that lead out.
    left_out: list[str] = Factory(list)


def select(root: Path, patterns: Sequence[str], committed: Container[str] = ()) -> Selection:
    """List what is to be stored, without reading any file.

    Raises `FAILED_PRECONDITION` as soon as a limit is passed, or if a pattern matches nothing.
    """
    found, unmatched, size = Selection(), set(patterns), len(END)
    for path, status, matched in find(root, patterns):
        if (entry := _describe(root, path, status)) is not None and entry.is_safe:
            found.entries.append(entry := evolve(entry, committed=path in committed))
            unmatched -= matched
            size += len(entry.line()) + entry.size
        elif path != ".git":
            found.left_out.append(path)
        if size > MAX_ARTIFACT_BYTES:
            raise _over(f"{MAX_ARTIFACT_BYTES / MiB:g} MiB", path)
        if len(found.entries) + len(found.left_out) > MAX_ARTIFACT_FILES:
            raise _over(f"{MAX_ARTIFACT_FILES:,} files and folders", path)
    if unmatched:
        names = ", ".join(shown(each) for each in patterns if each in unmatched)
        raise refusal(
            f"its artifacts {names} match nothing that can be stored; have the step make them, and"
            " not as or behind a link that leads out of the workspace"
            if found.left_out
            else f"its artifacts {names} match nothing; have the step make them, or correct the"
            " path, which must not pass through a link"
        )
    return found


def _over(limit: str, path: str) -> Exception:
    return refusal(
        f"its artifacts pass the limit of {limit} at {shown(path)}; name less in `artifacts`"
    )


def _describe(root: Path, path: str, status: os.stat_result) -> ArchiveEntry | None:
    if stat.S_ISDIR(status.st_mode):
        return ArchiveEntry(path, Kind.FOLDER)
    if stat.S_ISREG(status.st_mode):
        executable = bool(status.st_mode & stat.S_IXUSR)
        mtime_ns = min(max(status.st_mtime_ns, 0), 2**63 - 1)
        return ArchiveEntry(path, Kind.FILE, status.st_size, executable, mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        parent, name = os.path.split(path)
        with naming("read", path), open_folder(root, parent) as folder:
            return ArchiveEntry(path, Kind.LINK, target=os.readlink(name, dir_fd=folder))
    return None


def chunks(
    root: Path, entries: Iterable[ArchiveEntry], inspect: Inspect = lambda _, pieces: pieces
) -> Generator[tuple[bytes, bool], None, None]:
    """Yield each chunk of the archive, and whether it is the last."""
    pending = bytearray()
    for piece in _stream(root, entries, inspect):
        pending += piece
        while len(pending) > ARTIFACT_CHUNK_BYTES:
            yield compress(bytes(pending[:ARTIFACT_CHUNK_BYTES])), False
            del pending[:ARTIFACT_CHUNK_BYTES]
    yield compress(bytes(pending)), True


def _stream(root: Path, entries: Iterable[ArchiveEntry], inspect: Inspect) -> Iterator[bytes]:
    for entry in entries:
        yield from inspect(entry.path, iter([entry.line()]))
        if entry.kind == Kind.FILE:
            yield from inspect(entry.path, _content(root, entry))
    yield END


def _content(root: Path, entry: ArchiveEntry) -> Iterator[bytes]:
    parent, name = os.path.split(entry.path)
    changed = f"{shown(entry.path)} changed while it was being stored; stop what writes to it"
    with naming("read", entry.path):
        with open_folder(root, parent) as folder:
            # It may be a pipe by now, and opening that would wait for a writer.
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            before, left = os.fstat(fd), entry.size
            if not stat.S_ISREG(before.st_mode) or before.st_size != entry.size:
                raise refusal(changed)
            while left and (piece := os.read(fd, min(left, ARTIFACT_CHUNK_BYTES))):
                left -= len(piece)
                yield piece
            if left or os.fstat(fd).st_mtime_ns != before.st_mtime_ns:
                raise refusal(changed)
        finally:
            os.close(fd)
