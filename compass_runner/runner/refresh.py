"""The config worker: reloads the sessions whose config is behind, each at its own pace.

`no-self-deadlock`: a signal starts a pass, which fetches the config and starts one task for each
session that is behind. That task waits without the lock until its session is idle. Then it takes
the lock once, and calls a reload that takes none.
"""

import logging
from collections.abc import Iterable

import trio

from ..protocol.commands import State
from ..protocol.errors import as_refusal
from .host import Host
from .inputs import SessionInputs
from .sessions import Session

logger = logging.getLogger(__name__)

_RELOAD_TIMEOUT = 300
_RETRY_AFTER = 5


class ConfigWorker:
    """It lasts as long as one link."""

    def __init__(self, host: Host, inputs: SessionInputs) -> None:
        self._host = host
        self._inputs = inputs
        self._refreshing: set[Session] = set()

    async def run(self) -> None:
        """Refresh sessions until cancelled. Start it with the link, before any command arrives."""
        self._host.config_changed()  # A signal may have been missed while the link was down.
        async with trio.open_nursery() as nursery:
            # No server repeats a refresh that the last link cut in half. It takes the lock now, so
            # that the prompts which waited for it do not find their session `ERRORED`.
            self._start_refreshes(nursery, [s for s in self._host.sessions if s.refresh_owed])
            async for _ in self._host.config_signals:
                try:
                    await self._inputs.fetch_config()
                except Exception as error:
                    logger.warning("%s", as_refusal(error, "the config refresh").message)
                    await trio.sleep(_RETRY_AFTER)
                    self._host.config_changed()
                    continue
                self._start_refreshes(nursery, self._host.sessions)

    def _start_refreshes(self, nursery: trio.Nursery, sessions: Iterable[Session]) -> None:
        # A pass does not wait for these tasks, or one long turn would delay the next pass.
        for session in sessions:
            if self._has_old_config(session) and session not in self._refreshing:
                self._refreshing.add(session)
                nursery.start_soon(self._refresh_session, session)

    def _has_old_config(self, session: Session) -> bool:
        return (
            self._host.sessions.get(session.id) is session
            and (session.live or session.refresh_owed)
            and session.config_version != self._inputs.config_version
        )

    async def _refresh_session(self, session: Session) -> None:
        tried = None  # Each version is tried once. After a failure it waits for the next pass.
        try:
            while self._has_old_config(session) and tried != self._inputs.config_version:
                if session.lifetime is not None:
                    await session.lifetime.idle()  # It holds no lock, so `stop` gets through.
                # A command that is about to stop or restart it goes first.
                await self._host.sessions.settled(session.id)
                async with self._host.locks.hold(session.container.name):
                    busy = session.state == State.WORKING or self._host.sessions.expects(session.id)
                    if self._has_old_config(session) and not busy:
                        tried = self._inputs.config_version
                        await self._reload(session)
        finally:
            self._refreshing.remove(session)

    async def _reload(self, session: Session) -> None:
        """Reload it. The launch puts the config in place, and advances the version on success."""
        name = session.container.name
        try:
            with self._host.sessions.expect(session.id, name, begins=True) as transition:
                transition.deadline = trio.current_time() + _RELOAD_TIMEOUT
                await self._host.reload_locked(session, transition)
        except Exception as error:
            refusal = as_refusal(error, "the config refresh")
            logger.warning("session %s did not get the new config: %s", session.id, refusal.message)
        finally:
            session.refresh_owed = not session.live
