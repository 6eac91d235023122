"""A runner or a client that is connected."""

import trio

from ..link.errors import ConnectionLost
from ..link.link import Link
from ..store.tokens import Identity


class ConnectedLink:
    """One link, and whose token opened it. Any task may evict it, at any time."""

    def __init__(self, identity: Identity, link: Link) -> None:
        self.identity = identity
        self.link = link
        self._evicted = trio.Event()
        self._close_with = (1000, "")

    def evict(self, code: int, reason: str) -> None:
        """Ask for its link to be closed. This does nothing if the link has already ended."""
        if not self._evicted.is_set():
            self._close_with = code, reason
            self._evicted.set()

    async def close_when_evicted(self) -> None:
        """Wait for an eviction, and then close the link.

        This runs as one of the link's own tasks, so that no other task waits on a dead socket.
        """
        await self._evicted.wait()
        code, reason = self._close_with
        await self.link.close(code, reason)
        self.link.fail(ConnectionLost(reason))
