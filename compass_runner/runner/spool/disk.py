"""The spool's blocking calls. Tests on a virtual clock pass in a `Disk` that needs no thread."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

T = TypeVar("T")


class Disk:
    """Runs the spool's blocking file operations in threads."""

    def __init__(self) -> None:
        # It has its own limiter, so that a slow disk cannot use up the threads that `stop` needs.
        self._threads = trio.CapacityLimiter(16)

    async def run(self, work: Callable[[], T]) -> T:
        """Do blocking work. Once it has begun it finishes and returns, even if cancelled."""
        return await trio.to_thread.run_sync(work, limiter=self._threads)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        """Write `data` at `offset`, which is the end of the file, and sync it. This blocks.

        If it raises `OSError`, the file is as it was.
        """
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(fd, memoryview(data)[written:], offset + written)
            os.fdatasync(fd)
            if offset == 0:
                _sync_folder(path.parent)
        except OSError:
            if offset:
                os.ftruncate(fd, offset)
            else:
                path.unlink()
            raise
        finally:
            os.close(fd)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
