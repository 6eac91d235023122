"""`single-writer`: frames wait in memory channels, and one task sends them."""

from collections.abc import Iterator

import trio

from ..protocol.limits import MAX_UNANSWERED, KiB, MiB
from .transport import Transport

# Counted in characters, of at most four bytes each, so a batch stays far under a message's limit.
_WRITE_SIZE = 256 * KiB
_BACKLOG_FRAMES = 4096
_BACKLOG_SIZE = 8 * MiB


class Lane:
    """A bounded queue of frames that knows its size."""

    def __init__(self, capacity: int, wake: trio.lowlevel.ParkingLot) -> None:
        self._send, self._receive = trio.open_memory_channel[str](capacity)
        self._wake = wake
        self.frames = 0
        self.size = 0

    def put(self, frame: str) -> None:
        """Raises `trio.WouldBlock` if the lane is full."""
        self._send.send_nowait(frame)
        self.frames += 1
        self.size += len(frame)
        if self._wake:
            self._wake.unpark()

    def take(self) -> str:
        frame = self._receive.receive_nowait()
        self.frames -= 1
        self.size -= len(frame)
        return frame


class Outbox:
    """Three lanes in order of urgency. Putting a frame never waits, so no lock is held for it."""

    def __init__(self) -> None:
        self._idle_writer = trio.lowlevel.ParkingLot()
        self._paused_reader = trio.lowlevel.ParkingLot()
        self.replies = Lane(4 * MAX_UNANSWERED, self._idle_writer)
        self.requests = Lane(2 * MAX_UNANSWERED, self._idle_writer)
        self.bulk = Lane(MAX_UNANSWERED, self._idle_writer)
        self.batch = False
        self._flushing = trio.lowlevel.ParkingLot()

    @property
    def backed_up(self) -> bool:
        return self.replies.frames > _BACKLOG_FRAMES or self.replies.size > _BACKLOG_SIZE

    async def wait_for_room(self) -> None:
        """Wait while the peer is far behind in reading its replies.

        Only replies count. If requests did, two ends that both ask a lot would wait for each other.
        """
        while self.backed_up:
            await self._paused_reader.park()

    async def flush(self) -> None:
        """Wait until everything put so far has been sent."""
        if self._idle_writer:
            await trio.lowlevel.checkpoint()
        else:
            await self._flushing.park()

    async def write_to(self, transport: Transport) -> None:
        """Be the writer: send whatever is waiting, and never wait to fill a batch."""
        while True:
            if frames := list(self._next_write()):
                await transport.send(self._messages(frames))
                self._paused_reader.unpark_all()
            else:
                self._flushing.unpark_all()
                await self._idle_writer.park()

    def _next_write(self) -> Iterator[str]:
        size = 0
        for lane in (self.replies, self.requests):
            while lane.frames and size < _WRITE_SIZE:
                frame = lane.take()
                size += len(frame)
                yield frame
        # One bulk frame a write: the next result waits for that much, not for the whole backlog.
        if self.bulk.frames and size < _WRITE_SIZE:
            yield self.bulk.take()

    def _messages(self, frames: list[str]) -> list[str]:
        if not self.batch or len(frames) == 1:
            return frames
        if len(frames[-1]) > _WRITE_SIZE:  # Only the last can be large, and it travels alone.
            return [*self._messages(frames[:-1]), frames[-1]]
        return [f"[{','.join(frames)}]"]
