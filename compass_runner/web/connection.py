"""Has Hypercorn serve one request, on a connection that our own listener has accepted.

    serve_request
    └─ nursery                 ends when the answer is sent, the client has gone, or `guard` returns
       ├─ Hypercorn            parses the request, and calls the application in a task of its own
       ├─ guard                watches that the caller is still signed in
       └─ cancel_sends         passes a cancellation on to a send, which Hypercorn has shielded

A connection carries one request, so every request passes the listener's limits, and is
authenticated before any of its body is read.

Hypercorn's `TCPServer` is not documented, so `pyproject.toml` bounds its version, and
`tests/web/test_connection.py` pins what we rely on.
"""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..protocol.limits import KiB

BODY_SECONDS = 60
SEND_SECONDS = 20
_SLICE = 64 * KiB

_CONFIG = Config()
_CONFIG.errorlog = logging.getLogger(__name__)
_CONFIG.include_server_header = False
_CONFIG.keep_alive_max_requests = 1


async def serve_request(
    app: ASGIApp,
    stream: trio.abc.Stream,
    received: bytes,
    *,
    max_body: int,
    guard: Callable[[], Awaitable[object]],
) -> None:
    """Answer the request that begins with `received`. The caller closes the stream.

    The application is cancelled if the client goes away, or if `guard` returns.
    """
    async with trio.open_nursery() as nursery:

        async def end_after(wait: Callable[[], Awaitable[object]]) -> None:
            await wait()
            nursery.cancel_scope.cancel()

        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            async def disconnected() -> None:
                # Hypercorn blocks on a body that nobody takes, so this discards the rest of it.
                while (await receive())["type"] != "http.disconnect":
                    pass

            body = await _read_body(scope, receive, max_body)

            async def give_body() -> Message:
                nonlocal body
                if isinstance(body, HTTPException):
                    raise body
                if body is None:
                    await trio.sleep_forever()
                message, body = {"type": "http.request", "body": body}, None
                return message

            if body is not None:
                async with trio.open_nursery() as watching:
                    watching.start_soon(end_after, disconnected)
                    await app(scope, give_body, send)
                    nursery.cancel_scope.cancel()

        replayed = _Replayed(stream, _without_upgrade(received), nursery.cancel_scope)
        wrapped = ASGIWrapper(cast(Any, application))
        server = TCPServer(wrapped, _CONFIG, WorkerContext(None), {}, cast(Any, replayed))
        nursery.start_soon(replayed.cancel_sends)
        nursery.start_soon(end_after, guard)
        await end_after(server.run)


async def _read_body(scope: Scope, receive: Receive, most: int) -> bytes | HTTPException | None:
    """Return the body, or the refusal for whoever asks for it, or None if the client has gone."""
    too_long = HTTPException(413, f"the request's body is over the limit of {most:,} bytes")
    if int(Headers(scope=scope).get("content-length", 0)) > most:
        return too_long
    body = bytearray()
    with trio.move_on_after(BODY_SECONDS):
        while (message := await receive())["type"] == "http.request":
            body += message["body"]
            if len(body) > most:
                return too_long
            if not message["more_body"]:
                return bytes(body)
        return None
    return HTTPException(408, f"the request's body did not arrive in {BODY_SECONDS} s")


def _without_upgrade(received: bytes) -> bytes:
    """Hide the `Upgrade` header, on which Hypercorn would switch to HTTP/2 or a websocket."""
    head, *rest = re.split(rb"(\n\r?\n)", received, maxsplit=1)
    return b"".join([re.sub(rb"(?im)^upgrade:", b"x-upgrade:", head), *rest])


class _Replayed:
    """The stream that Hypercorn sees. It gives the head again, and puts a deadline on each send."""

    def __init__(self, stream: trio.abc.Stream, received: bytes, request: trio.CancelScope) -> None:
        self._stream = stream
        self._request = request
        self._received = received
        self._sending = trio.CancelScope()
        self._is_broken = False
        plain = stream.transport_stream if isinstance(stream, trio.SSLStream) else stream
        self.socket = cast(trio.SocketStream, plain).socket

    async def receive_some(self, max_bytes: int) -> bytes:
        received, self._received = self._received, b""
        return received or bytes(await self._stream.receive_some(max_bytes))

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            if not self._is_broken:
                with trio.move_on_after(SEND_SECONDS) as self._sending:
                    await self._stream.send_all(data[start : start + _SLICE])
                self._is_broken |= self._sending.cancelled_caught
            if self._is_broken:
                raise trio.BrokenResourceError("the client does not read")

    async def cancel_sends(self) -> None:
        """Hypercorn shields its sends, so this passes our cancellation on to them."""
        try:
            await trio.sleep_forever()
        finally:
            self._is_broken = True
            self._sending.cancel()

    async def aclose(self) -> None:
        """End the request. The listener closes the stream, when the answer has arrived."""
        self._request.cancel()
