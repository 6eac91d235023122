"""The dialling end of a websocket.

`trio_websocket.open_websocket` can hang on exit, leak its socket or a `Cancelled`, and report a
bad certificate as a timeout, so each phase is done here, under its own deadline.
"""

import os
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial

import h11
import trio
from trio_websocket import WebSocketConnection, wrap_client_stream
from wsproto import ConnectionType

from ..protocol.errors import Code, CompassError
from ..protocol.frames import SUBPROTOCOL
from ..protocol.limits import MAX_MESSAGE_BYTES
from . import tls
from .address import Address, parse_url
from .discovery import LocalServer
from .errors import ConnectionLost, DialFailed, SendFailed, TokenRefused
from .heads import CHALLENGE, printable, read_head
from .proxy import Proxy, proxy_for
from .transport import Transport
from .websocket import QUEUE_SIZE, open_transport
from .wire import BROKEN, Wire

_PHASE_SECONDS = 10
_BODY_SECONDS = 1
_BODY_BYTES = 300


@asynccontextmanager
async def dial(
    url: str,
    door: str,
    token: str,
    *,
    keepalive: float = 10,
    ssl_context: ssl.SSLContext | None = None,
    allow_insecure: bool = False,
    local: LocalServer | None = None,
) -> AsyncIterator[Transport]:
    """Connect to one of a server's doors. Raises `DialFailed` or `TokenRefused`.

    A `local` server is on this machine, so it needs no proxy, and is known by its fingerprint.
    Leaving the block closes within a second: with 1000, 1001 if cancelled, or 1011 after an error.
    """
    address = parse_url(url)
    if not re.fullmatch(r"[!-~]{1,8192}", token):
        raise CompassError(
            Code.INVALID_ARGUMENT,
            "the token must be one word of at most 8192 printable ASCII characters;"
            " copy it again from `compass-runner token create`",
        )
    proxy = None if local else choose_way(address, allow_insecure=allow_insecure)
    first_hop = f"the proxy {proxy.address}" if proxy else str(address)
    async with AsyncExitStack() as stack:
        with _phase(f"cannot connect to {first_hop}"):
            # Trio sets TCP_NODELAY, and keeps the kernel's queue of unsent bytes short.
            hop = proxy.address if proxy else address
            stream: trio.abc.Stream = await trio.open_tcp_stream(hop.host, hop.port)
        stack.push_async_callback(_drop, stream)
        if proxy:
            with _phase(f"cannot reach {address} through {first_hop}"):
                stream = await proxy.tunnel(stream, address)
        if address.secure:
            with _phase(f"cannot set up TLS with {address}"):
                if local and local.fingerprint:
                    stream = await tls.start_pinned(stream, local.fingerprint)
                else:
                    stream = await tls.start(stream, address.host, ssl_context)
        wire = Wire(stream, ConnectionType.CLIENT, partial(_read_answer, stream, address))
        handshake = partial(_upgrade, wire, address, door, token)
        try:
            transport = await stack.enter_async_context(
                open_transport(wire, handshake, keepalive=keepalive)
            )
        except (ConnectionLost, SendFailed) as error:
            raise DialFailed(f"cannot open a websocket to {address}: {error}") from None
        yield transport


def choose_way(address: Address, *, allow_insecure: bool) -> Proxy | None:
    """The proxy to go through, if any. Raises `INVALID_ARGUMENT` if there is no safe way."""
    if address.secure:
        return proxy_for(address, os.environ)
    if address.is_loopback:  # A proxy would carry the token off this machine in the clear.
        return None
    if not allow_insecure:
        raise CompassError(
            Code.INVALID_ARGUMENT,
            f"the token would travel to {address} unencrypted; use wss://, or, on a network that"
            " you trust, pass --allow-insecure",
        )
    return proxy_for(address, os.environ)


async def _drop(stream: trio.abc.Stream) -> None:
    with trio.CancelScope(shield=True):  # A forceful close never waits.
        await trio.aclose_forcefully(stream)


@contextmanager
def _phase(failure: str) -> Iterator[None]:
    try:
        with trio.fail_after(_PHASE_SECONDS):
            yield
    except trio.TooSlowError:
        raise DialFailed(f"{failure}: no answer in {_PHASE_SECONDS} s") from None
    except (OSError, DialFailed, *BROKEN) as error:
        raise DialFailed(f"{failure}: {_explain(error)}") from None


def _explain(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _explain(error.exceptions[0])
    if error.__cause__ is not None:
        return _explain(error.__cause__)
    if isinstance(error, ssl.SSLCertVerificationError):
        return tls.explain_distrust(error)
    if isinstance(error, ssl.SSLError):
        return f"{error.reason or 'it hung up'}; if it does not speak TLS, use ws://"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "the connection broke"


async def _upgrade(
    wire: Wire, address: Address, door: str, token: str, nursery: trio.Nursery
) -> WebSocketConnection:
    with _phase(f"cannot open a websocket to {address}"):
        socket = await wrap_client_stream(
            nursery,
            wire,  # type: ignore[arg-type]  # Any stream will do.
            str(address),
            address.prefix + door,
            subprotocols=[SUBPROTOCOL],
            extra_headers=[(b"Authorization", f"Bearer {token}".encode())],
            message_queue_size=QUEUE_SIZE,
            max_message_size=MAX_MESSAGE_BYTES,
        )
    if socket.subprotocol != SUBPROTOCOL:
        raise DialFailed(f"{address} does not speak {SUBPROTOCOL}; check the URL")
    return socket


async def _read_answer(stream: trio.abc.Stream, address: Address) -> tuple[bytes, bytes]:
    """Let only a 101 through: trio-websocket hangs on an EOF here, and keeps a body of any size."""
    http = h11.Connection(h11.CLIENT)
    # h11 reads a response only after a request like the one that trio-websocket sends.
    http.send(h11.Request(method="GET", target="/", headers=[("Host", "-"), ("Upgrade", "-")]))
    http.send(h11.EndOfMessage())
    try:
        answer, head, beyond = await read_head(stream, http)
    except (h11.RemoteProtocolError, *BROKEN):
        answer = None
    if not isinstance(answer, h11.InformationalResponse | h11.Response):
        raise DialFailed(f"{address} hung up or did not answer in HTTP; check the scheme and port")
    if answer.status_code == 101:
        return head, beyond
    words = printable(await _read_body(stream, http), _BODY_BYTES)
    detail = f": {words}" if words else ""
    if answer.status_code == 401 and (b"www-authenticate", CHALLENGE) in answer.headers:
        raise TokenRefused(f"{address} refused the token{detail}")
    raise DialFailed(f"{address} answered with HTTP {answer.status_code}, not a websocket{detail}")


async def _read_body(stream: trio.abc.Stream, http: h11.Connection) -> bytes:
    body = b""
    with trio.move_on_after(_BODY_SECONDS), suppress(h11.RemoteProtocolError, *BROKEN):
        while len(body) < _BODY_BYTES:
            if (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(bytes(await stream.receive_some()))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                break
    return body
