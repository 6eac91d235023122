"""A disk that uses no thread, since a virtual clock jumps ahead while a task waits on one."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

from ..runner.spool.disk import Disk

T = TypeVar("T")


async def without_a_thread(work: Callable[[], T]) -> T:
    """Run `work` here. As in `trio.to_thread.run_sync`, it cannot be cancelled once it begins."""
    await trio.lowlevel.checkpoint_if_cancelled()
    result = work()
    await trio.lowlevel.cancel_shielded_checkpoint()
    return result


class FakeDisk(Disk):
    """Writes real files without syncing them. While `full` is true, every write fails."""

    full = False

    async def run(self, work: Callable[[], T]) -> T:
        return await without_a_thread(work)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
