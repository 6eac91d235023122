"""What a link needs from a connection: a websocket in real life, memory channels in tests."""

from collections.abc import Sequence
from typing import Protocol

from .errors import ConnectionLost, LinkError, Replaced, TokenRefused

CLOSE_REVOKED = 4401
CLOSE_REPLACED = 4409


def error_for_close(code: int, reason: str) -> LinkError | None:
    """Return the error that a close code means, or `None` for a clean close."""
    if code in (1000, 1001):
        return None
    meaning = {CLOSE_REVOKED: TokenRefused, CLOSE_REPLACED: Replaced}.get(code, ConnectionLost)
    return meaning(f"the link was closed with code {code}" + (f": {reason!r}" if reason else ""))


class Transport(Protocol):
    """Carries whole messages in order.

    After a clean close, both `send` and `receive` raise `trio.EndOfChannel`.
    """

    async def send(self, messages: Sequence[str]) -> None:
        """Send these in as few writes as possible. Raises `SendFailed` if that fails or stalls.

        Cancelling a send may leave half a message on the wire, so nothing may be sent after it.
        """

    async def receive(self) -> str | bytes:
        """Wait for the next message. Raises a `LinkError` if the connection ended badly.

        Cancelling it loses no message.
        """

    async def keepalive(self) -> None:
        """Ping until cancelled or closed. Raises `PeerSilent` if nothing comes back."""

    async def close(self, code: int = 1000, reason: str = "") -> None:
        """Close within a deadline, even if cancelled. Only the first call counts."""
