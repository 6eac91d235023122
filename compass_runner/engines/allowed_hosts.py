"""Decides which hosts a container may reach. Nothing here does I/O.

A connection is checked twice. Its host must be listed, or else it is not even looked up. Then each
address of that host must be public, or be listed too. So whoever controls a listed name cannot
point it at the runner's own machine or network.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from attrs import frozen

from ..protocol.errors import Code, CompassError

Ip = IPv4Address | IPv6Address

LOOPBACK = IPv4Address("127.0.0.1")
_PORT_OF = {"http": 80, "https": 443}
# The last label is no number, since a resolver would take `127.1` or `0x7f000001` for an address.
_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?!(\d+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}")
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Early releases of Python 3.11 take most of this block for global.
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")


@frozen
class Host:
    """A name in lower case or an address, and a port.

    In a list of allowed hosts a name may begin with `*.`, and no port stands for 80 and 443.
    """

    name: str | Ip
    port: int | None = None

    def covers(self, other: "Host") -> bool:
        if other.port not in ((self.port,) if self.port else _PORT_OF.values()):
            return False
        if isinstance(self.name, str) and self.name.startswith("*."):
            return isinstance(other.name, str) and other.name.endswith(self.name[1:])
        return self.name == other.name

    @property
    def short(self) -> str:
        """The shortest value of `--allow-host` that covers it."""
        return str(Host(self.name) if self.port in _PORT_OF.values() else self)

    def __str__(self) -> str:
        name = f"[{self.name}]" if isinstance(self.name, IPv6Address) else str(self.name)
        return f"{name}:{self.port}" if self.port else name


def parse_host(text: str) -> Host:
    """Parse `HOST`, `HOST:PORT` or a URL, of which the rest is ignored. Raises `ValueError`."""
    with suppress(ValueError):
        text = f"[{IPv6Address(text)}]"
    parts = urlsplit(text if "://" in text else f"//{text}")
    # `urlsplit` skips some characters, and a scope would choose one of the runner's interfaces.
    is_plain = re.fullmatch(r"(\[[\w:.]+\]|[^\[\]%:]+)(:\d+)?", parts.netloc.rpartition("@")[2])
    is_plain = is_plain and re.fullmatch("[!-~]+", text)
    if not is_plain or parts.scheme not in ("", *_PORT_OF) or parts.port == 0:
        raise ValueError("not a host")
    name = (parts.hostname or "").removesuffix(".")
    port = parts.port or _PORT_OF.get(parts.scheme)
    return Host(name if _NAME.fullmatch(name.removeprefix("*.")) else parse_ip(name), port)


def parse_ip(text: str) -> Ip:
    """Parse an address. One that is IPv4 in IPv6 notation becomes IPv4, as it does in a socket."""
    address = ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def parse_allowed(text: str) -> Host:
    """Parse a value of `--allow-host`. Raises `INVALID_ARGUMENT`, with the fix, for a bad one."""

    def bad(problem: str) -> CompassError:
        return CompassError(Code.INVALID_ARGUMENT, problem)

    if "@" in text:  # The value is not repeated: it may hold a password.
        raise bad("an allowed host cannot have a user name or password; give only HOST[:PORT]")
    try:
        host = parse_host(text)
    except ValueError:
        raise bad(
            f"{text!r} is not a host; write it in ASCII, like example.com, '*.example.com',"
            " example.com:8443, 10.0.0.5 or [fd00::5]:8443"
        ) from None
    if re.search(r"[/?#].", text.split("://", 1)[-1]):
        raise bad(f"only a whole host can be allowed, not a path or a range; write {host.short}")
    if host.name == "localhost":
        raise bad(
            "localhost is the container's own, and needs no --allow-host; for a server on the"
            f" runner's machine, list its address and port, as in {LOOPBACK}:{host.port or 'PORT'}"
        )
    return host


def is_public(address: Ip) -> bool:
    """Return whether this is the address of one machine on the internet."""
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_ASSIGNMENTS)
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if inner := address.ipv4_mapped or address.sixtofour:
        return is_public(inner)
    return address.is_global and address in _GLOBAL_UNICAST


@frozen
class AllowedHosts:
    """The hosts to which a container may connect."""

    hosts: tuple[Host, ...]

    def lists(self, host: Host) -> bool:
        return any(each.covers(host) for each in self.hosts)

    def usable(self, addresses: Iterable[Ip], port: int | None) -> list[Ip]:
        """Return those addresses of a listed host that may be connected to."""
        return [each for each in addresses if is_public(each) or self.lists(Host(each, port))]
