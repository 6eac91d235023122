"""The listening end. Each connection makes one HTTP request, which is answered or passed on.

h11 reads the request's head, so that the route can answer plain HTTP too. If the route wants a
websocket, wsproto checks that head and writes the answer, and trio-websocket takes over from there.
Until then the peer is unknown, so each wait has a deadline and the number of waits has a bound.
A route may also hand the whole request to another HTTP server, as it does for the web page.

trio-websocket's own server is not used. It cannot answer plain HTTP, and one bad request ends it
for everyone (`test_plain_http_never_reaches_the_handler` and
`test_a_host_that_is_not_ascii_crashes_the_reader` in `tests/link/test_library.py`).
"""

import errno
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import h11
import trio
import wsproto
from attrs import field, frozen
from wsproto.events import AcceptConnection
from wsproto.utilities import LocalProtocolError, RemoteProtocolError

from .._http import final_response
from ..protocol.errors import first_of
from ..protocol.frames import SUBPROTOCOL
from .errors import LinkError, SendFailed
from .heads import CHALLENGE, printable, read_head
from .transport import Transport
from .websocket import open_transport
from .wire import BROKEN, linger

log = logging.getLogger(__name__)

_STEP_SECONDS = 10
_MAX_UNAUTHENTICATED = 256
_MAX_ROUTING = 256
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


@frozen
class HttpRequest:
    """What a route is told. `path` has no query, and `token` is the bearer token, if any."""

    method: str
    path: str
    token: str | None = field(repr=False)
    headers: Mapping[str, str] = field(factory=dict, repr=False, eq=False)


@frozen
class HttpResponse:
    """A route's answer in plain HTTP. The connection is closed after it."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


@frozen
class Upgrade:
    """A route's answer that accepts the websocket, which is closed when `handle` ends."""

    handle: Callable[[Transport], Awaitable[None]]


@frozen
class Handover:
    """A route's answer that has `serve` reply. It gets the stream, and what was read from it."""

    serve: Callable[[trio.abc.Stream, bytes], Awaitable[None]]
    # If this is false, all of `serve` counts as one wait on an unknown peer.
    authenticated: bool


Answer = HttpResponse | Upgrade | Handover
Route = Callable[[HttpRequest], Awaitable[Answer]]


async def serve_http(
    listeners: Iterable[trio.abc.Listener[Any]], route: Route, *, keepalive: float = 10
) -> None:
    """Answer each connection as `route` says, until cancelled.

    An exception from a route or a handler is logged, and ends only that connection. When cancelled,
    this closes the listeners, and closes every websocket with code 1001.
    """
    server = _Server(route, keepalive)
    async with trio.open_nursery() as nursery:
        for listener in listeners:
            nursery.start_soon(server.accept, listener, nursery)


class _Server:
    """The state that all connections of one `serve_http` call share."""

    def __init__(self, route: Route, keepalive: float) -> None:
        self._route = route
        self._keepalive = keepalive
        # This maps each wait on a peer that has shown no token, oldest first, to its address.
        self._unauthenticated: dict[trio.CancelScope, str] = {}
        self._routing = trio.CapacityLimiter(_MAX_ROUTING)

    async def accept(self, listener: trio.abc.Listener[Any], nursery: trio.Nursery) -> None:
        # Unlike `trio.serve_listeners`, this makes room in a shortage, and logs it only once.
        async with listener:
            warned_until = trio.current_time()
            while True:
                try:
                    nursery.start_soon(self._serve, await listener.accept())
                except OSError as error:
                    if error.errno not in _SHORTAGES:
                        raise
                    if trio.current_time() >= warned_until:
                        log.warning("cannot accept connections: %s; see ulimit -n", error.strerror)
                        warned_until = trio.current_time() + 60
                    await trio.sleep(0.001 if self._evict() else 0.1)

    @contextmanager
    def _waiting_unauthenticated(self, stream: trio.abc.Stream) -> Iterator[None]:
        """Bound a wait on an unknown peer. If there are too many, an old one is cancelled.

        Refusing the new one instead would let idle sockets keep everyone out.
        """
        if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            self._evict()
        with trio.move_on_after(_STEP_SECONDS) as scope:
            self._unauthenticated[scope] = _source(stream)
            try:
                yield
            finally:
                self._unauthenticated.pop(scope, None)

    def _evict(self) -> bool:
        """Cancel the oldest wait of the address that has the most, and return whether one existed.

        That way a flood of connections displaces only itself.
        """
        if not self._unauthenticated:
            return False
        [(busiest, _)] = Counter(self._unauthenticated.values()).most_common(1)
        oldest = next(scope for scope, source in self._unauthenticated.items() if source == busiest)
        del self._unauthenticated[oldest]
        oldest.cancel()
        return True

    async def _serve(self, stream: trio.abc.Stream) -> None:
        try:
            try:
                await self._answer_request(stream)
            except* LinkError as ended:
                log.warning("a link ended: %s", first_of(ended))
        except* Exception:
            log.exception("a connection's handler failed")
        finally:
            await trio.aclose_forcefully(stream)
            if isinstance(stream, trio.SSLStream):
                # It refers to itself, so OpenSSL's buffers would wait for a full garbage
                # collection, and a flood of handshakes would pile up thousands of them.
                vars(stream).clear()

    async def _answer_request(self, stream: trio.abc.Stream) -> None:
        http = h11.Connection(h11.SERVER)
        request = None
        try:
            with self._waiting_unauthenticated(stream), suppress(*BROKEN):
                request, head, beyond = await read_head(stream, http)
        except h11.RemoteProtocolError as error:
            problem = "its head is too long" if error.error_status_hint == 431 else "it is not HTTP"
            refusal = _text(error.error_status_hint, f"cannot read the request: {problem}")
            await self._respond(stream, refusal)
        if not isinstance(request, h11.Request):
            return
        answer = await self._decide(request)
        if isinstance(answer, Handover):
            with nullcontext() if answer.authenticated else self._waiting_unauthenticated(stream):
                await answer.serve(stream, head + beyond)
                await linger(stream)
            return
        if isinstance(answer, Upgrade):
            acceptance = _answer_handshake(head)
            if isinstance(acceptance, bytes):
                await self._upgrade(stream, acceptance, beyond, answer)
                return
            answer = acceptance
        await self._respond(stream, answer, with_body=request.method != b"HEAD")

    async def _decide(self, request: h11.Request) -> Answer:
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        path = request.target.partition(b"?")[0].decode("latin-1")
        if self._routing.statistics().tasks_waiting < _MAX_ROUTING:
            try:
                with trio.move_on_after(_STEP_SECONDS):
                    async with self._routing:
                        asked = HttpRequest(request.method.decode(), path, bearer or None, headers)
                        return await self._route(asked)
            except Exception:
                log.exception("cannot route %.200a", path)
                return _text(500, "the server failed; its log has the cause")
        return _text(503, "the server is too busy; try again")

    async def _respond(
        self, stream: trio.abc.Stream, response: HttpResponse, *, with_body: bool = True
    ) -> None:
        headers = [("Content-Type", response.content_type), ("X-Content-Type-Options", "nosniff")]
        if response.status == 401:
            headers.append(("WWW-Authenticate", CHALLENGE.decode()))
        if response.status == 426:
            headers += [("Upgrade", "websocket"), ("Sec-WebSocket-Version", "13")]
        head = h11.Connection(h11.SERVER).send(
            final_response(response.status, response.body, headers)
        )
        with self._waiting_unauthenticated(stream), suppress(*BROKEN):
            await stream.send_all(head + response.body if with_body else head)
            await linger(stream)

    async def _upgrade(
        self, stream: trio.abc.Stream, acceptance: bytes, beyond: bytes, upgrade: Upgrade
    ) -> None:
        try:
            with trio.fail_after(_STEP_SECONDS):
                await stream.send_all(acceptance)
        except (trio.TooSlowError, *BROKEN):
            raise SendFailed("the peer did not take the answer to its handshake") from None
        side = wsproto.ConnectionType.SERVER
        async with open_transport(stream, side, beyond, keepalive=self._keepalive) as transport:
            await upgrade.handle(transport)


def _source(stream: trio.abc.Stream) -> str:
    plain = stream.transport_stream if isinstance(stream, trio.SSLStream) else stream
    if isinstance(plain, trio.SocketStream):
        with suppress(OSError):  # It has gone already.
            return str(plain.socket.getpeername()[0])
    return ""


def _answer_handshake(head: bytes) -> bytes | HttpResponse:
    """Return the bytes that accept this request for a websocket, or the response that refuses."""
    handshake = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
    try:
        handshake.receive_data(head)
        return handshake.send(AcceptConnection(subprotocol=SUBPROTOCOL))
    except RemoteProtocolError as error:
        return _text(426, f"this path takes only a websocket: {printable(str(error).encode())}")
    except LocalProtocolError:
        return _text(400, f"ask for the websocket subprotocol {SUBPROTOCOL}")
    except (UnicodeError, h11.ProtocolError):
        return _text(400, "the websocket request has a malformed header")


def _text(status: int, line: str) -> HttpResponse:
    return HttpResponse(status, f"{line}\n".encode())
