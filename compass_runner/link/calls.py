"""Requests that await their replies, which are matched by id in any order.

This is the sending end of `execute-once`, and `core.Ledger` is the receiving end. A ledger runs
work in its caller's task, and forgets the run if that task is cancelled. Here no task runs
anything. The table has to keep each frame until its reply comes, whoever is waiting, in order to
send it again on the next link. A repeated id joins the entry that is there, since a reply could not
tell two entries apart.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any, Generic

import trio
from attrs import Factory, define

from ..protocol import frames
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..protocol.limits import MAX_UNANSWERED


def new_id() -> str:
    """Return a random id, which is unique even across restarts."""
    return secrets.token_hex(12)


@define(eq=False)
class Pending(Generic[R]):
    """One request. Any number of tasks may wait for its result."""

    body: Request[R]
    frame: str
    bulk: bool
    submitted: float = Factory(time.monotonic)
    _done: trio.Event = Factory(trio.Event)
    _outcome: Any = None

    def settle(self, outcome: R | CompassError) -> None:
        """Give every waiting task this result or error."""
        self._outcome = outcome
        self._done.set()

    async def result(self) -> R:
        """Return the reply, or raise its error. Cancelling this leaves the request running."""
        await self._done.wait()
        if isinstance(self._outcome, CompassError):
            raise self._outcome.copy()
        result: R = self._outcome
        return result


class Calls:
    """The unanswered requests of one end.

    A table may outlive a link: given to the next, it sends them again in their first order.
    `on_answer` is called with the kind of each answered request, and the seconds that it took.
    """

    def __init__(
        self, role: frames.Role, on_answer: Callable[[str, float], None] | None = None
    ) -> None:
        self._id_key = role.asks
        self._pending: dict[str, Pending[Any]] = {}
        self._send: Callable[[Pending[Any]], None] | None = None
        self._on_answer = on_answer

    def items(self) -> list[tuple[str, Pending[Any]]]:
        """Return the unanswered requests with their ids, oldest first."""
        return list(self._pending.items())

    def submit(
        self, body: Request[R], request_id: str | None = None, *, bulk: bool = False
    ) -> Pending[R]:
        """Queue a request, or join the unanswered one that has this id.

        This never blocks, so requests go out in the order of the calls to it. It raises
        `INVALID_ARGUMENT` if the id is in use for another request, and `RESOURCE_EXHAUSTED` if too
        many are unanswered.
        """
        request_id = request_id or new_id()
        if (pending := self._pending.get(request_id)) is not None:
            if pending.body != body:
                raise CompassError(Code.INVALID_ARGUMENT, "this id is in use for another request")
            return pending
        if len(self._pending) >= MAX_UNANSWERED:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, f"{MAX_UNANSWERED} requests are unanswered; retry later"
            )
        pending = Pending(body, frames.write_request(self._id_key, request_id, body), bulk)
        self._pending[request_id] = pending
        if self._send is not None:
            self._send(pending)
        return pending

    def resolve(self, reply: frames.Answered) -> None:
        """Hand a reply to whoever waits for it. One for an unknown id is ignored."""
        if (pending := self._pending.pop(reply.id, None)) is not None:
            pending.settle(frames.read_reply(reply.frame, type(pending.body)))
            if self._on_answer is not None:
                self._on_answer(pending.body.kind, time.monotonic() - pending.submitted)

    def settle(self, request_id: str, outcome: object) -> None:
        """Answer a request without the peer's reply."""
        self._pending.pop(request_id).settle(outcome)

    def fail_all(self, error: CompassError) -> None:
        """Make every unanswered request raise `error`."""
        failed, self._pending = self._pending, {}
        for pending in failed.values():
            pending.settle(error)

    def attach(self, send: Callable[[Pending[Any]], None]) -> None:
        """Send through `send` from now on, beginning with everything unanswered."""
        self._send = send
        for pending in self._pending.values():
            send(pending)

    def detach(self, send: Callable[[Pending[Any]], None]) -> None:
        """Undo `attach`, unless a newer link has taken over."""
        if self._send == send:
            self._send = None
