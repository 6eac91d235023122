"""Provision and remove, with the store kept in step."""

import logging
from collections.abc import Iterator

import trio

from ..protocol.calls import Enroll
from ..protocol.commands import Provision, Remove
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..store import placement
from ..store.store import Store
from ..store.tokens import Identity
from .router import Router

log = logging.getLogger(__name__)

_WAIT_FOR_A_RUNNER = 5


class Containers:
    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router

    async def provision(
        self,
        who: Identity,
        command: Provision,
        runner_id: str | None,
        request_id: str,
        agent: str | None = None,
    ) -> str:
        """Make the container where it is placed, placing it first if need be. Returns where."""
        name = command.container_name
        row = await self._store.read(placement.find_container, who.tenant, name)
        new = row is None
        if row is None:
            chosen = await self.choose(
                who, runner_id, agent, workspaces=command.workspace is not None
            )
            row = await self._store.write(placement.place_container, who, name, chosen)
        if runner_id not in (None, row.runner_id):
            raise CompassError(Code.FAILED_PRECONDITION, f"{name} is on runner {row.runner_id}")
        try:
            await self._router.call(row.runner_id, command, request_id)
        except CompassError as error:
            if new and error.code != Code.UNAVAILABLE:
                await self._drop(who, name, row.runner_id)
            raise
        # A failed provision or a remove just ahead of ours will have dropped the row.
        await self._store.write(placement.place_container, who, name, row.runner_id)
        return str(row.runner_id)

    def _linked(self, who: Identity, runner_id: str | None) -> Iterator[Enroll]:
        for name, route in self._router.all_linked():
            ours = route.lease and route.lease.tenant == who.tenant
            if route.hello and ours and runner_id in (None, name):
                yield route.hello

    async def agents_on_offer(self, who: Identity, runner_id: str | None) -> set[str] | None:
        """`None` if that is not known."""
        offers = [hello.agents for hello in self._linked(who, runner_id)]
        return None if not offers or None in offers else {a for each in offers for a in each or ()}

    async def choose(
        self, who: Identity, runner_id: str | None, agent: str | None, *, workspaces: bool
    ) -> str:
        with trio.move_on_after(_WAIT_FOR_A_RUNNER), self._store.changes.watch("runners") as watch:
            while True:
                for hello in self._linked(who, runner_id):
                    offers = None in (agent, hello.agents) or agent in (hello.agents or ())
                    if offers and (not workspaces or "workspaces" in hello.features):
                        return hello.runner_id
                await watch.wait()
        raise CompassError(
            Code.UNAVAILABLE,
            f"no {'such ' if runner_id else ''}runner is connected; start one with"
            " `compass-runner connect URL`",
        )

    async def remove(self, who: Identity, command: Remove, request_id: str) -> Done:
        row = await self._store.read(placement.find_container, who.tenant, command.container_name)
        if row is not None:
            await self._router.call(row.runner_id, command, request_id)
            await self._drop(who, row.name, row.runner_id)
        return Done()

    async def _drop(self, who: Identity, name: str, runner_id: str) -> None:
        try:
            await self._store.write(placement.drop_container, who.tenant, name, runner_id)
        except CompassError as error:  # A stale row is harmless; on a full disk, remove must work.
            log.warning("container %s keeps its row: %s", name, error)
