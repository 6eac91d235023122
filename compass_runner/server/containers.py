"""Provision and remove, with the store kept in step."""

import logging

import trio
from attrs import evolve

from ..protocol.commands import Provision, Remove
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..store import placement, scheduling
from ..store.scheduling import Needs, NoRunner
from ..store.store import Store
from ..store.tokens import Identity
from .router import Router

log = logging.getLogger(__name__)

_WAIT_FOR_A_RUNNER = 5


class Containers:
    def __init__(self, store: Store, router: Router, private: bool) -> None:
        self._private = private
        self._store = store
        self._router = router

    async def provision(self, who: Identity, name: str, needs: Needs, request_id: str) -> str:
        """Make the container where it is placed, placing it first if need be. Returns where."""
        row = await self._store.read(placement.find_container, who.tenant, name)
        runner_id = row.runner_id if row else await self._place(who, name, needs)
        if needs.runner_id not in (None, runner_id):
            raise CompassError(Code.FAILED_PRECONDITION, f"{name} is on runner {runner_id}")
        try:
            await self._router.call(runner_id, Provision(name), request_id)
        except CompassError as error:
            if row is None and error.code != Code.UNAVAILABLE:
                await self._drop(who, name, runner_id)
            raise
        # A failed provision or a remove just ahead of ours will have dropped the row.
        await self._store.write(placement.place_container, who, name, runner_id)
        return str(runner_id)

    async def _place(self, who: Identity, name: str, needs: Needs) -> str:
        give_up = trio.current_time() + _WAIT_FOR_A_RUNNER
        with self._store.changes.watch("runners") as watch:
            while True:
                if self._private:  # Its runner is chosen only by name.
                    own = next((route.runner_id for route in self._router if route.peer), None)
                    needs = evolve(needs, runner_id=needs.runner_id or own, private=True)
                try:
                    return await self._store.write(scheduling.place, who, name, needs)
                except NoRunner:
                    if trio.current_time() >= give_up:
                        raise
                await watch.wait()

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
