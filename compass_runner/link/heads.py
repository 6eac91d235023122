"""The little HTTP that both ends need before a websocket begins."""

import h11
import trio

from ..protocol.limits import KiB

MAX_HEAD_BYTES = 16 * KiB
# This header value tells the server's own 401 from that of a proxy in front of it.
CHALLENGE = b'Bearer realm="compass"'


async def read_head(stream: trio.abc.Stream, http: h11.Connection) -> tuple[object, bytes, bytes]:
    """Return h11's first event, the bytes that it was made from, and those read beyond it.

    Raises `h11.RemoteProtocolError` for a head that is malformed or too long. The caller sets the
    deadline.
    """
    raw = bytearray()
    while (event := http.next_event()) is h11.NEED_DATA:
        if len(raw) >= MAX_HEAD_BYTES:
            raise h11.RemoteProtocolError(f"the head is over {MAX_HEAD_BYTES} bytes", 431)
        data = await stream.receive_some(MAX_HEAD_BYTES - len(raw))
        raw += data
        http.receive_data(bytes(data))
    beyond = http.trailing_data[0]
    return event, bytes(raw[: len(raw) - len(beyond)]), beyond


def printable(data: bytes, limit: int = 300) -> str:
    """Return a peer's text as one short line, with no characters that could control a terminal."""
    words = " ".join(data[:limit].decode(errors="replace").split())
    return "".join(each if each.isprintable() else "?" for each in words)
