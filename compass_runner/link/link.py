"""One end of a connection that speaks our protocol, as a `core.Connection`.

The loop, the tasks, the writer and the cause of the end are the dispatcher's. A link adds the
protocol: it decodes frames, encodes replies, and lets this end make requests of its own.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import trio

from .. import tracing
from ..core import BacklogExceeded, Dispatcher
from ..protocol import frames
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import R, Request, Signal
from ..protocol.limits import MAX_UNANSWERED
from .calls import Calls, Pending
from .errors import LinkError, Overloaded
from .outbox import Outbox
from .transport import Transport

log = logging.getLogger(__name__)

# This many frames are decoded between checkpoints, so a huge batch does not hog the event loop.
_BURST = 256

Arrival = frames.Asked | Signal
# It returns a request's result or `CompassError`, or `None` if there is nothing to send.
Handler = Callable[[Any], Awaitable[object]]


class Link:
    """Serves one transport, once. Replies reach their callers only while `serve` runs."""

    def __init__(self, transport: Transport, role: frames.Role) -> None:
        self._transport = transport
        self._role = role
        self._dispatcher = Dispatcher[Arrival, str](self, max_commands=2 * MAX_UNANSWERED)
        self._outbox = Outbox(transport, self._dispatcher.post)
        self._unread: deque[object] = deque()
        self._ended = False
        self._calls = self._own_calls = Calls(role)
        self._calls.attach(self._send_request)
        self.unusable_frames = 0

    async def serve(self, handle: Handler, *background: Callable[[], Awaitable[object]]) -> None:
        """Answer the peer with `handle`, and run `background`, until the link ends.

        Returns after a clean close. Otherwise it raises the `LinkError` that came first.
        """
        try:
            await self._dispatcher.run(
                partial(self._answer, handle),
                on_error=self._refuse,
                background=[self._keep_alive, *background],
            )
        except BacklogExceeded as error:
            raise Overloaded(str(error)) from None
        finally:
            self._ended = True
            self._calls.detach(self._send_request)
            self._own_calls.fail_all(_link_down())

    def fail(self, cause: LinkError) -> None:
        """End the link, and make `serve` raise `cause` unless there was an earlier one."""
        self._dispatcher.fail(cause)

    async def close(self, code: int = 1000, reason: str = "") -> None:
        """Send what is queued, if that is quick, then close the connection."""
        with trio.move_on_after(1):
            await self._outbox.flush()
        await self._transport.close(code, reason)

    async def call(self, body: Request[R], *, bulk: bool = False) -> R:
        """Ask the peer. Raises its `CompassError`, or `UNAVAILABLE` if the link ends first.

        Cancelling the wait does not take the request back.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._ended:
            raise _link_down()
        return await self._calls.submit(body, bulk=bulk).result()

    def signal(self, body: Signal) -> None:
        """Queue a signal for the writer."""
        self._put_request(frames.write_signal(body))

    def reply(self, asked: frames.Asked, outcome: object) -> None:
        """Queue a reply at once, for a handler that has more to do and then returns `None`."""
        self._dispatcher.post(self._encode(asked.id, asked.body.kind, outcome))

    def adopt(self, calls: Calls) -> None:
        """Carry a table of requests that outlives this link, in place of the link's own."""
        self._calls = calls
        calls.attach(self._send_request)

    def allow_batches(self) -> None:
        """Join frames into one message from now on, which the peer has agreed to."""
        self._outbox.batch = True

    async def receive(self) -> list[Arrival]:
        """Give the dispatcher the next requests and signals. Replies go to their callers."""
        await self._outbox.wait_for_room()
        if self._unread:
            await trio.lowlevel.checkpoint()
        else:
            try:
                self._unread.extend(frames.split(await self._transport.receive()))
            except ValueError as problem:
                self._unusable(problem)
        arrivals: list[Arrival] = []
        now = tracing.now()
        for _ in range(min(len(self._unread), _BURST)):
            try:
                frame = frames.read(self._unread.popleft(), self._role, now)
            except ValueError as problem:
                self._unusable(problem)
                continue
            if isinstance(frame, frames.Answered):
                self._calls.resolve(frame)
            elif isinstance(frame, frames.Malformed):
                self._dispatcher.post(self._encode(frame.id, "error", frame.error))
            else:
                arrivals.append(frame)
        return arrivals

    async def send(self, replies: Sequence[str]) -> None:
        """Write what the dispatcher's writer has collected."""
        await self._outbox.send(replies)

    async def _answer(self, handle: Handler, arrival: Arrival) -> str | None:
        outcome = await handle(arrival)
        if outcome is None or not isinstance(arrival, frames.Asked):
            return None
        return self._encode(arrival.id, arrival.body.kind, outcome)

    def _refuse(self, arrival: Arrival, error: Exception) -> str | None:
        if isinstance(arrival, frames.Asked):
            return self._encode(arrival.id, "error", as_refusal(error, arrival.body.kind))
        # A signal has no reply to carry the error.
        log.warning("could not act on %s: %s", arrival.kind, as_refusal(error, arrival.kind))
        return None

    def _encode(self, request_id: str, kind: str, outcome: object) -> str:
        frame = frames.write_reply(self._role.answers, request_id, kind, outcome)
        return self._outbox.count_reply(frame)

    async def _keep_alive(self) -> None:
        try:
            await self._transport.keepalive()
        except LinkError as cause:
            self.fail(cause)

    def _unusable(self, problem: ValueError) -> None:
        self.unusable_frames += 1
        if self.unusable_frames.bit_count() == 1:  # The 1st, 2nd, 4th…, so a flood logs little.
            log.warning("ignored unusable frame %d: %.200a", self.unusable_frames, str(problem))

    def _send_request(self, pending: Pending[Any]) -> None:
        self._put_request(pending.frame, bulk=pending.bulk)

    def _put_request(self, frame: str, *, bulk: bool = False) -> None:
        try:
            self._outbox.put_request(frame, bulk=bulk)
        except Overloaded as cause:
            self.fail(cause)


def _link_down() -> CompassError:
    return CompassError(Code.UNAVAILABLE, "the link ended before the reply came")
