"""`peers-are-children`: whoever ends a session waits for its peers, as a nursery's block does.

This only orders the answer after their end. The keeper in `peers` would end them anyway.
"""

import math
from contextlib import suppress

import trio
from sqlalchemy import Connection

from ..protocol.errors import CompassError
from ..store import peers, scheduling
from ..store.prepared import Row
from ..store.store import Store

# A client waits at most this many seconds, since a peer's runner may be away.
_CLIENT_TIMEOUT = 20


async def end_peers(store: Store, root_id: str, scope: str | None, base: float = math.inf) -> None:
    """Return once the peers of a session that has stopped are gone, and their cost is counted.

    With a `scope`, it waits only for those that are kept there, since nobody may be keeping the
    others now. Those of a lifetime after the one with this `base` are left alone.
    """
    with store.changes.watch(peers.topic(root_id)) as watch:
        live = await store.write(_end_all, root_id, base)
        while any(scope in (None, each.scope) for each in live):
            await watch.wait()
            live = await store.read(_live, root_id, base)
            if any(each.state in peers.ACTIVE for each in live):  # A spawn was still on its way.
                live = await store.write(_end_all, root_id, base)


async def end_peers_for_client(store: Store, session: Row) -> None:
    """End a stopped session's peers, and wait briefly for them. A store error is ignored."""
    with trio.move_on_after(_CLIENT_TIMEOUT), suppress(CompassError):
        await end_peers(store, session.id, None, session.base)


def _live(db: Connection, root_id: str, base: float) -> list[Row]:
    return [each for each in peers.live_under(db, root_id) if each.root_base <= base]


def _end_all(db: Connection, root_id: str, base: float) -> list[Row]:
    scheduling.lock(db)
    peers.end(db, live := _live(db, root_id, base), peers.PARENT_ENDED)
    return live
