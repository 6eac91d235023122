"""Finds the folder that a runner's steps may work in or copy from."""

from pathlib import Path

import trio

from ..protocol.errors import Code, CompassError


async def find_source(source: Path | None) -> Path:
    """Return the source folder's real path, or raise `FAILED_PRECONDITION` if there is none."""
    if source is None:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            "this runner has no source folder to work in or copy from; start it with one",
        )
    return await trio.to_thread.run_sync(_real_folder, source)


def _real_folder(source: Path) -> Path:
    if not source.is_dir():
        raise CompassError(Code.FAILED_PRECONDITION, f"the source {source} is not a folder")
    return source.resolve()
