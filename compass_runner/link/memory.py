"""A connection made of memory channels, with switches for the ways in which a real one fails."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import trio
from attrs import Factory, define

from .._nursery import open_service_nursery
from .errors import ConnectionLost, LinkError, SendFailed
from .transport import Transport, error_for_close

_TIMEOUT_SECONDS = 30


@define
class _Shared:
    """Both ends read from this whether the connection has ended, and why."""

    ended: trio.Event = Factory(trio.Event)
    error: LinkError | None = None


class MemoryTransport(Transport):
    """One end of `memory_pair()`."""

    def __init__(
        self, send: trio.MemorySendChannel[str], receive: trio.MemoryReceiveChannel[str]
    ) -> None:
        self._send = send
        self._receive = receive
        self._shared = _Shared()
        self._peer = self
        self._break_next_send = False

    def cut(self) -> None:
        """Break the connection. Messages under way are lost, and both ends notice."""
        self._end(ConnectionLost("the link was cut"))
        self._receive.close()
        self._peer._receive.close()

    def break_send(self) -> None:
        """Make this end's next send fail, and then show both ends what looks like a clean close."""
        self._break_next_send = True

    async def send(self, messages: Sequence[str]) -> None:
        if self._break_next_send:
            self._end(None)
            await trio.lowlevel.checkpoint_if_cancelled()
            raise SendFailed("the send was broken on purpose")
        try:
            with trio.move_on_after(_TIMEOUT_SECONDS):
                for message in messages:
                    await self._send.send(message)
                return
        except (trio.ClosedResourceError, trio.BrokenResourceError):
            self._raise_end()
        raise SendFailed("the peer has stopped reading")

    async def receive(self) -> str:
        try:
            return await self._receive.receive()
        except (trio.EndOfChannel, trio.ClosedResourceError):
            self._raise_end()

    async def keepalive(self) -> None:
        await trio.sleep_forever()  # A memory channel cannot fail unnoticed.

    async def close(self, code: int = 1000, reason: str = "") -> None:
        self._end(error_for_close(code, reason))
        await trio.lowlevel.cancel_shielded_checkpoint()

    def _end(self, error: LinkError | None) -> None:
        if not self._shared.ended.is_set():
            self._shared.error = error
            self._shared.ended.set()
            self._send.close()
            self._peer._send.close()

    def _raise_end(self) -> NoReturn:
        if (error := self._shared.error) is None:
            raise trio.EndOfChannel from None
        raise type(error)(*error.args) from None


def memory_pair(buffer: int = 64) -> tuple[MemoryTransport, MemoryTransport]:
    """Return two joined ends, with room for `buffer` messages each way."""
    to_right, from_left = trio.open_memory_channel[str](buffer)
    to_left, from_right = trio.open_memory_channel[str](buffer)
    left, right = MemoryTransport(to_right, from_right), MemoryTransport(to_left, from_left)
    left._peer, right._peer, right._shared = right, left, left._shared
    return left, right


@asynccontextmanager
async def dial_in_memory(serve: Callable[[Transport], Awaitable[None]]) -> AsyncIterator[Transport]:
    """Give one end of a new pair, while `serve` has the other. Leaving the block ends both."""
    ours, theirs = memory_pair()

    async def serve_theirs() -> None:
        with suppress(LinkError):
            await serve(theirs)
        await theirs.close()

    async with open_service_nursery() as nursery:
        nursery.start_soon(serve_theirs)
        yield ours
