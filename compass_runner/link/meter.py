"""Measures incoming websocket messages from their frame headers, before they are decoded.

trio-websocket counts characters, not bytes, and only once it holds them; and it keeps any number
of empty fragments. Headers tell the true size at once.
"""

from collections import deque

from ..protocol.limits import MAX_MESSAGE_BYTES, MiB

_MAX_FRAGMENTS = 2**17
_MAX_BACKLOG = 1 * MiB
# What a waiting message costs beyond its payload, so that empty ones count too.
_OVERHEAD = 64


class Meter:
    """Knows whether a message is too big, and how much has come in that nobody has taken."""

    def __init__(self) -> None:
        self.oversize = False
        self._torn_header = b""
        self._payload_left = 0
        self._size = self._fragments = 0
        self._ending = False
        self._waiting: deque[int] = deque()
        self._backlog = 0

    @property
    def full(self) -> bool:
        """Only whole messages count, so one that is larger than the backlog can still arrive."""
        return self._backlog > _MAX_BACKLOG

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def take(self) -> None:
        """The oldest message has been handed on."""
        self._backlog -= self._waiting.popleft()

    def admit(self, data: bytes) -> bytes:
        """Return `data`, up to the frame that makes a message too big, if there is one."""
        carried = len(self._torn_header)
        seen = self._torn_header + data
        at, end = self._payload_left, len(seen)
        while at <= end:
            if self._ending:
                self._waiting.append(self._size + _OVERHEAD)
                self._backlog += self._size + _OVERHEAD
                self._size, self._fragments, self._ending = 0, 0, False
            if at + 2 > end:
                break
            first, second = seen[at], seen[at + 1]
            length = second & 0x7F
            extended = 0 if length < 126 else 2 if length == 126 else 8
            payload = at + 2 + extended + (4 if second & 0x80 else 0)
            if payload > end:
                break
            if extended:
                length = int.from_bytes(seen[at + 2 : at + 2 + extended])
            if not first & 0x08:  # Control frames are no part of a message.
                self._size += length
                self._fragments += 1
                self._ending = first >= 0x80
                if self._size > MAX_MESSAGE_BYTES or self._fragments > _MAX_FRAGMENTS:
                    self.oversize = True
                    return data[: max(at - carried, 0)]
            at = payload + length
        self._torn_header, self._payload_left = seen[at:], max(at - end, 0)
        return data
