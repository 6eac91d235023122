"""`no-leaks`: removes the containers of attempts that have ended.

A removal is stored with its attempt's verdict, so the next step need not wait for it, and no crash
loses it. The attempt's worker makes the first try, and the end of the plan waits for that. If the
runner is lost or stays away, the row stays, and the leader tries again once that runner is back.

Every command here may be repeated, so it does no harm if two servers try at once.
"""

import logging
from collections.abc import Callable
from functools import partial

import trio

from ..protocol.commands import Remove
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import R, Request
from ..server.runner_api import RunnerApi
from ..store import removals
from ..store.removals import Removal
from ..store.store import Store
from .retrying import retry_transient
from .transactions import finishing

log = logging.getLogger(__name__)

# A sweep starts at most this many removals.
_PER_SWEEP = 64


class Remover:
    """Carries out stored removals, and tries each container in only one task at a time."""

    def __init__(self, store: Store, runners: RunnerApi) -> None:
        self._store = store
        self._runners = runners
        self._under_way: set[str] = set()

    async def sweep(self, scope: str, nursery: trio.Nursery) -> None:
        """Start a task for each of the scope's removals that is due and not under way."""
        before = set(self._under_way)  # These may end while we read.
        due = await self._store.read(removals.due, scope)
        for removal in [each for each in due if each.container not in before][:_PER_SWEEP]:
            nursery.start_soon(self.remove, removal)

    async def remove(self, removal: Removal, can_wait: Callable[[], bool] = lambda: False) -> None:
        """Try a removal. It raises no error, as its row stays until the outcome is stored.

        `can_wait` says whether that write may wait to share a transaction.
        """
        if removal.container in self._under_way:
            return
        self._under_way.add(removal.container)
        try:
            await self._remove(removal, can_wait)
        except Exception as error:
            log.info("%s", as_refusal(error, f"removing {removal.container}").message)
        finally:
            self._under_way.remove(removal.container)

    async def _remove(self, removal: Removal, can_wait: Callable[[], bool]) -> None:
        refusal = None
        try:
            await self._keep_work(removal)
            await self._ask(removal, Remove(removal.container, force=True))
        except CompassError as error:
            if error.code.transient:
                await self._store.write(finishing.postpone_removal, removal)
                return
            refusal = error.message
        write = self._store.write_later if can_wait() else self._store.write
        await write(finishing.end_removal, removal, refusal)

    async def _keep_work(self, removal: Removal) -> None:
        """Keep what work is owed, and store where, while the container can still tell."""
        if removal.keep is None:
            return
        try:
            branch = (await self._ask(removal, removal.keep)).branch
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
        else:
            await self._store.write(finishing.note_kept, removal, branch)

    async def _ask(self, removal: Removal, command: Request[R]) -> R:
        return await retry_transient(partial(self._runners.call, removal.runner_id, command))
