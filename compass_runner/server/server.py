"""A whole server, apart from its sockets: it serves whichever transports it is given."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import attrs
import trio

from .._nursery import open_service_nursery
from ..link.calls import new_id
from ..link.errors import PeerSilent
from ..link.link import Handler, Link
from ..link.transport import CLOSE_REVOKED, Transport
from ..protocol import api, commands, fleet, frames
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Request
from ..protocol.frames import Asked
from ..protocol.plans import PlanRequest, SubmitPlan
from ..store import presence, relays, tokens
from ..store.scheduling import Needs
from ..store.store import Store
from ..store.tokens import Identity
from .containers import Containers
from .duties import repeat
from .fleet import Fleet
from .flights import Flights
from .liveness import LivenessMonitor
from .metrics import Metrics
from .peer import Peer
from .reading import Reading
from .relay import Relay
from .router import Router
from .runner_api import RunnerApi
from .runner_handler import RunnerHandler
from .sessions import Sessions
from .signals import Signals
from .tenancy import Tenancy

_ENROLL_TIMEOUT = 30

# Answers a client's request about plans, given its id.
PlanHandler = Callable[[Identity, PlanRequest, str], Awaitable[object]]


class Server:
    """Made by `open_server`."""

    def __init__(
        self,
        store: Store,
        nursery: trio.Nursery,
        lost_after: float,
        private: bool,
        plans: PlanHandler | None,
    ) -> None:
        self._plans = plans
        self._id = new_id()
        self._private = private
        self._peers: set[Peer] = set()
        self.flights = Flights(nursery)
        self.store = store
        self.router = Router(partial(store.changes.wake, [relays.topic(self._id)]))
        self._relay = Relay(store, self.router, self._id)
        self._liveness = LivenessMonitor(
            store, self.router, self._id, lost_after, lambda: self._relay.in_use, private
        )
        self._fleet = Fleet(store, self.router)
        self._signals = Signals(store, self.router)
        self._tenancy = Tenancy(store, self._signals)
        self.containers = Containers(store, self.router, private)
        self.sessions = Sessions(store, self.router, self.containers, self.flights)
        self.runners = RunnerApi(self.router, self.sessions, self.flights)
        self.reading = Reading(store, self.router)
        self.metrics = Metrics(store, self.router)

    async def serve_runner(self, identity: Identity, transport: Transport) -> None:
        peer = Peer(identity, Link(transport, frames.SERVER))
        handler = RunnerHandler(
            peer, self.store, self.router, self._signals, self.metrics, self._id, self._private
        )

        async def expect_enroll() -> None:
            await trio.sleep(_ENROLL_TIMEOUT)
            if handler.lease is None:
                peer.link.fail(PeerSilent(f"no enroll in {_ENROLL_TIMEOUT} s"))

        await self._serve(peer, handler.handle, expect_enroll)

    async def serve_client(self, identity: Identity, transport: Transport) -> None:
        peer = Peer(identity, Link(transport, api.CLIENTS_SERVER))
        await self._serve(peer, partial(self._answer_client, identity))

    async def _serve(
        self, peer: Peer, handle: Handler, *background: Callable[[], Awaitable[None]]
    ) -> None:
        self._peers.add(peer)
        try:
            await peer.link.serve(handle, peer.close_when_evicted, *background)
        finally:
            # Only now, since one of the link's tasks may have been attaching it to the last.
            self._peers.remove(peer)
            self.router.detach(peer)
            if peer.identity.runner_id is not None:
                self.store.changes.wake(["runners"])

    async def _answer_client(self, who: Identity, asked: Asked) -> object:
        return await self.answer(who, asked.body, asked.id)

    async def answer(self, who: Identity, request: Request[Any], request_id: str) -> object:
        work: Callable[[], Awaitable[object]]
        match request:
            case api.ListSessions():
                return await self.reading.status(who, request)
            case api.ReadTranscript():
                return await self.reading.transcript(who, request)
            case api.WaitTurn():
                return await self.reading.turn(who, request)
            case api.NewContainer():
                work = partial(self._provision, who, request, request_id)
            case api.NewSession():
                work = partial(self.sessions.start, who, request, request_id)
            case api.Resume():
                work = partial(self.sessions.resume, who, request, request_id)
            case commands.Prompt():
                work = partial(self.sessions.prompt, who, request, request_id)
            case commands.Cancel():
                work = partial(self.sessions.cancel, who, request, request_id)
            case commands.Stop():
                work = partial(self.sessions.stop, who, request, request_id)
            case commands.Reload():
                work = partial(self.sessions.reload, who, request, request_id)
            case commands.Remove():
                work = partial(self.containers.remove, who, request, request_id)
            case fleet.ListRunners() | fleet.DrainRunner():
                return await self._fleet.handle(who.tenant, request)
            case _ if isinstance(request, PlanRequest):
                if self._plans is None:
                    raise CompassError(Code.UNIMPLEMENTED, "this server runs no plans")
                work = partial(self._plans, who, request, request_id)
                if not isinstance(request, SubmitPlan):
                    return await work()
                body = hash(repr(attrs.asdict(request)))  # Its own repr hides the text.
                return await self.flights.join((who.tenant, request_id), body, work, remember=True)
            case _:
                assert isinstance(request, api.TenantRequest)
                work = partial(self._tenancy.handle, who.tenant, request)
        # No runner's ledger can be relied on to answer a repeat of these.
        remember = isinstance(request, commands.Reload | api.RemoveSecret | api.Prune)
        # A change runs to its end, store and all, even if the client goes away.
        return await self.flights.join((who.tenant, request_id), request, work, remember=remember)

    async def _provision(
        self, who: Identity, new: api.NewContainer, request_id: str
    ) -> commands.Provisioned:
        needs = Needs(runner_id=new.runner_id, agent=new.agent, labels=new.labels)
        await self.containers.provision(who, new.container_name, needs, request_id)
        return commands.Provisioned(new.container_name)

    async def _evict_revoked(self) -> None:
        in_use = {peer.identity.token_id for peer in self._peers if peer.identity.token_id}
        if not in_use:
            return
        revoked = await self.store.read(tokens.revoked_among, in_use)
        for peer in self._peers:
            if peer.identity.token_id in revoked:
                peer.evict(CLOSE_REVOKED, "the token has been revoked")


@asynccontextmanager
async def open_server(
    store: Store, *, lost_after: float = 60, private: bool = False, plans: PlanHandler | None = None
) -> AsyncIterator[Server]:
    """A runner that has had no link for `lost_after` seconds is lost.

    A `private` server lives only as long as one command, and its runner is its own.
    """
    await store.write(tokens.add_tenant, tokens.DEFAULT)
    async with open_service_nursery() as nursery:
        server = Server(store, nursery, lost_after, private, plans)
        await server._liveness.look()
        upkeep = partial(repeat, store, rest=True)  # A whole fleet may enroll at once.
        nursery.start_soon(upkeep, server._liveness.look, "runners")
        nursery.start_soon(upkeep, server._signals.send_due, "supplies")
        nursery.start_soon(upkeep, server._evict_revoked, "tokens")
        nursery.start_soon(server._relay.run)
        yield server
    with trio.move_on_after(2), suppress(CompassError):  # The others would notice, but later.
        await store.write(presence.retire, server._id)
