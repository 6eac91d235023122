"""A server as the user named it, with the state folder to supply what was left out."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from attrs import field, frozen

from ..protocol.errors import CompassError
from . import discovery, tls
from .address import parse_url
from .dial import choose_proxy, dial
from .errors import DialFailed
from .transport import Transport


@frozen
class DialSettings:
    """Everything that one dial needs."""

    url: str
    token: str = field(repr=False)
    local: discovery.LocalServer | None
    ssl_context: ssl.SSLContext | None


@frozen(kw_only=True)
class Destination:
    """What the user gave. A URL or a token that is `None` comes from the state folder."""

    url: str | None
    token: str | None = field(repr=False)
    state_dir: Path
    # The file in the state folder that holds a token for this kind of peer.
    token_file: str
    ca_file: Path | None = None
    allow_insecure: bool = False

    def find(self) -> DialSettings:
        """Work out what to dial, or raise `CompassError` if nothing may be dialled. It blocks."""
        url, token, local = self.url, self.token, None
        if url is not None:
            parse_url(url)
        if url is None or token is None:
            url, token, local = discovery.complete(self.state_dir, url, token, self.token_file)
        if local is None:
            choose_proxy(parse_url(url), allow_insecure=self.allow_insecure)
        return DialSettings(url, token, local, tls.trusting(self.ca_file) if self.ca_file else None)

    @asynccontextmanager
    async def dial(self, path: str, *, keepalive: float = 10) -> AsyncIterator[Transport]:
        """Find the server and connect to `path`, as `dial.dial` does.

        It looks again each time, because a restarted server may have moved, and another program may
        have taken its port. A failure to find it is a `DialFailed`.
        """
        try:
            found = await trio.to_thread.run_sync(self.find)
        except CompassError as error:
            raise DialFailed(error.message) from None
        async with dial(
            found.url,
            path,
            found.token,
            keepalive=keepalive,
            ssl_context=found.ssl_context,
            allow_insecure=self.allow_insecure,
            local=found.local,
        ) as transport:
            yield transport
