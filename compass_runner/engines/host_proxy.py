"""An HTTP proxy that connects only to allowed hosts, for a container with no network.

The runner serves it on a socket that is on the container's loopback, so it is the only way out. A
connection has one destination. The proxy looks that up once, and connects to an address that it has
checked, so a second answer from the DNS cannot lead elsewhere.
"""

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import h11
import trio

from .._http import HttpStream, final_response
from .._nursery import open_service_nursery
from ..protocol.errors import Code, CompassError
from . import relay
from .allowed_hosts import LOOPBACK, AllowedHosts, Host, Ip, parse_allowed, parse_host, parse_ip

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
# Each look-up takes one of the threads that the whole runner shares.
_MAX_LOOKUPS = 4
# Seconds for a client's head, for reaching its host, and for one of that host's addresses.
HEAD_TIMEOUT, CONNECT_TIMEOUT, _ADDRESS_TIMEOUT = 30, 60, 10
_OWN_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Failure(Exception):
    """The proxy answers the request itself, with this status and text."""

    def __init__(self, status: int, text: str) -> None:
        self.status = status
        self.text = text


class HostProxy:
    """Serves one container, in `nursery`. `on_refusal` gets a phrase for each refusal."""

    # It never changes, so a set-up may write it into a tool's settings.
    port = 31280

    def __init__(
        self, allowed: AllowedHosts, on_refusal: Callable[[str], None], nursery: trio.Nursery
    ) -> None:
        self._allowed = allowed
        self._on_refusal = on_refusal
        self._nursery = nursery
        self._serving: trio.CancelScope | None = None
        self._connections = 0
        self._lookups = trio.CapacityLimiter(_MAX_LOOKUPS)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that make programs use it."""
        url = f"http://127.0.0.1:{self.port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(_OWN_LOOPBACK)}
        upper = {name.upper(): value for name, value in lower.items()}
        return {**lower, **upper, "NODE_USE_ENV_PROXY": "1"}

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    def allow_providers(self, urls: Sequence[str]) -> None:
        self._allowed = AllowedHosts(self._allowed.hosts + check_hosts([], urls).hosts)

    @property
    def forwarded_ports(self) -> set[int]:
        """The listed ports of the runner's 127.0.0.1. No program asks a proxy for that address."""
        return {host.port for host in self._allowed.hosts if host.name == LOOPBACK and host.port}

    def start(
        self, listener: trio.SocketListener, forwarded: Mapping[int, trio.SocketListener] = {}
    ) -> None:
        """Serve the listeners until `stop`, and then close them. `forwarded` has them by port."""

        async def serve(scope: trio.CancelScope) -> None:
            with scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(trio.serve_listeners, self._handle, [listener])
                    for port, each in forwarded.items():
                        forward = partial(self._forward, Host(LOOPBACK, port))
                        nursery.start_soon(trio.serve_listeners, forward, [each])

        self._serving = trio.CancelScope()
        self._nursery.start_soon(serve, self._serving)

    async def _forward(self, host: Host, client: trio.SocketStream) -> None:
        with _containing_errors(), self._count_connection():
            async with await self._connect(host) as server:
                await relay.splice(client, server)

    def stop(self) -> None:
        if self._serving is not None:
            self._serving.cancel()
            self._serving = None

    async def _handle(self, stream: trio.SocketStream) -> None:
        client = HttpStream(stream, h11.SERVER, relay.MAX_HEAD_BYTES)
        # Once relaying has begun, closing the connection is the only way to report a failure.
        with _containing_errors():
            try:
                with self._count_connection():
                    await self._relay(client)
            except _Failure as failure:
                await _answer(client, failure)

    @contextmanager
    def _count_connection(self) -> Iterator[None]:
        if self._connections >= MAX_CONNECTIONS:
            raise _Failure(503, f"a container may have only {MAX_CONNECTIONS} connections")
        self._connections += 1
        try:
            yield
        finally:
            self._connections -= 1

    async def _relay(self, client: HttpStream) -> None:
        request, host = await _read_request(client)
        async with await self._connect(host) as server:
            if request.method == b"CONNECT":
                await relay.tunnel(client, server)
            else:
                await relay.forward(client, request, server)

    async def _connect(self, host: Host) -> trio.SocketStream:
        host = _without_localhost(host)
        if not self._allowed.lists(host):
            raise self._refuse(host.short, fix=host)
        problem: object = "no answer"
        with trio.move_on_after(CONNECT_TIMEOUT):
            found = await self._look_up(host)
            if not (usable := self._allowed.usable(found, host.port)):
                what = f"{host.short}, whose address is not public"
                raise self._refuse(what, fix=Host(found[0], host.port))
            for address in usable:
                try:
                    with trio.move_on_after(_ADDRESS_TIMEOUT):
                        return await trio.open_tcp_stream(str(address), host.port or 0)
                except OSError as error:
                    problem = error.__cause__ or error
        raise _Failure(502, f"cannot connect to {host}: {problem}")

    async def _look_up(self, host: Host) -> list[Ip]:
        if not isinstance(host.name, str):
            return [host.name]
        try:
            async with self._lookups:
                found = await trio.socket.getaddrinfo(host.name, 0, type=trio.socket.SOCK_STREAM)
        except OSError as error:
            raise _Failure(502, f"cannot look up {host.name}: {error.strerror}") from None
        return [parse_ip(str(address[0])) for *_, address in found]

    def _refuse(self, what: str, fix: Host) -> _Failure:
        self._on_refusal(phrase := f"connecting to {what} (needs --allow-host {fix.short})")
        return _Failure(403, f"refused {phrase}")


@contextmanager
def _containing_errors() -> Iterator[None]:
    """Log an error of one connection, and keep it from ending the proxy and the runner."""
    try:
        yield
    except* (_Failure, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError) as errors:
        logger.debug("a connection through the proxy broke: %r", errors.exceptions[0])
    except* Exception:
        logger.exception("a connection through the proxy failed")


async def _read_request(client: HttpStream) -> tuple[h11.Request, Host]:
    try:
        with trio.fail_after(HEAD_TIMEOUT):
            request = await client.receive()
            if isinstance(request, h11.Request) and request.method == b"CONNECT":
                await client.receive()  # h11 switches protocols only after the request's end.
    except h11.RemoteProtocolError as error:
        raise _Failure(error.error_status_hint, "the request is malformed or too long") from None
    if isinstance(request, h11.Request):
        target = request.target.decode()
        if ("://" not in target) if request.method == b"CONNECT" else target.startswith("http://"):
            with suppress(ValueError):
                if (host := parse_host(target)).port and "*" not in str(host):
                    return request, host
    raise _Failure(400, "send CONNECT HOST:PORT, or a request for an http:// URL")


async def _answer(client: HttpStream, failure: _Failure) -> None:
    body = f"compass-runner's proxy: {failure.text}\n".encode()
    with trio.fail_after(HEAD_TIMEOUT):
        await client.send(final_response(failure.status, body, [("Content-Type", "text/plain")]))
        await client.send(h11.Data(body))  # After a HEAD, h11 refuses this.


def check_hosts(listed: Sequence[str], providers: Sequence[str] = ()) -> AllowedHosts:
    """Return what these values of `--allow-host` allow, with the hosts of these URLs.

    Raises `FAILED_PRECONDITION` if the runner should use a proxy of its own for one of them.
    """
    hosts = (*map(parse_allowed, listed), *filter(None, map(_provider, providers)))
    proxies = getproxies_environment()
    schemes = sorted(proxies.keys() & {"http", "https", "all"})
    for host in hosts if schemes else ():
        if not any(proxy_bypass_environment(each, proxies) for each in (str(host), str(host.name))):
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"the runner has {schemes[-1].upper()}_PROXY set, and --allow-host cannot check"
                f" addresses through another proxy; if the runner can reach {host} directly, add"
                f" {str(host.name).removeprefix('*')} to NO_PROXY",
            )
    return AllowedHosts(hosts)


@asynccontextmanager
async def open_proxy(
    listed: Sequence[str], on_refusal: Callable[[str], None]
) -> AsyncIterator[HostProxy]:
    """Give a proxy for these values of `--allow-host`. Its tasks end with the block."""
    allowed = check_hosts(listed)
    async with open_service_nursery() as nursery:
        yield HostProxy(allowed, on_refusal, nursery)


def _provider(url: str) -> Host | None:
    try:
        return _without_localhost(parse_host(url))
    except ValueError:  # The URL is not repeated: it may hold a key.
        logger.warning("an agent's base URL is malformed, so its provider is not allowed")
        return None


def _without_localhost(host: Host) -> Host:
    return Host(LOOPBACK, host.port) if host.name == "localhost" else host
