"""Copies a tunnel's bytes, or one HTTP exchange, between a proxy's client and a server.

Nothing is queued: each piece is sent on before the next is read.
"""

from collections.abc import Iterable
from urllib.parse import urlsplit

import h11
import trio

from .._http import HttpStream
from ..protocol.limits import KiB

MAX_HEAD_BYTES = 64 * KiB
# A connection ends after so many seconds of silence both ways. A model may think for a long time.
IDLE_TIMEOUT = 3600
_FOR_ONE_HOP = {
    *(b"connection", b"keep-alive", b"upgrade"),
    *(b"proxy-connection", b"proxy-authorization"),
}


async def tunnel(client: HttpStream, server: trio.SocketStream) -> None:
    """Accept the client's CONNECT, and `splice` it to the server."""
    with trio.fail_after(IDLE_TIMEOUT):
        await client.send(h11.Response(status_code=200, reason="OK", headers=[]))
    await splice(client.stream, server, client.http.trailing_data[0])


async def splice(client: trio.SocketStream, server: trio.SocketStream, sent: bytes = b"") -> None:
    """Copy both ways until both sides have finished. The client has `sent` some bytes already."""

    async def copy(source: trio.SocketStream, sink: trio.SocketStream, early: bytes) -> None:
        await sink.send_all(early)
        async for data in source:
            nursery.cancel_scope.relative_deadline = IDLE_TIMEOUT
            await sink.send_all(data)
        await sink.send_eof()

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = IDLE_TIMEOUT
        nursery.start_soon(copy, client, server, sent)
        nursery.start_soon(copy, server, client, b"")


async def forward(client: HttpStream, request: h11.Request, stream: trio.SocketStream) -> None:
    """Send a request for a whole URL on to its server, and the response back.

    The connection serves no second request, since that could be meant for another host. If the
    client disconnects, or closes its sending side, the exchange is abandoned.
    """

    async def copy(source: HttpStream, sink: HttpStream) -> None:
        event = None
        while not isinstance(event, h11.EndOfMessage):
            event = await source.receive()
            nursery.cancel_scope.relative_deadline = IDLE_TIMEOUT
            if isinstance(event, h11.Response):
                headers = _passed_on(event.headers.raw_items())
                event = h11.Response(
                    status_code=event.status_code, reason=event.reason, headers=headers
                )
            await sink.send(event)

    async def send_request() -> None:
        await copy(client, server)
        await client.wait_closed()
        nursery.cancel_scope.cancel()

    server = HttpStream(stream, h11.CLIENT, MAX_HEAD_BYTES)
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = IDLE_TIMEOUT
        await server.send(_for_server(request))
        nursery.start_soon(send_request)
        await copy(server, client)
        nursery.cancel_scope.cancel()


def _for_server(request: h11.Request) -> h11.Request:
    """Move the URL's host into the `Host` header, so that the server sees the one we checked."""
    url = urlsplit(request.target)
    others = (each for each in request.headers.raw_items() if each[0].lower() != b"host")
    return h11.Request(
        method=request.method,
        target=(url.path or b"/") + (b"?" + url.query if url.query else b""),
        headers=[(b"Host", url.netloc.rpartition(b"@")[2]), *_passed_on(others)],
    )


def _passed_on(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    kept = [(name, value) for name, value in headers if name.lower() not in _FOR_ONE_HOP]
    return [*kept, (b"Connection", b"close")]
