"""Adapts a tagged child process with three pipes to the `Process` protocol."""

import struct
from contextlib import suppress

import trio

from . import tags

with suppress(ImportError):  # Without these, `require_linux` refuses to make an engine.
    import fcntl
    import termios


def _pipe(stream: object) -> trio.lowlevel.FdStream:
    assert isinstance(stream, trio.lowlevel.FdStream)
    return stream


class _Output:
    """The reading end of a child's output pipe."""

    def __init__(self, pipe: trio.lowlevel.FdStream) -> None:
        self._pipe = pipe

    async def receive_some(self, max_bytes: int) -> bytes:
        return await self._pipe.receive_some(max_bytes)

    def unread(self) -> int:
        count: int = struct.unpack("i", fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)))[0]
        return count


class Child:
    """A child of the runner. The `Process` protocol says what each method does."""

    def __init__(self, child: trio.Process, tag: int) -> None:
        self._child = child
        self._tags = range(tag, tag + 1)
        self.pipes = [_pipe(stream) for stream in (child.stdin, child.stdout, child.stderr)]
        self.stdin = self.pipes[0]
        self.stdout, self.stderr = map(_Output, self.pipes[1:])

    async def wait(self) -> int:
        return await self._child.wait()

    async def end(self, grace: float) -> None:
        await tags.end(self._tags, grace, [self._child])

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()
