"""What the package's small HTTP servers share. h11 does the parsing, and this adds the stream."""

from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

_READ_BYTES = 16384


class HttpStream:
    """A stream, and the state of the HTTP that is spoken on it."""

    def __init__(
        self, stream: trio.SocketStream, role: type[h11.CLIENT | h11.SERVER], max_head_bytes: int
    ) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=max_head_bytes)

    async def receive(self) -> h11.Event:
        """Return the next event. Raises `h11.RemoteProtocolError` if the peer breaks HTTP."""
        while not isinstance(event := self.http.next_event(), h11.Event):
            self.http.receive_data(bytes(await self.stream.receive_some(_READ_BYTES)))
        return event

    async def send(self, *events: h11.Event) -> None:
        """Send the events in one write."""
        await self.stream.send_all(b"".join(self.http.send(each) or b"" for each in events))

    async def wait_closed(self) -> None:
        """Discard input until the peer has closed its sending side, or the connection breaks."""
        with suppress(trio.BrokenResourceError):
            async for _ in self.stream:
                pass


def final_response(status: int, body: bytes, headers: Iterable[tuple[str, str]]) -> h11.Response:
    """Return the head of a response with this body, after which the connection is closed."""
    framing = [("Content-Length", str(len(body))), ("Connection", "close")]
    reason = HTTPStatus(status).phrase
    return h11.Response(status_code=status, reason=reason, headers=[*headers, *framing])
