"""What code that drives runners, such as a plan's supervisor, may ask of the server."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from ..link.calls import new_id
from ..protocol import api, commands
from ..protocol.fields import R, Request
from ..store.runners import RunnerRecord
from ..store.tokens import Identity
from .ordering import RequestTicket
from .router import Router
from .sessions import Sessions
from .shared_calls import SharedCalls


class RunnerApi:
    """Its calls join no queue, so the caller orders them by waiting for each."""

    def __init__(self, router: Router, sessions: Sessions, shared: SharedCalls) -> None:
        self._router = router
        self._sessions = sessions
        self._shared = shared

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
        start = partial(self._sessions.start, who, new, RequestTicket(new, request_id))
        return (await self._shared.join(request_id, None, start)).session_id

    async def begin(
        self, who: Identity, begin: commands.Begin, turn_id: str, placed_on: RunnerRecord | None
    ) -> commands.Begun:
        """Provision a container, start a session and prompt it. Cancelling leaves that running."""
        send = partial(self._sessions.begin, who, begin, turn_id, placed_on)
        return await self._shared.join(turn_id, None, send)

    async def wait_for_start(self, request_id: str) -> None:
        """Wait until the `start_session` or `begin` with this id, if one is running, has ended."""
        await self._shared.wait(request_id)

    async def stop_session(self, who: Identity, session_id: str) -> None:
        """Return once the session is stopped. An unknown session counts as stopped."""
        stop = commands.Stop(session_id)
        await self._sessions.stop(who, stop, RequestTicket(stop, new_id()))

    async def run_shared(self, key: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Share one run of `work` among callers with this key. Cancelling leaves it running."""
        return await self._shared.join(key, None, work)
