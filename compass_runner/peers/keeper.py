"""Runs one task for each peer, from its start to its removal."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from attrs import evolve

from .._clock import timed_wait
from .._nursery import open_service_nursery
from ..plans.retrying import retry_transient
from ..protocol.commands import Part, Remove
from ..protocol.errors import Code, CompassError, as_refusal
from ..server.duties import TICK, repeat
from ..server.polling import long_poll
from ..server.runner_api import RunnerApi
from ..store import peers, plans
from ..store.peers import Phase
from ..store.prepared import Row
from ..store.store import Store
from ..store.tokens import Identity
from . import transactions, watching
from .watching import Tally

log = logging.getLogger(__name__)

# A peer's output wakes nobody, so its cost and size are read this often while it has a turn.
_WORKING_POLL = 0.5
# On SQLite, nothing announces that another process has stopped an idle peer's parent.
_IDLE_POLL = 10
_PAUSE_AFTER_FAILURE = 30
# How many seconds to wait for the last entries of a peer, which may have its last cost.
_LAST_ENTRIES = 5


class _Keeper:
    def __init__(
        self,
        store: Store,
        runners: RunnerApi,
        nursery: trio.Nursery,
        scope: str,
        leads: Callable[[], bool],
    ) -> None:
        self._store = store
        self._runners = runners
        self._nursery = nursery
        self._scope = scope
        self._leads = leads
        self._kept: set[str] = set()
        self._may_have_peers = True

    def interval(self) -> float:
        """Poll only while there are peers, since nothing announces that we have become the leader.

        Otherwise announcements are enough. On SQLite they do not cross processes, but a server that
        adds a peer also keeps it. If that server dies, we see its runners enroll or become lost.
        """
        return TICK if self._may_have_peers else math.inf

    async def start_tasks(self) -> None:
        """As the leader, start a task for each peer that has none and can be worked on now."""
        self._may_have_peers, before = True, set(self._kept)  # These may end while we read.
        with suppress(CompassError):  # The server's other duties report an outage.
            found = await self._store.read(peers.unfinished, self._scope)
            self._may_have_peers = bool(found)
            for peer_id in found.keys() - before:
                if found[peer_id] and self._leads():
                    self._kept.add(peer_id)
                    self._nursery.start_soon(self._keep, peer_id)

    async def _keep(self, peer_id: str) -> None:
        """Start, watch and remove one peer. If this fails or is cancelled, a later task goes on."""
        try:
            peer = await self._store.read(peers.get, peer_id)
            async with trio.open_nursery() as nursery:
                if peer.state == Phase.STARTING:  # A provision may hang, so we watch meanwhile.
                    nursery.start_soon(self._start, peer)
                peer, tally = await self._watch(peer)
                nursery.cancel_scope.cancel()
            await self._remove(peer, tally)
        except Exception as error:
            refusal = as_refusal(error, "keeping it")
            if not refusal.code.transient:  # An outage is reported by the server's other duties.
                log.warning("the peer %s: %s; trying again", peer_id, refusal.message)
                await trio.sleep(_PAUSE_AFTER_FAILURE)
        finally:
            self._kept.remove(peer_id)

    async def _start(self, peer: Row) -> None:
        """Have the peer provisioned, started and prompted, or else ended with the reason."""
        who, command = Identity(peer.tenant, peer.account), transactions.first_command(peer)

        async def begin() -> None:
            failure = (await self._runners.begin(who, command, _first_turn(peer), None)).failure
            # After `NOT_FOUND`, its transcript tells whether an earlier try has run the turn.
            if failure and (failure.part, failure.code) != (Part.PROMPT, Code.NOT_FOUND):
                raise failure.error

        try:
            await retry_transient(begin)
        except CompassError as error:
            reason = f"it could not start: {error.message}"
            await self._store.write(transactions.end, peer.id, reason)
        else:
            await self._store.write(transactions.note_started, peer.id, _first_turn(peer))

    async def _watch(self, peer: Row) -> tuple[Row, Tally]:
        """Count the peer's cost, and return once the store says that it is to end."""
        store, tally, silence = self._store, Tally(), 0.0
        topics = peers.topic(peer.root_id), f"end:{peer.id}", f"end:{peer.parent_id}"
        with store.changes.watch(*topics) as watch:
            while True:
                before = tally
                peer, tally, reason = await store.read(watching.check, peer.id, before, silence)
                await self._store_tally(peer, before, tally)
                if peer.state not in peers.ACTIVE:
                    return peer, tally
                if reason:
                    if reason == watching.OVER_CAP:
                        await store.write(transactions.note_capped, peer.root_id)
                    await store.write(transactions.end, peer.id, reason)
                elif peer.state == Phase.STARTED and peer.held:
                    waited = await timed_wait(partial(watch.wait, math.inf), _WORKING_POLL)
                    silence = waited if tally != before else silence + waited
                    # With no link, what the agent says is waiting in its runner's spool.
                    if not self._runners.is_reachable(peer.runner_id):
                        silence = 0
                else:
                    silence = 0
                    await watch.wait(_IDLE_POLL)

    async def _count(self, peer: Row, before: Tally) -> None:
        await self._store_tally(peer, before, await self._store.read(watching.count, peer, before))

    async def _store_tally(self, peer: Row, before: Tally, tally: Tally) -> None:
        if evolve(tally, entries=before.entries) != before:
            await self._store.write(transactions.note_tally, peer.id, tally)

    async def _remove(self, peer: Row, tally: Tally) -> None:
        """Stop the peer and delete its container. Its place is freed even if that fails."""
        try:
            await self._remove_container(peer)
        except CompassError:
            await self._count(peer, tally)
            await self._store.write(transactions.note_ended, peer.id, is_removed=False)
            raise
        is_held = await long_poll(
            self._store,
            f"session:{peer.id}",
            lambda db: peers.get(db, peer.id).held,
            until=lambda held: not held,
            seconds=_LAST_ENTRIES,
        )
        await self._count(peer, tally)
        # If its last entries are late, the next task counts them.
        await self._store.write(transactions.note_ended, peer.id, is_removed=not is_held)

    async def _remove_container(self, peer: Row) -> None:
        remove = partial(self._runners.call, peer.runner_id, Remove(peer.container, force=True))
        # A `remove` aborts a provision that hangs, unless it has overtaken that `begin`.
        is_starting = transactions.may_be_starting(peer)
        while is_starting:
            await retry_transient(remove)
            with trio.move_on_after(TICK):
                await self._runners.wait_for_start(_first_turn(peer))
                is_starting = False
        await retry_transient(remove)


def _first_turn(peer: Row) -> str:
    return f"{peer.id}-turn"


async def wait_until_removed(store: Store, scope: str) -> None:
    """Give the scope's keeper some seconds to remove its peers. Their parents have all stopped."""
    await long_poll(
        store,
        plans.WORK,
        lambda db: peers.unfinished(db, scope),
        until=lambda left: not any(left.values()),
    )


@asynccontextmanager
async def open_keeper(
    store: Store, runners: RunnerApi, scope: str, leads: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """Keep the scope's peers for the block. Those that are live at its end are left to the next."""
    async with open_service_nursery(shield=False) as nursery:
        keeper = _Keeper(store, runners, nursery, scope, leads)
        watch = partial(repeat, store, interval=keeper.interval)
        nursery.start_soon(watch, keeper.start_tasks, peers.SPAWNED, "runners")
        yield
