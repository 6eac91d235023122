"""Assembles a whole server, apart from its sockets, and runs its background tasks."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

import trio
from attrs import frozen

from .._nursery import open_service_nursery
from ..link.calls import new_id
from ..protocol.errors import Code, CompassError
from ..protocol.peers import PeerCall
from ..store import presence, relays, tokens
from ..store.placement import Lease
from ..store.store import Store
from .api import PlanHandler, ServerApi
from .artifacts import keep_deleting
from .containers import Containers
from .diffs import DiffReader, Diffs
from .duties import repeat
from .fleet import Fleet
from .links import ServerLinks
from .liveness import LivenessMonitor
from .metrics import Metrics
from .reading import Reading
from .relay import Relay
from .router import Router
from .runner_api import RunnerApi
from .runner_handler import PeerHandler, RunnerHandler
from .scope import FLEET, Scope
from .sessions import Sessions
from .shared_calls import SharedCalls
from .signals import Signals
from .tenancy import Tenancy

_RETIRE_TIMEOUT = 2


@frozen
class Server:
    """The three ways into a server. `open_server` makes it."""

    # What clients can ask.
    api: ServerApi
    # What code that drives runners, such as a plan's supervisor, can ask.
    runners: RunnerApi
    # Serves a transport that a client or a runner has opened.
    links: ServerLinks


async def _no_peers(lease: Lease, call: PeerCall) -> NoReturn:
    raise CompassError(Code.UNIMPLEMENTED, "this server keeps no peers; do the work yourself")


@asynccontextmanager
async def open_server(
    store: Store,
    *,
    lost_after: float = 60,
    scope: Scope = FLEET,
    plans: PlanHandler | None = None,
    read_diff: DiffReader | None = None,
    peers: Callable[[RunnerApi], PeerHandler] = lambda runners: _no_peers,
) -> AsyncIterator[Server]:
    """Run a server for the block. A runner that has no link for `lost_after` seconds is lost.

    However the block ends, unfinished requests are then cancelled, and the store is told that this
    server has gone.
    """
    await store.write(tokens.add_tenant, tokens.DEFAULT)
    server_id = new_id()
    router = Router(partial(store.changes.wake, [relays.topic(server_id)]))
    relay = Relay(store, router, server_id)
    liveness = LivenessMonitor(store, router, relay, server_id, lost_after, scope)
    signals = Signals(store, router)
    metrics = Metrics(store, router)
    shared = SharedCalls()
    containers = Containers(store, router, scope)
    sessions = Sessions(store, router, containers)
    api = ServerApi(
        store=store,
        shared=shared,
        containers=containers,
        sessions=sessions,
        reading=Reading(store, router),
        tenancy=Tenancy(store, signals),
        fleet=Fleet(store, router),
        metrics=metrics,
        diffs=Diffs(store, router, scope, read_diff),
        plans=plans,
    )
    runners = RunnerApi(router, sessions, shared)
    new_handler = partial(
        RunnerHandler, store, router, signals, metrics, server_id, scope, peers(runners)
    )
    links = ServerLinks(store, router, api, new_handler)
    await liveness.check()
    try:
        async with open_service_nursery() as nursery:
            upkeep = partial(repeat, store, throttle=True)  # A whole fleet may enroll at once.
            nursery.start_soon(upkeep, liveness.check, "runners")
            nursery.start_soon(upkeep, signals.send_due, "supplies")
            nursery.start_soon(upkeep, links.evict_revoked, "tokens")
            nursery.start_soon(keep_deleting, store)
            nursery.start_soon(relay.run)
            nursery.start_soon(shared.run)
            yield Server(api, runners, links)
    finally:
        # If this fails, the other servers still notice, but later.
        with trio.move_on_after(_RETIRE_TIMEOUT, shield=True), suppress(CompassError):
            await store.write(presence.retire, server_id)
