"""A disk for a virtual clock, which would take a wait on a thread for idleness and jump."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

from ..runner.disk import Disk

T = TypeVar("T")


async def without_a_thread(work: Callable[[], T]) -> T:
    """Like `trio.to_thread.run_sync`, this returns the result once the work has begun."""
    await trio.lowlevel.checkpoint_if_cancelled()
    result = work()
    await trio.lowlevel.cancel_shielded_checkpoint()
    return result


class FakeDisk(Disk):
    """Real files, written in line and not synced."""

    full = False

    async def run(self, work: Callable[[], T]) -> T:
        return await without_a_thread(work)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
