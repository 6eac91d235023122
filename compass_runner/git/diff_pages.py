"""Cuts a diff of any size into pages of numbered lines, in bounded memory."""

import codecs
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import trio
from attrs import define, evolve

from ..protocol.diffs import (
    MAX_LINE_BYTES,
    MAX_LISTED_FILES,
    PAGE_LINES,
    DiffFile,
    DiffLine,
    DiffPage,
    LineKind,
    ReadDiff,
)
from ..protocol.errors import Code, CompassError
from .reviewing import kept_patch, landed_patches

_TIMEOUT = 120
_CLEAN_UP = 10
# This is enough for the two longest paths, with every byte escaped.
_MAX_HEADER_BYTES = 64 * 1024
_HUNK = re.compile(rb"@@ -(\d+)\S* \+(\d+)")
_MARKS = {b" ": LineKind.CONTEXT, b"+": LineKind.ADDED, b"-": LineKind.REMOVED}
_FILE, _RENAMED = b"diff --git ", b"rename to "


async def read_page(asked: ReadDiff) -> DiffPage:
    """Make the diff in a temporary folder, and return one page. Raises `CompassError`."""
    if not (asked.kept_branch or asked.commits):
        return DiffPage()
    scratch = Path(await trio.to_thread.run_sync(tempfile.mkdtemp, None, "compass-diff-"))
    try:
        with trio.move_on_after(_TIMEOUT) as making:
            if asked.kept_branch:
                patches = [await kept_patch(asked.repository, asked.kept_branch, scratch)]
            else:
                patches = await landed_patches(asked.repository, asked.commits, scratch)
        if making.cancelled_caught:
            why = f"the diff took over {_TIMEOUT} s to make; use `plan diff`"
            raise CompassError(Code.FAILED_PRECONDITION, why)
        # This is never abandoned, or it would escape the caller's limit on concurrent diffs.
        page = await trio.to_thread.run_sync(page_of, [each.path for each in patches], asked.first)
        return evolve(page, kept_branch=asked.kept_branch)
    finally:
        with trio.move_on_after(_CLEAN_UP, shield=True):
            await trio.to_thread.run_sync(shutil.rmtree, scratch, abandon_on_cancel=True)


@define
class _File:
    path: str
    first: int
    insertions: int = 0
    deletions: int = 0


def page_of(patches: Sequence[Path], first: int) -> DiffPage:
    """Return the page that begins after `first` lines of these files. This blocks."""
    shown: list[DiffLine | _File] = []
    listed: list[_File] = []
    file, files, count = _File("", 0), 0, 0
    for count, (kind, text, old, new, length) in enumerate(_classify(patches), 1):
        if kind == LineKind.FILE:
            # Unless the file is renamed, the line has its path twice, after "a/" and "b/".
            file, files = _File(_unquote(text[len(text) // 2 + 1 :])[2:], count - 1), files + 1
            if files <= MAX_LISTED_FILES:
                listed.append(file)
        elif kind == LineKind.NOTE and text.startswith(_RENAMED):
            file.path = _unquote(text.removeprefix(_RENAMED))
        file.insertions += kind == LineKind.ADDED
        file.deletions += kind == LineKind.REMOVED
        if first < count <= first + PAGE_LINES:
            if kind == LineKind.FILE or not shown:
                shown.append(file)
            if kind != LineKind.FILE:
                cut = max(length - MAX_LINE_BYTES, 0)
                shown.append(DiffLine(kind, _decode(text[:MAX_LINE_BYTES]), old, new, cut))
    return DiffPage(
        lines=tuple(DiffLine(LineKind.FILE, x.path) if isinstance(x, _File) else x for x in shown),
        files=tuple(DiffFile(x.path, x.first, x.insertions, x.deletions) for x in listed),
        total_files=files,
        total_lines=count,
        next=first + PAGE_LINES if first + PAGE_LINES < count else None,
    )


def _classify(
    patches: Sequence[Path],
) -> Iterator[tuple[LineKind, bytes, int | None, int | None, int]]:
    """Yield each line that is shown: its kind, text, old and new number, and whole length."""
    old, new, in_hunk = 0, 0, False
    for line, length in _lines(patches):
        if in_hunk and (kind := _MARKS.get(line[:1])):
            in_old, in_new = kind != LineKind.ADDED, kind != LineKind.REMOVED
            yield kind, line[1:], old if in_old else None, new if in_new else None, length - 1
            old, new = old + in_old, new + in_new
        elif line.startswith(_FILE):
            in_hunk = False
            yield LineKind.FILE, line.removeprefix(_FILE), None, None, 0
        elif hunk := _HUNK.match(line):
            old, new, in_hunk = int(hunk[1]), int(hunk[2]), True
            yield LineKind.HUNK, line, None, None, length
        elif not line.startswith((b"index ", b"--- ", b"+++ ")):
            yield LineKind.NOTE, line.removeprefix(b"\\ "), None, None, length


def _lines(patches: Sequence[Path]) -> Iterator[tuple[bytes, int]]:
    """Yield the beginning of each line, and its whole length. Neither has the newline."""
    for patch in patches:
        with patch.open("rb") as file:
            while line := file.readline(_MAX_HEADER_BYTES):
                piece, length = line, len(line)
                while piece and not piece.endswith(b"\n"):
                    length += len(piece := file.readline(_MAX_HEADER_BYTES))
                yield line.removesuffix(b"\n"), length - 1


def _unquote(path: bytes) -> str:
    """Git writes a path that has a quote or a control character as a C string."""
    is_quoted = path.startswith(b'"') and path.endswith(b'"')
    return _decode(codecs.escape_decode(path[1:-1], "ignore")[0] if is_quoted else path)


def _decode(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
