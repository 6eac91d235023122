"""Answers the calls of gateways. Cancelling one takes nothing back, and a repeat adds nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from attrs import evolve
from sqlalchemy import Connection

from ..core import ContainerLocks
from ..plans import evidence
from ..protocol import peers as asks
from ..protocol.commands import Prompt
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..server.polling import long_poll
from ..server.runner_api import RunnerApi
from ..server.scope import Scope
from ..store import peers, placement, turns
from ..store.peers import Phase
from ..store.placement import Lease
from ..store.prepared import Row
from ..store.sessions import derived_id
from ..store.store import Store
from ..store.tokens import Identity
from . import parents, transactions


class PeerCalls:
    def __init__(self, store: Store, runners: RunnerApi, scope: Scope) -> None:
        self._store = store
        self._runners = runners
        self._scope = scope
        self._locks = ContainerLocks()

    async def answer(self, lease: Lease, call: asks.PeerCall) -> object:
        """Return the call's result. After `UNAVAILABLE`, the gateway sends the call again."""
        store = self._store
        match call:
            case asks.SpawnPeer():
                async with self._noting_cap():
                    parent, peer = await store.write(transactions.spawn, lease, self._scope, call)
                return await store.read(_report, parent, peer)
            case asks.MessagePeer():
                # It runs to its end even if the link does not, as a client's request does.
                send = partial(self._message, lease, call)
                return await self._runners.run_shared((lease.runner_id, call), send)
            case asks.WaitPeer():
                return await self._wait(lease, call)
            case asks.ListPeers():
                return await store.read(_list, lease, call)
            case asks.DespawnPeer():
                return await self._despawn(lease, call)
            case asks.FetchPatch():
                _, peer = await store.read(_find_started, lease, call)
                command = asks.ReadPatch(peer.container, call.offset)
                return await self._runners.call(peer.runner_id, command)

    @asynccontextmanager
    async def _noting_cap(self) -> AsyncIterator[None]:
        """Store a refusal at the spend cap, whose own transaction is rolled back."""
        try:
            yield
        except transactions.CapReached as refusal:
            await self._store.write(transactions.note_capped, refusal.root_id)
            raise

    async def _wait(self, lease: Lease, call: asks.WaitPeer) -> asks.PeerReport:
        parent, peer = await self._store.read(_find, lease, call)
        report = await long_poll(
            self._store,
            (peers.topic(peer.root_id), f"end:{peer.id}"),
            lambda db: _report(db, parent, peers.get(db, peer.id)),
            until=lambda report: report.peer.state not in call.states,
            seconds=call.milliseconds / 1000,
        )
        if report.peer.unread and report.peer.state == "idle" and "working" in call.states:
            await self._store.write(transactions.note_read, peer.id)
        return report

    async def _despawn(self, lease: Lease, call: asks.DespawnPeer) -> Done:
        peer = await self._store.write(transactions.despawn, lease, call)
        if await long_poll(
            self._store,
            peers.topic(peer.root_id),
            lambda db: peers.live_tree(db, peer),
            until=lambda left: not left,
        ):
            raise CompassError(Code.UNAVAILABLE, "the peer is still being removed")
        return Done()

    async def _message(self, lease: Lease, call: asks.MessagePeer) -> Done:
        parent, peer = await self._store.read(_find_started, lease, call)
        async with self._locks.hold(peer.id):  # Only the first of two messages may resume it.
            await self._deliver(parent, peer, call)
        return Done()

    async def _deliver(self, parent: parents.Parent, peer: Row, call: asks.MessagePeer) -> None:
        """Queue the turn if the peer is working, and otherwise resume it with that turn.

        The prompt is tried first even if the peer seems idle. The runner records its refusal, so a
        repeat cannot queue the text behind the very turn that the first call has begun.
        """
        store = self._store
        ids = queued, woken = derived_id(peer.id, call.key), derived_id(peer.id, call.key, "woken")
        if (turn_id := await store.read(turns.first_known, peer.id, ids)) is None:
            async with self._noting_cap():
                await store.read(transactions.check_spend_cap, parent)
            try:
                await self._runners.call(peer.runner_id, Prompt(peer.id, call.text), queued)
                turn_id = queued
            except CompassError as error:
                if error.code not in (Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                    raise
                turn_id = await self._known_once_stopped(peer, ids)
        if turn_id is None:
            await self._resume(peer, call.text, turn_id := woken)
        await store.write(transactions.note_turn, peer.id, turn_id)

    async def _known_once_stopped(self, peer: Row, ids: tuple[str, ...]) -> str | None:
        """Wait for the peer's last entries, since a runner that restarted may have had the turn."""
        held, known = await long_poll(
            self._store,
            f"session:{peer.id}",
            lambda db: (peers.get(db, peer.id).held, turns.first_known(db, peer.id, ids)),
            until=lambda found: not found[0] or found[1] is not None,
        )
        if held and known is None:
            raise CompassError(Code.UNAVAILABLE, "the peer's last turn is still being stored")
        return known

    async def _resume(self, peer: Row, text: str, turn_id: str) -> None:
        first = transactions.first_command(peer)
        begin = evolve(first, text=text, resume=True, workspace=None, setup=None)
        try:
            begun = await self._runners.begin(
                Identity(peer.tenant, peer.account), begin, turn_id, None
            )
            if begun.failure is not None:
                raise begun.failure.error
        except CompassError as error:
            raise _gone() if error.code == Code.NOT_FOUND else error from None


def _gone() -> CompassError:
    return CompassError(Code.NOT_FOUND, "its container is gone; despawn it, and spawn another")


_NamesAPeer = asks.MessagePeer | asks.WaitPeer | asks.FetchPatch


def _find(db: Connection, lease: Lease, call: _NamesAPeer) -> tuple[parents.Parent, Row]:
    parent = parents.identify(db, lease, call.session_id)
    return parent, parents.named(db, parent, call.name)


def _find_started(db: Connection, lease: Lease, call: _NamesAPeer) -> tuple[parents.Parent, Row]:
    parent, peer = _find(db, lease, call)
    if peer.state == Phase.STARTING:
        raise CompassError(Code.FAILED_PRECONDITION, f"{call.name} is starting; use wait_peer")
    if peer.state != Phase.STARTED:
        raise CompassError(Code.FAILED_PRECONDITION, f"{call.name} has ended: {peer.reason}")
    if placement.find_container(db, peer.tenant, peer.container) is None:
        raise _gone()
    return parent, peer


def _list(db: Connection, lease: Lease, call: asks.ListPeers) -> asks.PeerList:
    parent = parents.identify(db, lease, call.session_id)
    found = parents.descendants(db, parent)
    return asks.PeerList(tuple(peers.info(each, parent.prefix) for each in found))


def _report(db: Connection, parent: parents.Parent, peer: Row) -> asks.PeerReport:
    workspace = peer.command and transactions.first_command(peer).workspace
    info = peers.info(peer, parent.prefix)
    report = asks.PeerReport(peer=info, in_git=bool(workspace and workspace.repository))
    if info.state != "idle":
        return report
    last = turns.last(db, peer.id)
    end = turns.outcome(last) if last else None
    if end is None:
        return evolve(report, failure="its session ended before its turn began")
    said = evidence.closing_message(db, peer.id)
    return evolve(report, final_message=said, failure=None if end.ok else evidence.why(end))
