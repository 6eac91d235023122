"""Provisions and removes containers for clients, and keeps their rows in the store up to date."""

import logging
from collections.abc import Sequence

import trio
from attrs import evolve
from sqlalchemy import Connection

from ..protocol.api import NewContainer
from ..protocol.commands import Provision, Provisioned, Remove
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..store import peers, placement
from ..store.prepared import Row
from ..store.scheduling import Needs, NoRunner
from ..store.store import Store
from ..store.tokens import Identity
from . import joining, transactions
from .ordering import RequestTicket
from .router import Router
from .scope import Scope

log = logging.getLogger(__name__)

_WAIT_FOR_A_RUNNER = 5


class Containers:
    """Its methods must not be cancelled halfway, so `ServerApi` runs them as shared calls."""

    def __init__(self, store: Store, router: Router, scope: Scope) -> None:
        self._store = store
        self._router = router
        self._scope = scope

    async def provision(
        self, who: Identity, new: NewContainer, ticket: RequestTicket
    ) -> Provisioned:
        """Make the container that a client has asked for, unless it exists."""
        needs = Needs(runner_id=new.runner_id, agent=new.agent, labels=new.labels)
        await self.ensure(who, new.container_name, needs, ticket, ticket.request_id)
        return Provisioned(new.container_name)

    async def ensure(
        self, who: Identity, name: str, needs: Needs, ticket: RequestTicket, command_id: str
    ) -> str:
        """Make a container where it is placed, placing it first if need be. Returns its runner.

        If no runner fits within a few seconds, this raises `NoRunner`.
        """
        row = await self._store.read(placement.find_container, who.tenant, name)
        runner_id: str = row.runner_id if row else await self._place(who, name, needs)
        if needs.runner_id not in (None, runner_id):
            raise CompassError(Code.FAILED_PRECONDITION, f"{name} is on runner {runner_id}")
        try:
            ticket.about_to_send(runner_id)
            await self._router.call(runner_id, Provision(name), command_id)
        except CompassError as error:
            if row is None and error.code != Code.UNAVAILABLE:
                await self._drop(who, name, runner_id)
            raise
        # Through another server, a remove or a failed provision just ahead of ours may have dropped
        # the row. But a remove that has overtaken us is behind ours at the runner.
        if ticket.aborted_by != Remove.kind:
            await self._store.write(placement.place_container, who, name, runner_id, needs.labels)
        return runner_id

    async def _place(self, who: Identity, name: str, needs: Needs) -> str:
        if self._scope.is_local:
            needs = evolve(needs, runner_id=needs.runner_id or self._scope.runner_id, is_local=True)
        give_up = trio.current_time() + _WAIT_FOR_A_RUNNER
        with self._store.changes.watch("runners") as watch:
            while True:
                try:
                    return await self._store.write(transactions.place, who, name, needs)
                except NoRunner:
                    if trio.current_time() >= give_up:
                        raise
                await watch.wait()

    async def remove(self, who: Identity, command: Remove, ticket: RequestTicket) -> Done:
        """Have a container deleted, and drop its row. An unknown container counts as removed."""
        row, parents = await self._store.read(_with_parents, who.tenant, command.container_name)
        if row is not None:
            await self._router.call(row.runner_id, command, ticket.request_id)
            await self._drop(who, row.name, row.runner_id)
            for session in parents:
                await joining.end_peers_for_client(self._store, session)
        return Done()

    async def _drop(self, who: Identity, name: str, runner_id: str) -> None:
        try:
            await self._store.write(placement.drop_container, who.tenant, name, runner_id)
        except CompassError as error:  # A stale row is harmless; on a full disk, remove must work.
            log.warning("container %s keeps its row: %s", name, error)


def _with_parents(db: Connection, tenant: str, name: str) -> tuple[Row | None, Sequence[Row]]:
    return placement.find_container(db, tenant, name), peers.roots_in(db, tenant, name)
