"""The stream that trio-websocket sees. It does the waiting that `framing.Framing` decides on.

trio-websocket holds one lock around every write, and its reader needs that lock for a pong. If two
ends both wrote a lot, neither would read (`test_a_pong_holds_the_reader_behind_a_write` in
`tests/link/test_library.py`). So frames are queued by the `Framing`, the library's writes never
wait, and the real writing happens in `flush`, outside that lock and under a deadline.
"""

from contextlib import suppress

import trio

from ..protocol.limits import KiB
from .errors import SendFailed
from .framing import Framing, ReaderAction

CLOSE_SECONDS = 1
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)

_SLICE = 64 * KiB
_SLICE_SECONDS = 20
_GATHER_MESSAGES = 32


async def linger(stream: trio.abc.Stream) -> None:
    """Discard input for a moment before a close.

    Closing a socket that has unread input resets it, which can erase what we sent last.
    """
    with trio.move_on_after(CLOSE_SECONDS), suppress(*BROKEN):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(_SLICE):
            pass


class Wire(trio.abc.Stream):
    """Moves bytes between a stream and a `Framing`. One task must be in `write_in_background`."""

    def __init__(self, stream: trio.abc.Stream, framing: Framing) -> None:
        self._stream = stream
        self._framing = framing
        self._writing = trio.Lock()
        self._idle_writer = trio.lowlevel.ParkingLot()
        self._paused_reader = trio.lowlevel.ParkingLot()
        self._gathering_sender = trio.lowlevel.ParkingLot()
        self._gathered = 0
        self._alive_at = trio.current_time()

    @property
    def alive_at(self) -> float:
        """When the peer last showed that it is alive. While we do not read, that is now."""
        return trio.current_time() if self._paused_reader else self._alive_at

    def wake(self) -> None:
        """Let the writer and the reader act on a change in the `Framing`."""
        if self._framing.has_outgoing:
            self._idle_writer.unpark()
        if self._paused_reader and self._framing.reader_action is not ReaderAction.PAUSE:
            self._alive_at = trio.current_time()
            self._paused_reader.unpark()

    def message_taken(self, message: str | bytes) -> None:
        """Record that the receiver has this message, and wake any task that waited for that."""
        self._framing.message_taken(message)
        self._gathered += 1
        if self._gathered == _GATHER_MESSAGES:
            self._gathering_sender.unpark_all()
        if self._paused_reader:
            self.wake()

    async def let_replies_gather(self) -> None:
        """Wait for a few more messages of the read in progress, so their replies share one write.

        The library hands over one message a tick, which would otherwise mean a write for each. This
        never waits for the peer: it ends, at the latest, when the library asks for more bytes.
        """
        if self._framing.decoding and not self._framing.sealed:
            self._gathered = 0
            await self._gathering_sender.park()

    async def write_in_background(self) -> None:
        """Write the frames that nobody waits for, such as pings and pongs, until cancelled."""
        while True:
            if not self._framing.has_outgoing:
                await self._idle_writer.park()
            await self.flush()

    async def flush(self) -> None:
        """Write what is queued, or record a failure in the `Framing`.

        Being cancelled halfway is a failure too, since half a frame may have been written
        (`test_a_send_goes_ahead_after_a_cancelled_one`).
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._writing.acquire_nowait()
        except trio.WouldBlock:
            await self._writing.acquire()
        try:
            await self._write(memoryview(self._framing.take_outgoing()))
        except trio.TooSlowError:
            problem = f"the peer has read next to nothing for {_SLICE_SECONDS} s"
            self._framing.fail(SendFailed(problem))
        except BROKEN:
            self._framing.fail(SendFailed("the connection broke during a send"))
        except trio.Cancelled:
            self._framing.fail(SendFailed("a send was cut off"))
            raise
        finally:
            self._writing.release()

    async def _write(self, data: memoryview) -> None:
        for start in range(0, len(data), _SLICE):
            # `fail_after` does the same at a higher cost, and this runs for every write.
            with trio.move_on_after(_SLICE_SECONDS) as deadline:
                await self._stream.send_all(data[start : start + _SLICE])
            if deadline.cancelled_caught:
                raise trio.TooSlowError
            if start:  # Our ping is stuck behind this upload, so its progress counts as the pong.
                self._alive_at = trio.current_time()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """Wake the writer. `data` is empty, because the `Framing` has queued the frame."""
        self.wake()  # The library has just had a checkpoint, so a second would only cost time.

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Read when the `Framing` allows it. If it says to stop, report an end of stream."""
        self._gathering_sender.unpark_all()
        while (action := self._framing.reader_action) is ReaderAction.PAUSE:
            await self._paused_reader.park()
        if action is ReaderAction.STOP:
            return b""
        data = await self._stream.receive_some(_SLICE)
        self._alive_at = trio.current_time()
        return bytes(data)

    async def aclose(self) -> None:
        """Write what is queued, if that is quick, and close the stream even if cancelled."""
        self._gathering_sender.unpark_all()
        try:
            with trio.move_on_after(CLOSE_SECONDS):
                await self.flush()
                if self._framing.reader_action is ReaderAction.STOP:
                    await linger(self._stream)
        finally:
            await trio.aclose_forcefully(self._stream)
