"""Decides what the dispatcher's writer sends next, and how frames are joined into messages.

Replies reach the writer through the dispatcher's result channel. This end's own requests wait here
instead, so that a reply never queues behind a backlog of them: each write takes the replies first,
then requests and signals, and then at most one frame of transcript data.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import trio

from ..protocol.limits import MAX_UNANSWERED, KiB, MiB
from .errors import Overloaded
from .transport import Transport

# This counts characters, of at most four bytes each, so a batch stays far under a message's limit.
_WRITE_SIZE = 256 * KiB
_BACKLOG_FRAMES = 4096
_BACKLOG_SIZE = 8 * MiB
_MAX_REQUESTS = 2 * MAX_UNANSWERED
# This is posted in place of a reply, to make the writer call `send` for the requests.
_WAKE_WRITER = ""


class Outbox:
    """The sending half of a link. `post` queues a frame in the dispatcher's result channel."""

    def __init__(self, transport: Transport, post: Callable[[str], None]) -> None:
        self._transport = transport
        self._post = post
        self._requests: deque[str] = deque()
        self._bulk: deque[str] = deque()
        self._wake_posted = False
        self._writing = False
        self._unsent_replies = self._unsent_size = 0
        self._progress = trio.lowlevel.ParkingLot()
        #: Whether the peer accepts several frames in one message.
        self.batch = False

    def count_reply(self, frame: str) -> str:
        """Count a reply that is on its way to the writer, and return it."""
        self._unsent_replies += 1
        self._unsent_size += len(frame)
        return frame

    def put_request(self, frame: str, *, bulk: bool = False) -> None:
        """Queue a request or a signal without waiting. Raises `Overloaded` if too many wait."""
        queue = self._bulk if bulk else self._requests
        if len(queue) >= _MAX_REQUESTS:
            raise Overloaded("the peer is not reading what it is sent")
        queue.append(frame)
        self._wake_writer()

    async def wait_for_room(self) -> None:
        """Wait while the peer is far behind in reading its replies.

        Only replies count. If requests did, two ends that both ask a lot would wait for each other.
        """
        while self._unsent_replies > _BACKLOG_FRAMES or self._unsent_size > _BACKLOG_SIZE:
            await self._progress.park()

    async def flush(self) -> None:
        """Wait until nothing is left to send."""
        await trio.lowlevel.checkpoint()
        while self._writing or self._unsent_replies or self._requests or self._bulk:
            await self._progress.park()

    async def send(self, posted: Sequence[str]) -> None:
        """Send these replies, and as many requests as fit into the last write with them."""
        replies = deque(frame for frame in posted if frame != _WAKE_WRITER)
        if len(replies) < len(posted):
            self._wake_posted = False
        while frames := list(self._next_write(replies)):
            self._writing = True
            try:
                await self._transport.send(self._messages(frames))
            except trio.EndOfChannel:
                pass  # The peer closed cleanly, and the receive loop reads on to that end.
            finally:
                self._writing = False
                self._progress.unpark_all()
            if not replies:  # Newer replies may be in the channel, and they go first.
                break
        if self._requests or self._bulk:
            self._wake_writer()

    def _wake_writer(self) -> None:
        if not self._wake_posted:
            self._wake_posted = True
            self._post(_WAKE_WRITER)

    def _next_write(self, replies: deque[str]) -> Iterator[str]:
        size = 0
        while replies and size < _WRITE_SIZE:
            size += len(replies[0])
            self._unsent_replies -= 1
            yield replies.popleft()
        self._unsent_size -= size
        while self._requests and size < _WRITE_SIZE:
            size += len(self._requests[0])
            yield self._requests.popleft()
        # With one bulk frame a write, the next reply waits for that much and not for the backlog.
        if self._bulk and size < _WRITE_SIZE:
            yield self._bulk.popleft()

    def _messages(self, frames: list[str]) -> list[str]:
        if not self.batch or len(frames) == 1:
            return frames
        if len(frames[-1]) > _WRITE_SIZE:  # Only the last can be large, and it travels alone.
            return [*self._messages(frames[:-1]), frames[-1]]
        return [f"[{','.join(frames)}]"]
