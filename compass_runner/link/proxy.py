"""Finds the HTTP proxy that the environment names, and opens a CONNECT tunnel through it."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import h11
import trio
from attrs import field, frozen

from ..protocol.errors import Code, CompassError
from . import tls
from .address import Address, parse_url
from .errors import DialFailed
from .heads import read_head


@frozen
class Proxy:
    """An HTTP proxy. `variable` is the environment variable that named it."""

    address: Address
    variable: str
    credentials: bytes | None = field(repr=False)

    async def tunnel(self, stream: trio.abc.Stream, to: Address) -> trio.abc.Stream:
        """Turn a stream to the proxy into one that leads to `to`. The caller sets the deadline.

        Any refusal raises `DialFailed`, even a 401, because the proxy does not judge the token.
        """
        if self.address.secure:
            try:
                stream = await tls.start(stream, self.address.host)
            except trio.BrokenResourceError as error:
                raise DialFailed(
                    f"TLS with the proxy failed ({error.__cause__}); name its authority in"
                    f" SSL_CERT_FILE, or write http:// in {self.variable} if it has no TLS"
                ) from None
        headers = [(b"Host", to.authority.encode())]
        if self.credentials is not None:
            headers.append((b"Proxy-Authorization", b"Basic " + b64encode(self.credentials)))
        http = h11.Connection(h11.CLIENT)
        request = h11.Request(method="CONNECT", target=to.authority, headers=headers)
        await stream.send_all(http.send(request) + http.send(h11.EndOfMessage()))
        try:
            answer, _, beyond = await read_head(stream, http)
        except h11.RemoteProtocolError:
            answer = None
        if not isinstance(answer, h11.Response):
            raise DialFailed(f"it hung up or did not answer in HTTP; check {self.variable}")
        if answer.status_code in (401, 407):
            problem = "refused the" if self.credentials else "wants a"
            raise DialFailed(
                f"it {problem} user name and password (HTTP {answer.status_code});"
                f" write {self.variable} like http://USER:PASSWORD@HOST:PORT"
            )
        if answer.status_code >= 300:
            raise DialFailed(f"it answered with HTTP {answer.status_code}; NO_PROXY goes around it")
        if beyond:  # In TLS and in HTTP alike, the client speaks first.
            raise DialFailed(f"it sent data of its own into the tunnel; check {self.variable}")
        return stream


def proxy_for(address: Address, environ: Mapping[str, str]) -> Proxy | None:
    """Return the proxy for this address, if any. Raises `INVALID_ARGUMENT` for a bad setting."""
    variable, url = _setting(environ, "https_proxy" if address.secure else "http_proxy")
    exceptions = _setting(environ, "no_proxy")[1].lower().replace(",", " ").split()
    if not url or any(_covers(exception, address) for exception in exceptions):
        return None
    with suppress(ValueError, CompassError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        user, at, host = parts.netloc.rpartition("@")
        # What follows the host may be the rest of a password with an unescaped slash.
        if parts.scheme in ("http", "https") and "@" not in "".join(parts[2:]):
            credentials = unquote_to_bytes(user if ":" in user else f"{user}:") if at else None
            return Proxy(parse_url(f"{parts.scheme}://{host}"), variable, credentials)
    raise CompassError(  # The value is not repeated: it may hold a password.
        Code.INVALID_ARGUMENT,
        f"{variable} is not the URL of an HTTP proxy; write it like"
        " http://[USER:PASSWORD@]HOST:PORT, with %XX for special characters",
    )


def _setting(environ: Mapping[str, str], lower: str) -> tuple[str, str]:
    """Return a variable's name and value. As in curl, the lower-case spelling wins."""
    name = lower if lower in environ else lower.upper()
    return name, environ.get(name, "").strip()


def _covers(exception: str, address: Address) -> bool:
    """Return whether an entry of NO_PROXY matches the address.

    An entry is `*`, a domain with its subdomains, an IP address or a CIDR block, and may have a
    port.
    """
    if exception.count(":") == 1 or "]:" in exception:
        exception, _, port = exception.rpartition(":")
        if port != str(address.port):
            return False
    if exception == "*":
        return True
    if address.ip is None:
        return f".{address.host.rstrip('.')}".endswith(f".{exception.strip('*.')}")
    try:
        return address.ip in ip_network(exception.strip("[]"), strict=False)
    except ValueError:
        return False
