"""Runs one task for each peer, from its start to its removal."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

import trio
from attrs import evolve

from .._clock import timed_wait
from .._nursery import open_service_nursery
from ..plans.retrying import pause_before_retry, retry_transient
from ..protocol.commands import Part, Remove
from ..protocol.errors import Code, CompassError, as_refusal
from ..server.duties import TICK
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

# With no peers, the store is read only this often. On SQLite, nothing announces the peers of
# another process, which may have died since.
_IDLE_TICK = 10
# How many seconds to wait for the last entries of a peer, which may have its last cost.
_LAST_ENTRIES = 5


class _Keeper:
    def __init__(self, store: Store, runners: RunnerApi, scope: str) -> None:
        self._store = store
        self._runners = runners
        self._scope = scope
        self._kept: set[str] = set()

    async def run(self, leads: Callable[[], bool]) -> NoReturn:
        """Give each peer a task, while `leads` returns true. This runs until it is cancelled."""
        with self._store.changes.watch(peers.SPAWNED) as watch:
            async with trio.open_nursery() as nursery:
                while True:
                    pause, before = TICK, set(self._kept)  # These may end while we read.
                    with suppress(CompassError):  # The server's other duties report an outage.
                        found = await self._store.read(peers.unfinished, self._scope)
                        pause = TICK if found else _IDLE_TICK
                        for peer_id in found.keys() - before:
                            if found[peer_id] and leads():
                                self._kept.add(peer_id)
                                nursery.start_soon(self._keep, peer_id)
                    await watch.wait(pause)

    async def _keep(self, peer_id: str) -> None:
        """Be the task of one peer. If it fails or is cancelled, a later one goes on from here."""
        try:
            peer = await self._store.read(peers.get, peer_id)
            async with trio.open_nursery() as nursery:
                if peer.state == Phase.STARTING:  # A provision may hang, so we watch meanwhile.
                    nursery.start_soon(self._start, peer)
                tally = await self._watch(peer)
                nursery.cancel_scope.cancel()
            await self._remove(peer, tally)
        except Exception as error:
            log.info("%s", as_refusal(error, f"the peer {peer_id}").message)
        finally:
            self._kept.remove(peer_id)

    async def _start(self, peer: Row) -> None:
        """Have the peer provisioned, started and prompted, or else ended with the reason."""
        who, begin = Identity(peer.tenant, peer.account), transactions.first_command(peer)
        while True:
            try:
                failure = (await self._runners.begin(who, begin, _first_turn(peer), None)).failure
                # After `NOT_FOUND`, its transcript tells whether an earlier try has run the turn.
                if failure and (failure.part, failure.code) != (Part.PROMPT, Code.NOT_FOUND):
                    raise failure.error
                await self._store.write(transactions.note_started, peer.id, _first_turn(peer))
                return
            except CompassError as error:
                if error.code != Code.UNAVAILABLE:
                    reason = f"it could not start: {error.message}"
                    await self._store.write(transactions.end, peer.id, reason)
                    return
            await pause_before_retry()

    async def _watch(self, peer: Row) -> Tally:
        """Count the peer's cost, and return once the store says that it is to end."""
        store, tally, silence = self._store, Tally(), 0.0
        topics = peers.topic(peer.root_id), f"end:{peer.id}", f"end:{peer.parent_id}"
        with store.changes.watch(*topics) as watch:
            while (peer := await store.read(peers.get, peer.id)).state in peers.ACTIVE:
                before, tally = tally, await self._count(peer, tally)
                # With no link, what the agent says is waiting in its runner's spool.
                is_heard = self._runners.is_reachable(peer.runner_id)
                if tally != before or not (peer.state == Phase.STARTED and peer.held and is_heard):
                    silence = 0
                if reason := await store.read(watching.reason_to_end, peer, silence):
                    await store.write(transactions.end, peer.id, reason)
                else:
                    silence += await timed_wait(partial(watch.wait, math.inf), math.inf)
        return tally

    async def _count(self, peer: Row, before: Tally) -> Tally:
        tally = await self._store.read(watching.count, peer, before)
        if evolve(tally, entries=before.entries) != before:
            await self._store.write(transactions.note_tally, peer.id, tally)
        return tally

    async def _remove(self, peer: Row, tally: Tally) -> None:
        """Stop the peer and delete its container, or store that its runner has yet to."""
        remove = partial(self._runners.call, peer.runner_id, Remove(peer.container, force=True))
        is_removed = True
        try:
            # A `remove` aborts a provision that hangs, unless it has overtaken that `begin`.
            is_starting = peer.state == Phase.STARTING
            while is_starting:
                await retry_transient(remove)
                with trio.move_on_after(TICK):
                    await self._runners.wait_for_start(_first_turn(peer))
                    is_starting = False
            await retry_transient(remove)
        except CompassError as error:
            is_removed = not error.code.transient  # A runner retries a failed deletion itself.
        await long_poll(
            self._store,
            f"session:{peer.id}",
            lambda db: peers.get(db, peer.id).held,
            until=lambda held: not held,
            seconds=_LAST_ENTRIES if is_removed else 0,
        )
        await self._count(peer, tally)
        await self._store.write(transactions.note_ended, peer.id, is_removed=is_removed)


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
        nursery.start_soon(_Keeper(store, runners, scope).run, leads)
        yield
