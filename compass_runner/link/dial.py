"""The dialling end of a websocket.

A dial has up to four phases: TCP, a proxy's tunnel, TLS, and the websocket handshake. Each has its
own deadline, and its failure is a `DialFailed` that names it. `trio_websocket.open_websocket` has
no proxy support, can hang on exit, can leak its socket or a `Cancelled`, and reports a bad
certificate as a timeout.

wsproto does the handshake, and trio-websocket takes over from there. The library's own handshake
loses a refusal whose body ends with the stream, and keeps a body of any size
(`test_the_handshake_hangs_on_an_end_of_stream` and `test_a_refusal_is_kept_whatever_its_size` in
`tests/link/test_library.py`).
"""

import io
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import h11
import trio
from wsproto import ConnectionType, WSConnection
from wsproto.connection import ConnectionState
from wsproto.events import AcceptConnection, RejectConnection, RejectData, Request
from wsproto.utilities import RemoteProtocolError

from ..protocol.errors import Code, CompassError
from ..protocol.frames import SUBPROTOCOL
from . import tls
from .address import Address, parse_url
from .discovery import LocalServer
from .errors import DialFailed, LinkError, TokenRefused
from .heads import CHALLENGE, MAX_HEAD_BYTES, printable
from .proxy import Proxy, proxy_for
from .transport import Transport
from .websocket import open_transport
from .wire import BROKEN

_PHASE_SECONDS = 10
_BODY_SECONDS = 1
_BODY_BYTES = 4096


@asynccontextmanager
async def dial(
    url: str,
    path: str,
    token: str,
    *,
    keepalive: float = 10,
    ssl_context: ssl.SSLContext | None = None,
    allow_insecure: bool = False,
    local: LocalServer | None = None,
) -> AsyncIterator[Transport]:
    """Connect to one of a server's endpoints. Raises `DialFailed` or `TokenRefused`.

    A URL or a token that could never work is `INVALID_ARGUMENT`. A `local` server is on this
    machine, so it needs no proxy, and is known by its certificate's fingerprint.

    Leaving the block closes the websocket within a second: with code 1000, 1001 if cancelled, or
    1011 after an error. If the dial itself is cancelled, the socket is closed at once.
    """
    address = parse_url(url)
    if not re.fullmatch(r"[!-~]{1,8192}", token):
        raise CompassError(
            Code.INVALID_ARGUMENT,
            "the token must be one word of at most 8192 printable ASCII characters;"
            " copy it again from `compass-runner token create`",
        )
    proxy = None if local else choose_proxy(address, allow_insecure=allow_insecure)
    nearest_name = f"the proxy {proxy.address}" if proxy else str(address)
    async with AsyncExitStack() as stack:
        with _phase(f"cannot connect to {nearest_name}"):
            # Trio sets TCP_NODELAY, and keeps the kernel's queue of unsent bytes short.
            nearest = proxy.address if proxy else address
            stream: trio.abc.Stream = await trio.open_tcp_stream(nearest.host, nearest.port)
        stack.push_async_callback(_drop, stream)
        if proxy:
            with _phase(f"cannot reach {address} through {nearest_name}"):
                stream = await proxy.tunnel(stream, address)
        if address.secure:
            with _phase(f"cannot set up TLS with {address}"):
                if local and local.fingerprint:
                    stream = await tls.start_pinned(stream, local.fingerprint)
                else:
                    stream = await tls.start(stream, address.host, ssl_context)
        received = await _upgrade(stream, address, path, token)
        yield await stack.enter_async_context(
            open_transport(stream, ConnectionType.CLIENT, received, keepalive=keepalive)
        )


def choose_proxy(address: Address, *, allow_insecure: bool) -> Proxy | None:
    """Return the proxy to use, if any. Raises `INVALID_ARGUMENT` if the token would be exposed."""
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
    """Give a block its deadline, and turn its failure into a `DialFailed` about `failure`."""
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
        return tls.explain_bad_certificate(error)
    if isinstance(error, ssl.SSLError):
        return f"{error.reason or 'it hung up'}; if it does not speak TLS, use ws://"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "the connection broke"


async def _upgrade(stream: trio.abc.Stream, address: Address, path: str, token: str) -> bytes:
    """Do the websocket handshake, and return what was read beyond it."""
    handshake = WSConnection(ConnectionType.CLIENT)
    request = Request(
        host=str(address),
        target=address.prefix + path,
        subprotocols=[SUBPROTOCOL],
        extra_headers=[(b"Authorization", f"Bearer {token}".encode())],
    )
    answer, beyond = None, b""
    with _phase(f"cannot open a websocket to {address}"):
        try:
            await stream.send_all(handshake.send(request))
            answer, beyond = await _read_answer(stream, handshake)
        except BROKEN:
            pass
        except (RemoteProtocolError, h11.ProtocolError, UnicodeError) as error:
            if not isinstance(error.__context__, h11.RemoteProtocolError):  # So it was HTTP.
                raise DialFailed("the peer does not follow the websocket protocol") from None
    if isinstance(answer, RejectConnection):
        raise _refusal(address, answer, await _read_body(stream, handshake, beyond))
    if not isinstance(answer, AcceptConnection):
        raise DialFailed(f"{address} hung up or did not answer in HTTP; check the scheme and port")
    if answer.subprotocol != SUBPROTOCOL:
        raise DialFailed(f"{address} does not speak {SUBPROTOCOL}; check the URL")
    return beyond


async def _read_answer(stream: trio.abc.Stream, handshake: WSConnection) -> tuple[object, bytes]:
    """Return the answer and what was read beyond it. It is `None` if cut short or too long."""
    room = MAX_HEAD_BYTES
    while room and (data := await stream.receive_some(room)):
        room -= len(data)
        # wsproto gets a line at a time, since it would not give back the frames behind the head.
        for line in (unread := io.BytesIO(data)):
            handshake.receive_data(line)
            if answer := next(handshake.events(), None):
                return answer, unread.read()
    return None, b""


async def _read_body(stream: trio.abc.Stream, handshake: WSConnection, received: bytes) -> bytes:
    """Return as much of the start of a refusal's body as comes quickly."""
    size = 0
    with trio.move_on_after(_BODY_SECONDS), suppress(RemoteProtocolError, *BROKEN):
        while handshake.state is ConnectionState.REJECTING and size < _BODY_BYTES:
            data, received = received or bytes(await stream.receive_some(_BODY_BYTES)), b""
            handshake.receive_data(data)
            size += len(data)
    return b"".join(each.data for each in handshake.events() if isinstance(each, RejectData))


def _refusal(address: Address, answer: RejectConnection, body: bytes) -> LinkError:
    status, words = answer.status_code, printable(body)
    detail = f": {words}" if words else ""
    if status == 401 and (b"www-authenticate", CHALLENGE) in answer.headers:
        return TokenRefused(f"{address} refused the token{detail}")
    return DialFailed(f"{address} answered with HTTP {status}, not a websocket{detail}")
