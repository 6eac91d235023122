"""Logging to stderr, through a thread, so that a stalled reader cannot stop the event loop."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from .output import STDERR, write

_BACKLOG = 1000
_LAST_WRITES = 1  # Seconds.
_ours = logging.getLogger("compass_runner")


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str | None] = queue.Queue(_BACKLOG)
        self.show: Callable[[str], None] = partial(write, STDERR)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not _ours.isEnabledFor(logging.INFO) and not record.name.startswith(_ours.name):
            return  # What libraries log on the way to an error, we report in our own words.
        line = f"{record.levelname.lower()}: {record.getMessage()}\n"
        if _ours.isEnabledFor(logging.DEBUG):
            line = f"{self.format(record)}\n"
        elif record.exc_info:
            line = f"{line[:-1]}: {record.exc_info[1]!r} (-vv shows where)\n"
        gap = f"warning: {self._dropped} log lines were dropped\n" if self._dropped else ""
        try:
            self.lines.put_nowait(gap + line)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def write_all(self) -> None:
        while (line := self.lines.get()) is not None:
            with suppress(OSError):
                self.show(line)


def be_verbose(steps: int) -> None:
    if steps:
        _ours.setLevel(max(logging.DEBUG, _ours.level - 10 * steps))


@contextmanager
def diverted(show: Callable[[str], None]) -> Iterator[None]:
    """Have the logging thread hand its lines to `show`, while something else draws on stderr."""
    [handler] = [each for each in logging.root.handlers if isinstance(each, _Handler)]
    before, handler.show = handler.show, show
    try:
        yield
    finally:
        handler.show = before


@contextmanager
def logging_to_stderr(verbosity: int) -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    writer = threading.Thread(target=handler.write_all, name="log", daemon=True)
    writer.start()
    logging.root.addHandler(handler)
    _ours.setLevel(logging.WARNING)
    be_verbose(verbosity)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with suppress(queue.Full):
            handler.lines.put(None, timeout=_LAST_WRITES)
        writer.join(_LAST_WRITES)
