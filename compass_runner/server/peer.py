"""Someone who has come in at a door."""

import trio
from attrs import define

from ..link.errors import ConnectionLost
from ..link.link import Link
from ..store.tokens import Identity


@define(eq=False)
class Peer:
    identity: Identity
    link: Link
    nursery: trio.Nursery
    evicted: bool = False

    def evict(self, code: int, reason: str) -> None:
        """Close its link. Its own nursery does the waiting, since the socket may be dead."""
        if not self.evicted:
            self.evicted = True
            self.nursery.start_soon(self._close, code, reason)

    async def _close(self, code: int, reason: str) -> None:
        await self.link.close(code, reason)
        self.link.fail(ConnectionLost(reason))
