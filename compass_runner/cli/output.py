"""Standard output and error. A pipe gets the exact text; a terminal gets no escape sequences."""

import locale
import os
import select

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
