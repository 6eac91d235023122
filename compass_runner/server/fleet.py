"""Lists, inspects and drains runners for clients."""

from contextlib import suppress

import trio
from sqlalchemy import Connection

from ..protocol import commands, fleet
from ..protocol.activity import Activity, Inspect
from ..protocol.errors import Code, CompassError
from ..store import runners, scheduling
from ..store.store import Store
from .router import Router

_SWEEP_TIMEOUT = 30
_INSPECT_TIMEOUT = 3


class Fleet:
    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router

    async def list_runners(self, tenant: str, with_local: bool) -> fleet.RunnerList:
        """Return the tenant's runners."""
        return fleet.RunnerList(await self._store.read(scheduling.listed, tenant, with_local))

    async def inspect(self, tenant: str, runner_id: str) -> Activity:
        """Ask a runner what it is doing. Raises `NOT_FOUND`, or else why it cannot say."""
        found = await self._store.read(runners.of_tenant, tenant, runner_id)
        if not found:
            raise CompassError(Code.NOT_FOUND, f"no runner {runner_id}; `runners` lists them")
        if "inspect" not in found[0].features:
            why = "lacks the `inspect` feature; upgrade it"
        elif not self._router.reachable(runner_id):
            why = "is not connected"
        else:
            with trio.move_on_after(_INSPECT_TIMEOUT):
                return await self._router.call(runner_id, Inspect())
            why = f"has not answered in {_INSPECT_TIMEOUT} s"
        raise CompassError(Code.FAILED_PRECONDITION, f"runner {runner_id} {why}")

    async def drain(self, tenant: str, request: fleet.DrainRunner) -> fleet.Draining:
        """Mark a runner as draining, stop its idle sessions, and return how many are left."""
        runner_id = request.runner_id
        await self._store.write(runners.set_draining, tenant, runner_id, not request.undo)
        if not request.undo and self._router.reachable(runner_id):
            with trio.move_on_after(_SWEEP_TIMEOUT), suppress(CompassError):
                await self._stop_idle(runner_id)
        return fleet.Draining(await self._store.read(_work_left, tenant, runner_id))

    async def _stop_idle(self, runner_id: str) -> None:
        async def stop(session_id: str) -> None:
            with suppress(CompassError):  # The next sweep finds it again.
                await self._router.call(runner_id, commands.Stop(session_id))

        stoppable = await self._store.read(scheduling.stoppable, runner_id)
        found = await self._router.call(runner_id, commands.Status())
        async with trio.open_nursery() as nursery:
            for each in found.statuses:
                if each.state == commands.State.READY and each.session_id in stoppable:
                    nursery.start_soon(stop, each.session_id)


def _work_left(db: Connection, tenant: str, runner_id: str) -> int:
    return scheduling.parked_on(db, runner_id) + scheduling.loads(db, tenant)[runner_id]
