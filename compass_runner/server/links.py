"""Serves the links of runners and clients, and closes those whose tokens are revoked."""

from collections.abc import Awaitable, Callable

import trio

from ..link.errors import PeerSilent
from ..link.link import Handler, Link
from ..link.transport import CLOSE_REVOKED, Transport
from ..protocol import api, frames
from ..store import tokens
from ..store.store import Store
from ..store.tokens import Identity
from .api import ServerApi
from .client_handler import answer
from .connected_link import ConnectedLink
from .router import Router
from .runner_handler import RunnerHandler

_ENROLL_TIMEOUT = 30


class ServerLinks:
    """The open links of one server.

    Each `serve_` method returns after a clean close, and otherwise raises the link's `LinkError`.
    """

    def __init__(
        self,
        store: Store,
        router: Router,
        api: ServerApi,
        new_handler: Callable[[ConnectedLink], RunnerHandler],
    ) -> None:
        self._store = store
        self._router = router
        self._api = api
        self._new_handler = new_handler
        self._links: set[ConnectedLink] = set()

    async def serve_client(self, identity: Identity, transport: Transport) -> None:
        """Answer a client's requests until its link ends."""

        async def handle(asked: frames.Asked) -> object:
            return await answer(self._api, identity, asked.body, asked.id)

        await self._serve(ConnectedLink(identity, Link(transport, api.CLIENTS_SERVER)), handle)

    async def serve_runner(self, identity: Identity, transport: Transport) -> None:
        """Answer a runner's calls, and carry its commands, until its link ends."""
        connected = ConnectedLink(identity, Link(transport, frames.SERVER))
        handler = self._new_handler(connected)

        async def expect_enroll() -> None:
            await trio.sleep(_ENROLL_TIMEOUT)
            if handler.lease is None:
                connected.link.fail(PeerSilent(f"no enroll in {_ENROLL_TIMEOUT} s"))

        try:
            await self._serve(connected, handler.handle, expect_enroll)
        finally:
            # This waits for the link's tasks to end, since one of them may still attach it.
            self._router.detach(connected)
            self._store.changes.wake(["runners"])

    async def evict_revoked(self) -> None:
        """Have every link closed whose token is no longer in the store."""
        in_use = {
            connected.identity.token_id for connected in self._links if connected.identity.token_id
        }
        if not in_use:
            return
        revoked = await self._store.read(tokens.revoked_among, in_use)
        for connected in self._links:
            if connected.identity.token_id in revoked:
                connected.evict(CLOSE_REVOKED, "the token has been revoked")

    async def _serve(
        self, connected: ConnectedLink, handle: Handler, *background: Callable[[], Awaitable[None]]
    ) -> None:
        self._links.add(connected)
        try:
            await connected.link.serve(handle, connected.close_when_evicted, *background)
        finally:
            self._links.remove(connected)
