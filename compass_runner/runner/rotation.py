"""Gives a live session new secrets when the server signals that they have changed."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

import trio

from ..core import ContainerLocks
from ..protocol.commands import SecretsVersion
from ..protocol.errors import CompassError
from .inputs import SessionInputs
from .sessions import Session, SessionTable

_PAUSES = (1, 4, 15, 60)


class SecretRotator:
    """Fetches a session's new secrets, and writes them to its container.

    `hold_session` holds the lock of a session's container, and gives the session.
    """

    def __init__(
        self,
        sessions: SessionTable,
        locks: ContainerLocks,
        inputs: SessionInputs,
        hold_session: Callable[[str], AbstractAsyncContextManager[Session | None]],
    ) -> None:
        self._sessions = sessions
        self._locks = locks
        self._inputs = inputs
        self._hold_session = hold_session

    async def rotate(self, signal: SecretsVersion) -> None:
        """Give a session the current secrets, with no reload."""
        # The signal is not sent again on this link, so a transient fault must not lose it.
        for pause in _PAUSES:
            with suppress(CompassError, OSError):
                await self._rotate_once(signal)
                return
            await trio.sleep(pause)
        await self._rotate_once(signal)

    async def _rotate_once(self, signal: SecretsVersion) -> None:
        """Fetch without the container's lock, so that a slow server delays no `stop`."""
        # Taking the lock once puts this behind a `start` that arrived earlier.
        async with self._hold_session(signal.session_id) as session:
            if session is None or (lifetime := session.lifetime) is None:
                return
        # There is no checkpoint before this, so the turn of a later prompt waits for it.
        async with lifetime.rotating(signal):
            if session.secrets_version == signal.version:
                return
            secrets = await self._inputs.fetch_secrets(session)
            async with self._locks.hold(session.container.name):
                # A stopped session must get none, and a later lifetime has fetched its own.
                if self._sessions.get(session.id) is session and session.lifetime is lifetime:
                    lifetime.env = await self._inputs.put_secrets(session, secrets)
