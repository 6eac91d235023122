"""A runner's own folder, which only one process may use at a time."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from ..protocol.errors import Code, CompassError


def _lock(state_dir: Path, folder: Path) -> int:
    import fcntl  # Windows lacks it, and the rig must be importable there.

    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise CompassError(
            Code.ALREADY_RUNNING,
            f"{folder} is locked by another runner; stop that one, or use another --runner-id"
            " (`runner_id` in Python)",
        ) from None
    return fd


@asynccontextmanager
async def claim_folder(state_dir: Path, runner_id: str) -> AsyncIterator[Path]:
    """Lock `state_dir/runners/<runner_id>` for the block, or raise `ALREADY_RUNNING`.

    The kernel releases the lock however the process ends.
    """
    folder = state_dir / "runners" / runner_id
    fd = await trio.to_thread.run_sync(_lock, state_dir, folder)
    try:
        yield folder
    finally:
        os.close(fd)
