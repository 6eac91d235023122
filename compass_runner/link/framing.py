"""The state and the limits of one open websocket. There is no I/O here.

trio-websocket drives a wsproto connection: it feeds it bytes, acts on its events, and asks it for
the frames to send. `Framing` is the connection that we give it. wsproto parses and builds every
frame, and `Framing` watches the events go by to decide two things for `wire.Wire`: which frames
wait to be written, and whether to read on.

Each rule here makes up for something that trio-websocket does when left alone. The tests that the
comments name show that behaviour, and are in `tests/link/test_library.py`.
"""

from collections.abc import Generator
from enum import Enum, auto

from wsproto import ConnectionType, WSConnection
from wsproto.connection import Connection, ConnectionState
from wsproto.events import CloseConnection, Event, Message, Pong, Request
from wsproto.extensions import Extension
from wsproto.frame_protocol import CloseReason, Opcode, ParseFailed, RsvBits

from ..protocol.limits import MAX_MESSAGE_BYTES, MiB
from .errors import LinkError

_MAX_FRAGMENTS = 2**17
_MAX_QUEUED_PONGS = 1024
# This counts characters. Each message adds an overhead, so that empty ones count too.
_MAX_BACKLOG = 1 * MiB
_OVERHEAD = 64
_PEER_HAS_CLOSED = (ConnectionState.REMOTE_CLOSING, ConnectionState.CLOSED)
_NO_RESERVED_BITS = RsvBits(False, False, False)


class ReaderAction(Enum):
    """What the reader should do next."""

    CONTINUE = auto()
    PAUSE = auto()
    STOP = auto()


class Framing(WSConnection):
    """A websocket whose handshake is over. `received` is what came right behind the handshake."""

    def __init__(self, side: ConnectionType, received: bytes = b"") -> None:
        super().__init__(side)
        self.connection: Connection = Connection(side, [_SizeLimit()], received)
        #: Why writing has failed, if it has.
        self.failure: LinkError | None = None
        #: Whether nothing more may be queued, because the connection is closing or has failed.
        self.sealed = False
        #: Whether the library is partway through the events of one read.
        self.decoding = False
        self._outgoing: list[bytes] = []
        self._queued_pongs = 0
        self._bad_frame = False
        self._partial_size = self._backlog = 0

    @property
    def has_outgoing(self) -> bool:
        """Whether any frame waits to be written."""
        return bool(self._outgoing)

    @property
    def reader_action(self) -> ReaderAction:
        """Pause while too much waits for the receiver, and stop if no more input can be of use.

        The library's own bound counts messages, whatever their size, and stops pongs when it is
        reached (`test_a_full_queue_stops_pongs`).
        """
        if self._bad_frame:  # wsproto would keep all further input, and parse none of it.
            return ReaderAction.STOP
        if self._backlog > _MAX_BACKLOG:
            return ReaderAction.STOP if self.sealed else ReaderAction.PAUSE
        return ReaderAction.CONTINUE

    def events(self) -> Generator[Event, None, None]:
        """Yield wsproto's events, counting the messages and answering a frame that it refuses."""
        self.decoding = True
        for event in self.connection.events():
            if isinstance(event, Message):
                self._partial_size += len(event.data)
                # Only whole messages count, so one that is larger than the backlog can arrive.
                if event.message_finished:
                    self._backlog += self._partial_size + _OVERHEAD
                    self._partial_size = 0
            elif isinstance(event, CloseConnection) and self.state not in _PEER_HAS_CLOSED:
                # This is wsproto's report of a bad frame, which the library does not pass on to
                # the peer (`test_a_bad_frame_gets_no_close_frame`).
                self._bad_frame = True
                self.send(event)
            yield event
        self.decoding = False

    def message_taken(self, message: str | bytes) -> None:
        """Record that the receiver has taken this message from the library's queue."""
        self._backlog -= len(message) + _OVERHEAD

    def send(self, event: Event) -> bytes:
        """Queue the event's frame for `take_outgoing`, and give the caller nothing to write.

        After a close the frame is dropped, where wsproto would raise
        (`test_a_ping_during_a_close_crashes_the_reader`).
        """
        # At the dialling end, the library begins with a request for the handshake that is over.
        if self.sealed or isinstance(event, Request):
            return b""
        if isinstance(event, Pong):
            self._queued_pongs += 1
            if self._queued_pongs > _MAX_QUEUED_PONGS:
                return b""
        elif isinstance(event, CloseConnection):
            self.sealed = True
            # This is how the library notes an end of stream. wsproto would send it as a clean 1000.
            if event.code == CloseReason.ABNORMAL_CLOSURE:
                return b""
        self._outgoing.append(self.connection.send(event))
        return b""

    def take_outgoing(self) -> bytes:
        """Return the queued frames, and forget them."""
        data = b"".join(self._outgoing)
        self._outgoing.clear()
        self._queued_pongs = 0
        return data

    def fail(self, failure: LinkError) -> None:
        """Write nothing more. Reading goes on, since a close frame may explain the failure."""
        self.failure = self.failure or failure
        self.sealed = True
        self._outgoing.clear()


class _SizeLimit(Extension):
    """Refuses a message as soon as a frame's header shows that it is too big.

    An extension is wsproto's hook for frame headers. This one is never offered to the peer. The
    library's own limit does not bound memory in bytes (`test_the_size_limit_counts_characters`,
    `test_the_size_limit_ignores_headers_and_empty_fragments`).
    """

    def __init__(self) -> None:
        self._size = self._fragments = 0
        # The length of the frame being read, or `None` for a control frame.
        self._length: int | None = None

    def enabled(self) -> bool:
        return True

    def offer(self) -> bool:
        return False

    def frame_inbound_header(
        self, proto: object, opcode: Opcode, rsv: RsvBits, payload_length: int
    ) -> RsvBits:
        # A header that arrives in pieces is shown more than once, so nothing is added up here.
        self._length = None if opcode.iscontrol() else payload_length
        if self._length is not None and (
            self._size + self._length > MAX_MESSAGE_BYTES or self._fragments >= _MAX_FRAGMENTS
        ):
            problem = f"a message is over {MAX_MESSAGE_BYTES} bytes, or in too many fragments"
            raise ParseFailed(problem, CloseReason.MESSAGE_TOO_BIG)
        return _NO_RESERVED_BITS

    def frame_inbound_complete(self, proto: object, fin: bool) -> None:
        if self._length is not None:
            self._size = 0 if fin else self._size + self._length
            self._fragments = 0 if fin else self._fragments + 1
