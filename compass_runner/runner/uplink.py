"""The current link, for the parts of a runner that outlive it and call the server through it."""

import trio

from ..link.errors import PeerSilent
from ..link.link import Link
from ..protocol.calls import BindLifetime
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request

CALL_TIMEOUT = 30


class Uplink:
    """Only tasks in a connection's nursery call, so there always is a link, and it is theirs."""

    _link: Link

    def __init__(self) -> None:
        self._enrolled = trio.Event()
        self._features: frozenset[str] = frozenset()

    def connected(self, link: Link) -> None:
        self._link = link
        self._enrolled = trio.Event()

    def enrolled(self, features: frozenset[str]) -> None:
        self._features = features
        self._enrolled.set()

    async def agreed(self, feature: str) -> bool:
        # A command can arrive in the same message as the reply to `enroll`.
        await self._enrolled.wait()
        return feature in self._features

    async def call(self, body: Request[R], doing: str) -> R:
        """Every failure is `INTERNAL`: the server's `NOT_FOUND`, passed on as the result of a
        `start`, would make it provision the container again."""
        with trio.move_on_after(CALL_TIMEOUT):
            await self._enrolled.wait()
            try:
                return await self._link.call(body)
            except CompassError as error:
                raise CompassError(Code.INTERNAL, f"could not {doing}: {error}") from None
        silence = f"could not {doing}: no answer to {body.kind} in {CALL_TIMEOUT} s"
        if isinstance(body, BindLifetime):
            # On a live link it could still land, and move the base under a later lifetime.
            self._link.fail(PeerSilent(silence))
        raise CompassError(Code.INTERNAL, silence)
