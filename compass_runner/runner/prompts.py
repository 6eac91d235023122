"""A prompt on its way to a lifetime: it waits first for a lock, and then for the disk."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ..protocol.errors import Code, CompassError
from ..protocol.limits import MAX_QUEUED_TURNS, MAX_UNANSWERED
from .spool.backlog import Receipt

_SYNC_TIMEOUT = 30


class WaitingPrompts:
    """The prompts that wait for a container's lock, so that a `cancel` can reach them too."""

    def __init__(self) -> None:
        self._by_session: dict[str, set[str]] = {}
        # These marks outlive a link, since such a prompt is sent again and its `cancel` is not.
        self._cancelled: OrderedDict[str, None] = OrderedDict()

    @contextmanager
    def register(self, session_id: str, turn_id: str) -> Iterator[None]:
        """Enter a prompt for the block. Raises `RESOURCE_EXHAUSTED` if too many are waiting."""
        waiting = self._by_session.setdefault(session_id, set())
        if len(waiting) >= 4 * MAX_QUEUED_TURNS:
            raise CompassError(Code.RESOURCE_EXHAUSTED, "too many prompts are waiting; retry later")
        waiting.add(turn_id)
        try:
            yield
        finally:
            waiting.remove(turn_id)
            if not waiting:
                del self._by_session[session_id]

    def cancel(self, session_id: str) -> None:
        """Mark each prompt that has arrived for this session so far."""
        for turn_id in self._by_session.get(session_id, ()):
            self._cancelled[turn_id] = None
            if len(self._cancelled) > 2 * MAX_UNANSWERED:
                self._cancelled.popitem(last=False)

    def is_cancelled(self, turn_id: str) -> bool:
        return turn_id in self._cancelled


async def wait_until_written(receipt: Receipt) -> None:
    """Return once a queued prompt is on disk, or raise the reason why it is not."""
    # The turn is queued, so from here a cancellation must not keep it out of the ledger.
    with trio.move_on_after(_SYNC_TIMEOUT, shield=True):
        await receipt.settled.wait()
        if receipt.refusal is not None:
            raise receipt.refusal.copy()
        return
    raise CompassError(Code.INTERNAL, "the runner's disk is stuck; the turn runs if it recovers")
