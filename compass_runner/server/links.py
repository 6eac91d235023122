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
from .peer import Peer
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
        new_handler: Callable[[Peer], RunnerHandler],
    ) -> None:
        self._store = store
        self._router = router
        self._api = api
        self._new_handler = new_handler
        self._peers: set[Peer] = set()

    async def serve_client(self, identity: Identity, transport: Transport) -> None:
        """Answer a client's requests until its link ends."""

        async def handle(asked: frames.Asked) -> object:
            return await answer(self._api, identity, asked.body, asked.id)

        await self._serve(Peer(identity, Link(transport, api.CLIENTS_SERVER)), handle)

    async def serve_runner(self, identity: Identity, transport: Transport) -> None:
        """Answer a runner's calls, and carry its commands, until its link ends."""
        peer = Peer(identity, Link(transport, frames.SERVER))
        handler = self._new_handler(peer)

        async def expect_enroll() -> None:
            await trio.sleep(_ENROLL_TIMEOUT)
            if handler.lease is None:
                peer.link.fail(PeerSilent(f"no enroll in {_ENROLL_TIMEOUT} s"))

        try:
            await self._serve(peer, handler.handle, expect_enroll)
        finally:
            # This waits for the link's tasks to end, since one of them may still attach it.
            self._router.detach(peer)
            self._store.changes.wake(["runners"])

    async def evict_revoked(self) -> None:
        """Have every link closed whose token is no longer in the store."""
        in_use = {peer.identity.token_id for peer in self._peers if peer.identity.token_id}
        if not in_use:
            return
        revoked = await self._store.read(tokens.revoked_among, in_use)
        for peer in self._peers:
            if peer.identity.token_id in revoked:
                peer.evict(CLOSE_REVOKED, "the token has been revoked")

    async def _serve(
        self, peer: Peer, handle: Handler, *background: Callable[[], Awaitable[None]]
    ) -> None:
        self._peers.add(peer)
        try:
            await peer.link.serve(handle, peer.close_when_evicted, *background)
        finally:
            self._peers.remove(peer)
