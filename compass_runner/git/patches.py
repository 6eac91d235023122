"""Writes a clone's changes as a patch, which another container can apply, and reads it in parts."""

import base64
import hashlib
from pathlib import Path

import trio
from attrs import evolve

from ..protocol.errors import Code, CompassError
from ..protocol.limits import ARTIFACT_CHUNK_BYTES, MAX_PATCH_BYTES, MiB
from ..protocol.peers import PatchChunk
from ..protocol.text import abbreviate
from . import filters, history, work
from .paths import readable
from .worktree import Worktree

_PATCH, _DIGEST = "work.patch", "work.patch.sha256"


async def make(worktree: Worktree) -> PatchChunk:
    """Write the patch anew, and return its first chunk. The workspace is not changed.

    Raises `FAILED_PRECONDITION` for work that could not land either, or that is too large.
    """
    record, folder = worktree.record, worktree.folder
    taken = await work.take_work(worktree)
    if taken.problem:
        raise CompassError(Code.FAILED_PRECONDITION, taken.problem)
    changes = await history.changes(worktree.plain, record.base, taken.tree)
    # The patch would hold a pointer or a ciphertext, which the other clone would take for the file.
    filtered = await filters.filters_of(worktree.git, [p for p in changes if changes[p].is_file])
    excluded = (f":(exclude,literal){path}" for path in filtered)
    diff = ("diff-tree", "-r", "-p", "--binary", "--ignore-submodules=none", record.base)
    await worktree.plain.run(*diff, taken.tree, "--", *excluded, stdout=folder / _PATCH)
    notes = list(record.notes)
    if filtered:
        names = abbreviate(sorted(map(readable, filtered)), 10)
        notes.append(f"the patch leaves out files that have a git filter, such as LFS: {names}")
    await trio.to_thread.run_sync(_seal, folder)
    return evolve(await trio.to_thread.run_sync(read, folder, 0), notes=tuple(notes))


def _seal(folder: Path) -> None:
    if (folder / _PATCH).stat().st_size > MAX_PATCH_BYTES:
        (folder / _PATCH).unlink()
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"the patch is over {MAX_PATCH_BYTES // MiB} MiB; have the peer delete large files",
        )
    with (folder / _PATCH).open("rb") as file:
        (folder / _DIGEST).write_text(hashlib.file_digest(file, "sha256").hexdigest())


def read(folder: Path, offset: int) -> PatchChunk:
    """Return a chunk of the patch that was made last. This blocks."""
    try:
        with (folder / _PATCH).open("rb") as file:
            size = file.seek(0, 2)
            file.seek(offset)
            data = base64.b64encode(file.read(ARTIFACT_CHUNK_BYTES)).decode()
        return PatchChunk(data, size, (folder / _DIGEST).read_text())
    except FileNotFoundError:
        raise CompassError(Code.FAILED_PRECONDITION, "there is no patch; read from 0") from None
