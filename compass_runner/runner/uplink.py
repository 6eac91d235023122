"""The current link, for the parts of a runner that outlive it and call the server through it."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ..link.errors import PeerSilent
from ..link.link import Link
from ..protocol.calls import BindLifetime
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from .errors import CallFailed, CallUnanswered

CALL_TIMEOUT = 30
_RELAY_PAUSE = 0.25


class Uplink:
    """Any task may `relay`. Other calls are for a link's own tasks, and go out on that link."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._enrolled = trio.Event()
        self._features: frozenset[str] = frozenset()
        self._next_enroll = trio.lowlevel.ParkingLot()

    @property
    def connected(self) -> bool:
        return self._link is not None

    @contextmanager
    def using(self, link: Link) -> Iterator[None]:
        """Make this the current link for the block. Raises `BusyResourceError` if there is one."""
        if self.connected:
            raise trio.BusyResourceError("a runner has one link at a time")
        self._link, self._enrolled = link, trio.Event()
        try:
            yield
        finally:
            self._link = None

    def mark_enrolled(self, features: frozenset[str]) -> None:
        """Let calls through, now that the server has accepted us with these features."""
        self._features = features
        self._enrolled.set()
        self._next_enroll.unpark_all()

    async def wait_enrolled(self) -> None:
        """Wait for the reply to `enroll`. A command can arrive in the same message, or earlier."""
        if not self._enrolled.is_set():
            await self._enrolled.wait()

    async def agreed(self, feature: str) -> bool:
        """Return whether both ends have this feature, once that is known."""
        await self.wait_enrolled()
        return feature in self._features

    async def call(self, body: Request[R], doing: str) -> R:
        """Return the server's reply, or raise `CallFailed`. Cancelling does not take it back."""
        with trio.move_on_after(CALL_TIMEOUT):
            await self.wait_enrolled()
            try:
                return await self._current().call(body)
            except CompassError as error:
                raise CallFailed(doing, str(error)) from None
        raise CallUnanswered(doing, f"no answer to {body.kind} in {CALL_TIMEOUT} s")

    async def transfer(self, body: Request[R]) -> R:
        """Return the server's reply to a call that moves artifacts, which is sent after others.

        A transient error or a timeout is raised as transient, and any other as `CallFailed`.
        """
        with trio.move_on_after(CALL_TIMEOUT):
            await self.wait_enrolled()
            try:
                return await self._current().call(body, bulk=True)
            except CompassError as error:
                if error.code.transient:
                    raise
                raise CallFailed("transfer artifacts", str(error)) from None
        raise CompassError(Code.UNAVAILABLE, f"no answer to {body.kind} in {CALL_TIMEOUT} s")

    async def relay(self, body: Request[R]) -> R:
        """Return the server's reply, over whichever link brings one. The caller sets the deadline.

        The call must be safe to repeat: it is sent again after `UNAVAILABLE`, as when a link ends.
        """
        while True:
            while self._link is None or not self._enrolled.is_set():
                await self._next_enroll.park()
            try:
                return await self._link.call(body)
            except CompassError as error:
                if error.code != Code.UNAVAILABLE:
                    raise
            await trio.sleep(_RELAY_PAUSE)

    async def bind(self, container_name: str, session_id: str) -> None:
        """Bind the session's next lifetime, and drop the link if the server does not answer."""
        try:
            await self.call(BindLifetime(container_name, session_id), "bind the session")
        except CallUnanswered as error:
            # On a live link it could still take effect, and move the base under a later lifetime.
            self._current().fail(PeerSilent(error.message))
            raise

    def _current(self) -> Link:
        if self._link is None:
            raise RuntimeError("only a link's own tasks may call the server")
        return self._link
