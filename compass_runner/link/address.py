"""Parses and checks a server's URL."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import quote, urlsplit

from attrs import frozen

from ..protocol.errors import Code, CompassError

_SECURE = {"ws": False, "http": False, "wss": True, "https": True}


@frozen
class Address:
    """Where a server is. `prefix` is the URL's path, escaped and with no slash at its end."""

    secure: bool
    host: str
    port: int
    prefix: str = ""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        try:
            ip = ip_address(self.host)
        except ValueError:
            return None
        return getattr(ip, "ipv4_mapped", None) or ip

    @property
    def is_loopback(self) -> bool:
        """Whether it is spelled as loopback. Other names could be made to resolve anywhere."""
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def __str__(self) -> str:
        return self.authority.removesuffix(":443" if self.secure else ":80")


def parse_url(url: str) -> Address:
    """Return where a URL points. Raises `INVALID_ARGUMENT`, with the fix, for a bad one."""

    def bad(problem: str) -> CompassError:  # The URL is not repeated: it may hold a secret.
        return CompassError(
            Code.INVALID_ARGUMENT,
            f"the server URL {problem}; write it like wss://HOST[:PORT][/PREFIX] or ws://HOST:PORT",
        )

    if " " in url or not url.isprintable():
        raise bad("holds a space or a control character")
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise bad("has a malformed host or port") from None
    if parts.scheme not in _SECURE:
        raise bad("must begin with ws://, wss://, http:// or https://")
    if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
        raise bad("has no usable host and port")
    if parts.username is not None:
        raise bad("cannot hold a user name or password, as the token is given separately")
    if parts.query or parts.fragment:
        raise bad("cannot have a query or a fragment")
    secure = _SECURE[parts.scheme]
    prefix = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
    return Address(secure, host, port or (443 if secure else 80), prefix)
