"""Writes a trace in the Trace Event format: a JSON array of begin and end events, one a line.

Tasks only append events to a list. One writer task passes them to a thread in batches, so a slow
disk never delays a command. The format lets the closing bracket be missing, so what a killed runner
leaves is still a trace.
"""

import fcntl
import json
import logging
import os
import stat
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from .. import tracing
from .._nursery import open_service_nursery
from ..tracing import Span, Wait
from .failures import Refused

log = logging.getLogger(__name__)

MAX_UNWRITTEN = 50_000
WRITE_INTERVAL = 0.05
CLOSE_TIMEOUT = 5
_HEAD = b'[\n{"ph":"M","pid":1,"name":"process_name","args":{"name":"compass-runner"}}'
_encode = json.JSONEncoder(separators=(",", ":")).encode


@asynccontextmanager
async def recording(path: Path | None) -> AsyncIterator[None]:
    """Trace the block into `path`, if it is given. Raises `Refused` if the file cannot be used.

    A slow or full disk loses events, but never delays or fails the work. If the block is cancelled,
    the last events still get `CLOSE_TIMEOUT` seconds to be written.
    """
    if path is None:
        yield
        return
    writer = _Writer(await trio.to_thread.run_sync(_create, path), path)
    try:
        async with open_service_nursery() as nursery:
            nursery.start_soon(writer.run)
            try:
                with tracing.record(writer.note):
                    yield
            finally:
                writer.finish()
    finally:
        writer.close()


def _create(path: Path) -> int:
    """Open and lock the file, write its first event, and return its descriptor.

    Only an earlier trace is replaced, because `run --trace plan.md` is an easy mistake to make.
    """
    fd = None
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            problem = "it is not a regular file"
        elif not _HEAD.startswith(os.pread(fd, len(_HEAD), 0)):
            problem = "it holds something other than a trace"
        else:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(fd, 0)
            _write_all(fd, _HEAD)
            return fd
    except BlockingIOError:
        problem = "another runner is writing to it"
    except OSError as error:
        problem = str(error.strerror)
    if fd is not None:
        os.close(fd)
    raise Refused(f"cannot write a trace to {path}: {problem}; give --trace another file")


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


class _Writer:
    """Turns spans into events.

    A command has a track to itself while it lasts, so that its events nest as viewers require.
    """

    def __init__(self, fd: int, path: Path) -> None:
        self._fd = fd
        self._path = path
        self._origin = trio.current_time()
        self._tracks: dict[int, int] = {}  # The keys are the `id`s of open spans.
        self._free: deque[tuple[float, int]] = deque()  # Each is (free since, track).
        self._unwritten: list[str] = []
        self._dropped = 0
        self._has_events = trio.Event()
        self._finishing = False
        self._stopped = False
        self._shield = trio.CancelScope(shield=True)

    def note(self, span: Span, wait: Wait | None) -> None:
        """Queue the event for the start or the end of a command, or of one of its waits."""
        if self._stopped:
            return
        if wait is None and span.ended is None:
            self._begin(span)
        elif (track := self._tracks.get(id(span))) is None:
            return
        elif wait is not None:
            phase, time = ("B", wait.began) if wait.ended is None else ("E", wait.ended)
            self._add(phase, time, tid=track, cat="wait", name=wait.reason)
        elif span.ended is not None:
            self._add("E", span.ended, tid=track, cat="command", args={"outcome": span.outcome})
            self._free.append((span.ended, self._tracks.pop(id(span))))

    def _begin(self, span: Span) -> None:
        # Whole commands are dropped, so that none in the file lacks its end.
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self._dropped += 1
            return
        if self._free and self._free[0][0] <= span.arrived:
            _, track = self._free.popleft()
        else:
            track = len(self._tracks) + len(self._free) + 1
        self._tracks[id(span)] = track
        self._add("B", span.arrived, tid=track, cat="command", name=span.label)
        if span.began > span.arrived:
            self._add("B", span.arrived, tid=track, cat="queue", name="queued")
            self._add("E", span.began, tid=track, cat="queue")

    def _add(self, phase: str, time: float, **fields: object) -> None:
        microseconds = round((time - self._origin) * 1e6)
        self._unwritten.append(
            ",\n" + _encode({"ph": phase, "ts": microseconds, "pid": 1} | fields)
        )
        self._has_events.set()

    async def run(self) -> None:
        """Write events until after `finish`.

        This is shielded until the deadline that `finish` sets, so that it writes the last events.
        """
        with self._shield:
            await self._write_batches()
            self._stopped = True

    async def _write_batches(self) -> None:
        last = False
        while not last:
            await self._has_events.wait()
            await trio.sleep(WRITE_INTERVAL)
            if self._dropped:
                count, self._dropped = {"commands": self._dropped}, 0
                self._add("i", trio.current_time(), tid=0, name="dropped", args=count)
            self._has_events, last = trio.Event(), self._finishing
            text, self._unwritten = "".join(self._unwritten) + "\n]\n" * last, []
            try:
                await trio.to_thread.run_sync(
                    _write_all, self._fd, text.encode(), abandon_on_cancel=True
                )
            except OSError as error:
                log.warning("the trace in %s ends here: %s", self._path, error.strerror)
                return

    def finish(self) -> None:
        """Have `run` write what is left and return, within `CLOSE_TIMEOUT` seconds."""
        self._finishing = True
        self._has_events.set()
        self._shield.deadline = trio.current_time() + CLOSE_TIMEOUT

    def close(self) -> None:
        # A thread that is stuck in a write must not find another file under this number.
        if self._stopped:
            os.close(self._fd)
