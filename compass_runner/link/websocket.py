"""A `Transport` over trio-websocket, from the handshake to the closed socket.

`WebSocketConnection.aclose` is never called. It drops messages that have arrived, can wait for
ever, and after it a ping from the peer crashes the reader. The `Wire` sends the close frame.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from copy import copy

import h11
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection
from wsproto.utilities import ProtocolError

from ..protocol.limits import MAX_MESSAGE_BYTES
from .errors import ConnectionLost, LinkError, PeerSilent, SendFailed
from .transport import Transport, error_for_close
from .wire import CLOSE_SECONDS, Wire

# A full queue would stop pongs. The wire bounds what waits, in bytes, and stays well under this.
QUEUE_SIZE = 2**17

_SILENT_INTERVALS = 3
_NO_CLOSE_FRAME = 1006

Handshake = Callable[[trio.Nursery], Awaitable[WebSocketConnection]]


class _WebSocket(Transport):
    _socket: WebSocketConnection

    def __init__(self, wire: Wire, interval: float) -> None:
        self._wire = wire
        self._interval = interval
        # Shielded, so that a cancelled owner can still say goodbye. `close` sets the deadline.
        self._life = trio.CancelScope(shield=True)
        self._settled = trio.Event()
        self._ended = trio.Event()
        self._outcome: Exception | None = None

    async def run(self, handshake: Handshake) -> None:
        """Shake hands, then host the reader and the pump until the connection ends."""
        try:
            with self._life:
                async with trio.open_nursery() as pumping:
                    pumping.start_soon(self._wire.pump)
                    await self._read(handshake)
                    await self._wire.aclose()
                    pumping.cancel_scope.cancel()
        finally:
            self._ended.set()
            self._settled.set()
            await trio.aclose_forcefully(self._wire)

    async def _read(self, handshake: Handshake) -> None:
        try:
            async with trio.open_nursery() as reading:
                self._socket = await handshake(reading)
                self._wire.opened.set()
                self._settled.set()
        except* LinkError as refusal:
            self._outcome = refusal.exceptions[0]
        except* (ProtocolError, h11.ProtocolError, UnicodeError):
            # The reader raises these on a bad handshake, and on a ping that follows a close.
            self._wire.failure = ConnectionLost("the peer does not follow the websocket protocol")

    async def wait_open(self) -> None:
        await self._settled.wait()
        if not self._wire.opened.is_set():
            raise self._outcome or self._wire.failure or ConnectionLost("the handshake failed")

    def _end(self) -> Exception:
        """Why the connection ended. The first answer holds, for both directions."""
        if self._outcome is None:
            closed = self._socket.closed
            if closed is not None and closed.code != _NO_CLOSE_FRAME:
                self._closed_with(closed.code, closed.reason or "")
        if self._outcome is None:
            self._outcome = self._wire.failure or ConnectionLost("the connection was lost")
        return copy(self._outcome)

    def _closed_with(self, code: int, reason: str) -> None:
        self._outcome = error_for_close(code, reason) or trio.EndOfChannel()

    async def send(self, messages: Sequence[str]) -> None:
        wire = self._wire
        if not wire.sealed and self._socket.closed is None:
            await wire.send_messages(map(_sendable, messages))
            if wire.failure is None:
                return
        # A write can break on a peer that has closed cleanly, before its close frame is read.
        if self._outcome is None and self._socket.closed is None:
            with trio.move_on_after(CLOSE_SECONDS):
                await self._ended.wait()
        await trio.lowlevel.checkpoint()
        self._hang_up()
        raise self._end()

    def _hang_up(self) -> None:
        self._life.deadline = min(self._life.deadline, trio.current_time() + CLOSE_SECONDS)

    async def receive(self) -> str | bytes:
        try:
            message = await self._socket.get_message()
        except ConnectionClosed:
            raise self._end() from None
        self._wire.message_taken()
        return message

    async def keepalive(self) -> None:
        limit = _SILENT_INTERVALS * self._interval
        listening_since = trio.current_time()
        next_ping = listening_since + self._interval
        while True:
            wake = min(next_ping, max(self._wire.alive_at, listening_since) + limit)
            with trio.move_on_at(wake):
                await self._ended.wait()
                return
            now = trio.current_time()
            if now > wake + self._interval:  # We were suspended, which is not the peer's fault.
                listening_since = now
            if now >= max(self._wire.alive_at, listening_since) + limit:
                self._wire.fail(PeerSilent(f"nothing heard from the peer for {limit:g} s"))
                self._life.cancel()
            if self._wire.failure is not None:  # Also when it is a ping or a pong that got stuck.
                self._hang_up()
                if isinstance(cause := self._end(), LinkError):
                    raise cause
                return
            if now >= next_ping:
                self._wire.ping()
                next_ping = now + self._interval

    async def close(self, code: int = 1000, reason: str = "") -> None:
        wire = self._wire
        if not wire.opened.is_set() or isinstance(wire.failure, SendFailed):
            self._life.cancel()
        elif not wire.sealed:
            if (closed := self._socket.closed) is not None:  # wsproto met a frame it cannot parse.
                code, reason = closed.code, closed.reason or ""
            wire.say_goodbye(code, reason)
            if self._outcome is None:
                self._closed_with(code, reason)
        self._hang_up()
        with trio.move_on_after(2 * CLOSE_SECONDS, shield=True):
            await self._ended.wait()


def _sendable(message: str) -> str:
    if len(message) > MAX_MESSAGE_BYTES // 4 and len(message.encode()) > MAX_MESSAGE_BYTES:
        raise SendFailed(f"a message is over {MAX_MESSAGE_BYTES} bytes")
    return message


@asynccontextmanager
async def open_transport(
    wire: Wire, handshake: Handshake, *, keepalive: float
) -> AsyncIterator[Transport]:
    """Own the wire until the block ends. An exception from the block comes out as it went in."""
    transport = _WebSocket(wire, keepalive)
    error: BaseException | None = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(transport.run, handshake)
        code = 1000
        try:
            await transport.wait_open()
            yield transport
        except BaseException as caught:  # Raised below, where the nursery cannot wrap it.
            error = caught
            code = 1001 if _is_interruption(caught) else 1011
        nursery.cancel_scope.shield = True  # `close` has put a deadline on the only task.
        await transport.close(code)
    if error is not None:
        raise error


def _is_interruption(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is None
    return not isinstance(error, Exception)
