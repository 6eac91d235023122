"""The stream that trio-websocket sees: writes that never wait, and reads that are measured.

trio-websocket holds one lock around every write, and its reader needs that lock for a pong. If
two ends both wrote a lot, neither would read. So `send_all` only queues whole frames, and the
waiting happens in `flush`, outside that lock.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import trio
from wsproto.connection import Connection, ConnectionType
from wsproto.events import CloseConnection, Ping, TextMessage

from ..protocol.limits import MAX_MESSAGE_BYTES, KiB
from .errors import ConnectionLost, LinkError, SendFailed
from .meter import Meter

CLOSE_SECONDS = 1
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)

_SLICE = 64 * KiB
_SLICE_SECONDS = 20
_GATHER = 32
_MAX_QUEUED_PONGS = 1024
_CLOSE, _PONG = 0x88, 0x8A

# Gives the peer's HTTP head, and whatever was read beyond it.
ReadHead = Callable[[], Awaitable[tuple[bytes, bytes]]]


async def linger(stream: trio.abc.Stream) -> None:
    """Briefly discard input. Closing on unread input resets, which can erase our last words."""
    with trio.move_on_after(CLOSE_SECONDS), suppress(*BROKEN):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(_SLICE):
            pass


class Wire(trio.abc.Stream):
    """Needs a task in `pump`, which sends what the reader and the keepalive queue."""

    def __init__(self, stream: trio.abc.Stream, side: ConnectionType, read_head: ReadHead) -> None:
        self.opened = trio.Event()
        # Nothing more may be queued: a close frame was, or writing has failed.
        self.sealed = False
        self.failure: LinkError | None = None
        self._stream = stream
        self._read_head: ReadHead | None = read_head
        self._early = b""
        self._framer = Connection(side)
        self._meter = Meter()
        self._queued: list[bytes] = []
        self._queued_pongs = 0
        self._writing = trio.Lock()
        self._idle_pump = trio.lowlevel.ParkingLot()
        self._paused_reader = trio.lowlevel.ParkingLot()
        self._alive_at = trio.current_time()

    @property
    def alive_at(self) -> float:
        """When the peer last gave a sign of life. It is not silent while we do not listen."""
        return trio.current_time() if self._paused_reader else self._alive_at

    def ping(self) -> None:
        if not self.sealed:
            self._queue(self._framer.send(Ping()))

    def say_goodbye(self, code: int, reason: str) -> None:
        """Queue a close frame, unless it is too late for one."""
        if not self.sealed:
            self._queue(self._framer.send(CloseConnection(code, reason)))
            self._paused_reader.unpark_all()

    def _queue(self, frame: bytes) -> None:
        if self.sealed or not frame:
            return
        if frame[0] == _PONG:
            self._queued_pongs += 1
            if self._queued_pongs > _MAX_QUEUED_PONGS:
                return
        self.sealed = frame[0] == _CLOSE
        self._queued.append(frame)
        self._idle_pump.unpark()

    async def send_messages(self, messages: Iterable[str]) -> None:
        """In one write. Through trio-websocket, each would take a turn at its lock."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._queued += [self._framer.send(TextMessage(each)) for each in messages]
        await self.flush()
        # trio-websocket hands on one message a tick. While it has more, let their replies gather.
        for _ in range(_GATHER):
            if not self._meter.waiting:
                break
            await trio.lowlevel.checkpoint()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        # No checkpoint: the caller has just had one, and a second costs as much as the framing.
        self._queue(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def pump(self) -> None:
        while True:
            if not self._queued:
                await self._idle_pump.park()
            await self.flush()

    async def flush(self) -> None:
        """Write what is queued, or set `failure`. Being cancelled halfway is a failure too."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._writing.acquire_nowait()
        except trio.WouldBlock:
            await self._writing.acquire()
        try:
            data = memoryview(b"".join(self._queued))
            self._queued.clear()
            self._queued_pongs = 0
            await self._write(data)
        except trio.TooSlowError:
            self.fail(SendFailed(f"the peer has read next to nothing for {_SLICE_SECONDS} s"))
        except BROKEN:
            self.fail(SendFailed("the connection broke during a send"))
        except trio.Cancelled:
            self.fail(SendFailed("a send was cut off"))
            raise
        finally:
            self._writing.release()

    async def _write(self, data: memoryview) -> None:
        for start in range(0, len(data), _SLICE):
            with trio.move_on_after(_SLICE_SECONDS) as patience:
                await self._stream.send_all(data[start : start + _SLICE])
            if patience.cancelled_caught:
                raise trio.TooSlowError
            if start:  # Our ping is stuck behind this upload, so its progress stands for the pong.
                self._alive_at = trio.current_time()

    def fail(self, failure: LinkError) -> None:
        """Write nothing more. Reading goes on, since a close frame may explain the failure."""
        self.failure = self.failure or failure
        self.sealed = True
        self._queued.clear()

    def message_taken(self) -> None:
        self._meter.take()
        if self._paused_reader and not self._meter.full:
            self._alive_at = trio.current_time()
            self._paused_reader.unpark_all()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if (read_head := self._read_head) is not None:
            self._read_head = None
            head, self._early = await read_head()
            return head
        if not self.opened.is_set():  # wsproto loses frames that come during the handshake.
            await self.opened.wait()
        while self._meter.full and not self.sealed:
            await self._paused_reader.park()
        if not (self._meter.full or self._meter.oversize):
            data, self._early = self._early or await self._stream.receive_some(_SLICE), b""
            self._alive_at = trio.current_time()
            if (admitted := self._meter.admit(bytes(data))) or not data:
                return admitted
        await self._stop_listening()
        return b""

    async def _stop_listening(self) -> None:
        if self._meter.oversize:
            problem = f"a message is over {MAX_MESSAGE_BYTES} bytes, or in too many fragments"
            self.say_goodbye(1009, problem)
            self.failure = self.failure or ConnectionLost(f"closed with code 1009: {problem}")
        with trio.move_on_after(CLOSE_SECONDS):
            await self.flush()
            await linger(self._stream)

    async def aclose(self) -> None:
        try:
            with trio.move_on_after(CLOSE_SECONDS):
                await self.flush()
        finally:
            self.sealed = True
            await trio.aclose_forcefully(self._stream)
