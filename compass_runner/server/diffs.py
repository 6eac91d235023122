"""Gets a page of a plan's diff from someone who has its repository.

A client chooses that repository. If the server read it, one tenant could name another's, or any
that the server's own credentials reach. So a runner of the tenant reads it, as it did for the plan.
The server reads it itself only for the state folder's own user, whose `run` may have ended.
"""

from collections.abc import Awaitable, Callable

import trio

from ..protocol.diffs import DiffPage, ReadDiff
from ..protocol.errors import Code, CompassError
from ..protocol.overview import WorkSource
from ..store import runners, tokens
from ..store.store import Store
from .router import Router
from .scope import Scope

DiffReader = Callable[[ReadDiff], Awaitable[DiffPage]]
_RUNNERS_TRIED = 3
_TIMEOUT = 150


class Diffs:
    """`read_here` runs git in this process. Without it, only runners are asked."""

    def __init__(
        self, store: Store, router: Router, scope: Scope, read_here: DiffReader | None
    ) -> None:
        self._store = store
        self._router = router
        self._scope = scope
        self._read_here = read_here
        self._reading_here = trio.CapacityLimiter(2)

    async def read(self, tenant: str, source: WorkSource) -> DiffPage:
        """Return the page, or raise the error of the first runner that was asked."""
        command = source.command
        if not (command.kept_branch or command.commits):
            return DiffPage()
        is_own = tenant == tokens.DEFAULT and (self._scope.is_local or source.is_local)
        if is_own and self._read_here is not None:
            async with self._reading_here:
                return await self._read_here(command)
        able = [
            runner.id
            for runner in await self._store.read(runners.of_tenant, tenant)
            if "diffs" in runner.features and set(source.labels) <= set(runner.labels)
            if self._router.reachable(runner.id)
        ]
        # A path names a repository on only one machine.
        able.sort(key=lambda runner_id: runner_id != source.runner_id)
        errors = []
        with trio.move_on_after(_TIMEOUT):
            for runner_id in able[:_RUNNERS_TRIED]:
                try:
                    return await self._router.call(runner_id, command)
                except CompassError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        why = f"no runner answered in {_TIMEOUT} s" if able else "none that can is connected"
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"a runner reads the repository for a diff, and {why}; connect one, or use `plan diff`",
        )
