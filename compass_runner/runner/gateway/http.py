"""Serves MCP's streamable HTTP, with one POST for each connection and no stream of events."""

import hmac
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import h11
import trio

from ..._http import HttpStream, final_response
from ..._nursery import open_service_nursery
from ...core import CauseScope
from ...link.heads import MAX_HEAD_BYTES
from ...protocol.errors import as_refusal
from ...protocol.limits import MiB

log = logging.getLogger(__name__)

PATH = "/mcp"
MAX_BODY_BYTES = 4 * MiB
MAX_CALLS = 64
# Beyond the calls, so many connections may be sending their requests, or being refused.
_MAX_CONNECTIONS = MAX_CALLS + 32
# A client has this many seconds to send its request, and again to take the response.
_TRANSFER_SECONDS = 10

# Given a request's body, returns the JSON to answer with, or None if there is none.
Answer = Callable[[bytes], Awaitable[object]]


class _Refused(Exception):
    """The request gets this status and message, and reaches no tool."""

    def __init__(self, status: int, message: str, *headers: tuple[str, str]) -> None:
        self.status, self.body, self.headers = status, {"error": message}, headers


async def serve(listener: trio.SocketListener, token: str, answer: Answer) -> NoReturn:
    """Answer each request that has the token, in a task of its own, until cancelled."""
    connections, calls = trio.Semaphore(_MAX_CONNECTIONS), trio.CapacityLimiter(MAX_CALLS)

    async def answer_if_room(body: bytes) -> object:
        if not calls.available_tokens:
            raise _Refused(429, f"{MAX_CALLS} calls are running; wait for one of them")
        async with calls:
            return await answer(body)

    async def handle(stream: trio.SocketStream) -> None:
        try:
            async with stream:
                with suppress(trio.BrokenResourceError, trio.TooSlowError):
                    await _exchange(stream, token, answer_if_room)
        except Exception as error:  # One request must not end the agent.
            log.warning("%s", as_refusal(error, "a request to the gateway").message)
        finally:
            connections.release()

    async with trio.open_nursery() as nursery:
        while True:
            await connections.acquire()
            try:
                nursery.start_soon(handle, await listener.accept())
            except OSError:  # The runner is short of descriptors. The client is still queued.
                connections.release()
                await trio.sleep(0.1)


async def _exchange(stream: trio.SocketStream, token: str, answer: Answer) -> None:
    client = HttpStream(stream, h11.SERVER, MAX_HEAD_BYTES)
    try:
        with trio.fail_after(_TRANSFER_SECONDS):
            request = await _read_request(client, token)
        body = await _answer_while_connected(client, answer, request)
        await _respond(client, 202 if body is None else 200, body)
    except h11.RemoteProtocolError as error:
        await _respond(client, error.error_status_hint, {"error": f"bad HTTP: {error}"})
    except _Refused as refusal:
        await _respond(client, refusal.status, refusal.body, *refusal.headers)


async def _answer_while_connected(client: HttpStream, answer: Answer, request: bytes) -> object:
    """Return the answer, or cancel it and raise `BrokenResourceError` if the client disconnects."""
    scope = CauseScope()

    async def watch() -> None:
        await client.wait_closed()
        scope.cancel(trio.BrokenResourceError("the client has disconnected"))

    async with open_service_nursery() as nursery:
        nursery.start_soon(watch)
        with scope:
            body = await answer(request)
    return body


async def _read_request(client: HttpStream, token: str) -> bytes:
    body = bytearray()
    while not isinstance(event := await client.receive(), h11.EndOfMessage):
        if isinstance(event, h11.Request):
            _check(event, token)
            if client.http.they_are_waiting_for_100_continue:
                await client.stream.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
        elif isinstance(event, h11.Data):
            body += event.data
            if len(body) > MAX_BODY_BYTES:
                raise _Refused(413, f"a request may have {MAX_BODY_BYTES // MiB} MiB; send less")
        else:
            raise trio.BrokenResourceError
    return bytes(body)


def _check(request: h11.Request, token: str) -> None:
    headers = dict(request.headers)
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token.encode()):
        fix = "send the header `Authorization: Bearer $COMPASS_GATEWAY_TOKEN`"
        raise _Refused(401, fix, ("WWW-Authenticate", "Bearer"))
    if b"origin" in headers:
        raise _Refused(403, "the gateway answers no web page")
    if request.target.partition(b"?")[0].rstrip(b"/") != PATH.encode():
        raise _Refused(404, "use the whole of $COMPASS_GATEWAY_URL")
    if request.method != b"POST":  # This is how MCP says that a server has no stream of its own.
        raise _Refused(405, "use POST", ("Allow", "POST"))


async def _respond(client: HttpStream, status: int, body: object, *more: tuple[str, str]) -> None:
    data = b"" if body is None else json.dumps(body).encode()
    content_type = [("Content-Type", "application/json")] if data else []
    head = final_response(status, data, [*content_type, *more])
    with trio.fail_after(_TRANSFER_SECONDS):
        await client.stream.send_all(h11.Connection(h11.SERVER).send(head) + data)
        # Closing with input unread would reset the connection, and could lose the response.
        await client.stream.send_eof()
        await client.wait_closed()
