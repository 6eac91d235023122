"""Standard output and error. A pipe gets the exact text; a terminal gets no escape sequences."""

import locale
import os
import re
import select
import time
from collections.abc import Sequence

import trio

STDOUT, STDERR = 1, 2
_CONTROLS = {
    code: f"\\x{code:02x}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n\r"
}


def escape_controls(text: str) -> str:
    """Control characters spelled out. It keeps no state, so a split sequence cannot slip by."""
    return text.translate(_CONTROLS)


def strip_colours(text: str) -> str:
    """Remove colour codes, which would clutter an excerpt of output once they were escaped."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


def write(fd: int, text: str) -> None:
    """Blocks. It bypasses `sys.stdout`, whose lock a stuck thread would still hold at exit."""
    write_raw(fd, escape_controls(text) if os.isatty(fd) else text)


def write_raw(fd: int, text: str) -> None:
    """For text whose escape sequences are our own."""
    encoding = locale.getpreferredencoding(False) if os.isatty(fd) else "utf-8"
    rest = memoryview(text.encode(encoding, "backslashreplace"))
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Another program that shares it has made it non-blocking.
            select.select([], [fd], [])


class Console:
    """Writes from tasks. A reader that has stopped holds up only them, and they can be cancelled.

    Both streams take turns under one lock, since `2>&1` would otherwise mix their lines.
    """

    def __init__(self) -> None:
        self._lock = trio.Lock()

    async def write(self, fd: int, text: str) -> None:
        if text:
            async with self._lock:
                await trio.to_thread.run_sync(write, fd, text, abandon_on_cancel=True)


def print_line(text: object) -> None:
    """For when no event loop is running."""
    write(STDOUT, f"{text}\n")


def print_table(head: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    cells = [head, *(tuple(map(str, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_line("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def abbreviate(names: Sequence[str], most: int) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def timestamp(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)  # The server's clock may be ahead of ours.
    minutes, whole = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{whole:02}s" if minutes else f"{seconds:.1f}s"
