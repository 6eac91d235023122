"""One end of a connection: requests in and out, and the cause of its end."""

import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Self

import trio

from ..protocol import frames
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request, Signal
from .calls import Calls, Pending
from .errors import LinkError, Overloaded
from .outbox import Lane, Outbox
from .transport import Transport

log = logging.getLogger(__name__)

# Frames decoded between checkpoints, so that a huge batch does not hog the event loop.
_BURST = 256


class Link:
    """Use it once::

        async with link.running() as nursery:
            async for arrivals in link:
                ...

    Replies reach their callers only while some task iterates.
    """

    def __init__(self, transport: Transport, role: frames.Role) -> None:
        self._transport = transport
        self._role = role
        self._outbox = Outbox()
        self._unread: deque[object] = deque()
        self._scope = trio.CancelScope()
        self._cause: LinkError | None = None
        self._closed = False
        self._calls = self._own_calls = Calls(role)
        self._calls.attach(self._send_request)
        self.unusable_frames = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[trio.Nursery]:
        """The connection's nursery, with the writer and the keepalive in it.

        Leaving the block cancels and joins every task. `cause-first`: if the link has failed,
        the cause is raised, however the block ended. A send that breaks is usually followed by
        an end of stream, and that must not pass for a clean close.
        """
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._watch, self._outbox.write_to, self._transport)
                    nursery.start_soon(self._watch, self._transport.keepalive)
                    yield nursery
                    nursery.cancel_scope.cancel()
        finally:
            self._closed = True
            self._calls.detach(self._send_request)
            self._own_calls.fail_all(_link_down())
        if self._cause is not None:
            raise self._cause

    def fail(self, cause: LinkError) -> None:
        """End the link. A cancel scope carries only a string, so the typed cause is kept here."""
        if self._cause is None:
            self._cause = cause
        self._scope.cancel(str(cause))

    async def close(self, code: int = 1000, reason: str = "") -> None:
        """Send what is queued, if that is quick, then close the connection."""
        with trio.move_on_after(1):
            await self._outbox.flush()
        await self._transport.close(code, reason)

    async def _watch(self, work: Callable[..., Awaitable[None]], *args: object) -> None:
        try:
            await work(*args)
        except LinkError as cause:
            self.fail(cause)
        except trio.EndOfChannel:
            self._closed = True  # A clean close. The receive loop reads on to the end.
            if self._outbox.backed_up:
                self._scope.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[frames.Asked | Signal]:
        """The next requests and signals, in arrival order. All else is dealt with here."""
        if not self._closed:
            await self._outbox.wait_for_room()
        if self._unread:
            await trio.lowlevel.checkpoint()
        else:
            try:
                self._unread.extend(frames.split(await self._transport.receive()))
            except ValueError as problem:
                self._unusable(problem)
            except LinkError as cause:
                self.fail(cause)
                raise StopAsyncIteration from None
            except trio.EndOfChannel:
                raise StopAsyncIteration from None
        arrivals: list[frames.Asked | Signal] = []
        for _ in range(min(len(self._unread), _BURST)):
            try:
                frame = frames.read(self._unread.popleft(), self._role)
            except ValueError as problem:
                self._unusable(problem)
                continue
            if isinstance(frame, frames.Answered):
                self._calls.resolve(frame)
            elif isinstance(frame, frames.Malformed):
                self._reply(frame.id, "error", frame.error)
            else:
                arrivals.append(frame)
        return arrivals

    def _unusable(self, problem: ValueError) -> None:
        self.unusable_frames += 1
        if self.unusable_frames.bit_count() == 1:  # The 1st, 2nd, 4th…, so a flood logs little.
            log.warning("ignored unusable frame %d: %.200a", self.unusable_frames, str(problem))

    def reply(self, asked: frames.Asked, outcome: object) -> None:
        """Queue a result, or a `CompassError`, for the writer."""
        self._reply(asked.id, asked.body.kind, outcome)

    def _reply(self, request_id: str, kind: str, outcome: object) -> None:
        frame = frames.write_reply(self._role.answers, request_id, kind, outcome)
        self._put(self._outbox.replies, frame)

    def signal(self, body: Signal) -> None:
        """Queue a signal for the writer."""
        self._put(self._outbox.requests, frames.write_signal(body))

    async def call(self, body: Request[R], *, bulk: bool = False) -> R:
        """Ask the peer. Raises its `CompassError`, or `UNAVAILABLE` if the link ends first.

        Cancelling the wait does not take the request back.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise _link_down()
        return await self._calls.submit(body, bulk=bulk).result()

    def adopt(self, calls: Calls) -> None:
        """Carry a table of requests that outlives this link, in place of the link's own."""
        self._calls = calls
        calls.attach(self._send_request)

    def allow_batches(self) -> None:
        """The peer has agreed to `batch`."""
        self._outbox.batch = True

    def _send_request(self, pending: Pending[Any]) -> None:
        self._put(self._outbox.bulk if pending.bulk else self._outbox.requests, pending.frame)

    def _put(self, lane: Lane, frame: str) -> None:
        try:
            lane.put(frame)
        except trio.WouldBlock:
            self.fail(Overloaded("the peer is not reading what it is sent"))


def _link_down() -> CompassError:
    return CompassError(Code.UNAVAILABLE, "the link ended before the reply came")
