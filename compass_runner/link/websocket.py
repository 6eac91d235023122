"""A `Transport` over trio-websocket, from the end of the handshake to the closed socket.

    open_transport
    ├─ the owner's block          calls `send`, `receive` and `keepalive`
    └─ _WebSocket.run             is shielded, so that a cancelled owner can still send a close
       ├─ the library's reader    joins fragments, queues messages, answers pings and closes
       └─ the background writer   writes those answers, and our pings

The library runs on a `Wire`, which does the I/O, and a `Framing`, which holds the limits. Whichever
way the connection ends, the first cause is kept, and both `send` and `receive` raise it.

The tests that the comments name are in `tests/link/test_library.py`.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from copy import copy

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection
from wsproto import ConnectionType
from wsproto.events import CloseConnection, Ping, TextMessage
from wsproto.frame_protocol import CloseReason

from ..protocol.limits import MAX_MESSAGE_BYTES
from .errors import ConnectionLost, LinkError, PeerSilent, SendFailed
from .framing import Framing
from .transport import Transport, error_for_close
from .wire import CLOSE_SECONDS, Wire

# A full queue would stop pongs. The `Framing` pauses reading long before this many messages wait.
_QUEUE_SIZE = 2**17
_SILENT_INTERVALS = 3


class _WebSocket(Transport):
    """A `Transport` over a websocket whose handshake is complete."""

    def __init__(self, stream: trio.abc.Stream, framing: Framing, interval: float) -> None:
        self._framing = framing
        self._wire = Wire(stream, framing)
        self._socket = WebSocketConnection(
            self._wire,
            framing,
            host="",  # These two are only for the handshake, which is over.
            path="",
            message_queue_size=_QUEUE_SIZE,
            max_message_size=MAX_MESSAGE_BYTES,
        )
        self._interval = interval
        # `close` gives this shield its deadline.
        self._scope = trio.CancelScope(shield=True)
        self._ended = trio.Event()
        self._outcome: Exception | None = None

    async def run(self) -> None:
        """Read and write until the connection ends, and then close the stream."""
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._wire.write_in_background)
                    # This is the one private name that we use. `wrap_client_stream` and
                    # `wrap_server_stream` start the same task, but cannot be given a `Framing`
                    # (`test_the_wrappers_take_no_wsproto_connection`).
                    await self._socket._reader_task()
                    await self._wire.aclose()
                    nursery.cancel_scope.cancel()
        finally:
            self._framing.sealed = True
            self._ended.set()
            await trio.aclose_forcefully(self._wire)

    async def send(self, messages: Sequence[str]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self._framing.sealed:
            _check_sizes(messages)
            # The library's `send_message` would cost each message a tick of the scheduler
            # (`test_each_message_sent_takes_a_tick`), and a fifth more CPU time for a command.
            for message in messages:
                self._framing.send(TextMessage(message))
            await self._wire.flush()
            if self._framing.failure is None:
                await self._wire.let_replies_gather()
                return
        # A write can break on a peer that has closed cleanly, before its close frame is read.
        if self._outcome is None and self._socket.closed is None:
            with trio.move_on_after(CLOSE_SECONDS):
                await self._ended.wait()
        await trio.lowlevel.checkpoint()
        self._end_soon()
        raise self._cause()

    async def receive(self) -> str | bytes:
        try:
            message = await self._socket.get_message()
        except ConnectionClosed:
            raise self._cause() from None
        self._wire.message_taken(message)
        return message

    async def keepalive(self) -> None:
        # The library has no keepalive (`test_it_never_pings`). Its `ping` waits for the pong, but
        # on a slow link that comes late, so we take any bytes as proof that the peer is alive.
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
                self._framing.fail(PeerSilent(f"nothing heard from the peer for {limit:g} s"))
                self._scope.cancel()
            if self._framing.failure is not None:  # It may also be a ping or a pong that got stuck.
                self._end_soon()
                if isinstance(cause := self._cause(), LinkError):
                    raise cause
                return
            if now >= next_ping:
                self._framing.send(Ping())
                self._wire.wake()
                next_ping = now + self._interval

    async def close(self, code: int = 1000, reason: str = "") -> None:
        # The library's `aclose` is not used (`test_closing_drops_messages_and_has_no_deadline`).
        if isinstance(self._framing.failure, SendFailed):
            self._scope.cancel()
        elif not self._framing.sealed:
            self._framing.send(CloseConnection(code, reason))
            self._wire.wake()
            self._outcome = self._outcome or _outcome_of_close(code, reason)
        self._end_soon()
        with trio.move_on_after(2 * CLOSE_SECONDS, shield=True):
            await self._ended.wait()

    def _end_soon(self) -> None:
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + CLOSE_SECONDS)

    def _cause(self) -> Exception:
        """Return why the connection ended. The first answer holds, for both directions."""
        if self._outcome is None:
            closed = self._socket.closed
            if closed is not None and closed.code != CloseReason.ABNORMAL_CLOSURE:
                self._outcome = _outcome_of_close(closed.code, closed.reason or "")
            else:
                self._outcome = self._framing.failure or ConnectionLost("the connection was lost")
        return copy(self._outcome)


def _outcome_of_close(code: int, reason: str) -> Exception:
    return error_for_close(code, reason) or trio.EndOfChannel()


def _check_sizes(messages: Sequence[str]) -> None:
    for message in messages:
        if len(message) > MAX_MESSAGE_BYTES // 4 and len(message.encode()) > MAX_MESSAGE_BYTES:
            raise SendFailed(f"a message is over {MAX_MESSAGE_BYTES} bytes")


@asynccontextmanager
async def open_transport(
    stream: trio.abc.Stream, side: ConnectionType, received: bytes, *, keepalive: float
) -> AsyncIterator[Transport]:
    """Own a stream that has been upgraded to a websocket, until the block ends.

    `received` is what was read from it beyond the handshake. Leaving the block closes it within a
    second: with code 1000, 1001 if cancelled, or 1011 after an error. An exception from the block
    comes out as it went in, not in a group.
    """
    transport = _WebSocket(stream, Framing(side, received), keepalive)
    error: BaseException | None = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(transport.run)
        code = 1000
        try:
            yield transport
        except BaseException as caught:  # It is raised below, where the nursery cannot wrap it.
            error = caught
            code = 1001 if _is_interruption(caught) else 1011
        nursery.cancel_scope.shield = True  # `close` puts a deadline on the only task.
        await transport.close(code)
    if error is not None:
        raise error


def _is_interruption(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is None
    return not isinstance(error, Exception)
