"""What code that drives runners, such as a plan's supervisor, may ask of the server."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from ..link.calls import new_id
from ..protocol import api, commands
from ..protocol.fields import R, Request
from ..store.tokens import Identity
from .flights import Flights
from .router import Router
from .sessions import Sessions


class RunnerApi:
    def __init__(self, router: Router, sessions: Sessions, flights: Flights) -> None:
        self._router = router
        self._sessions = sessions
        self._flights = flights

    async def call(self, runner_id: str, command: Request[R], request_id: str | None = None) -> R:
        """Send a command and return its result. Cancelling leaves the command running."""
        return await self._router.call(runner_id, command, request_id)

    def is_linked(self, runner_id: str) -> bool:
        """Return whether the runner has a link to this server."""
        return self._router.linked(runner_id) is not None

    def is_reachable(self, runner_id: str) -> bool:
        """Return whether the runner has a link to this server or to another."""
        return self._router.reachable(runner_id)

    async def start_session(self, who: Identity, new: api.NewSession, request_id: str) -> str:
        """Start a session and return its id. Cancelling leaves the start running.

        A start that was cancelled halfway would leave a row that nobody releases.
        """
        start = partial(self._sessions.start, who, new, request_id)
        return (await self._flights.join(request_id, new, start)).session_id

    async def wait_for_start(self, request_id: str) -> None:
        """Wait until the `start_session` with this id, if one is running, has ended."""
        if (ended := self._flights.under_way(request_id)) is not None:
            await ended.wait()

    async def stop_session(self, who: Identity, session_id: str) -> None:
        """Return once the session is stopped. An unknown session counts as stopped."""
        await self._sessions.stop(who, commands.Stop(session_id), new_id())

    async def run_shared(self, key: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Share one run of `work` among callers with this key. Cancelling leaves it running."""
        return await self._flights.join(key, None, work)
