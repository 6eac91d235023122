"""Serve a process's pipes until it ends, so that nothing it wrote is lost."""

import codecs
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import trio

from ..engines.interface import Output, Process
from ..protocol.errors import CompassError
from .interface import TextSink

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 64 * 1024
# These allow for a child such as `tee`, which writes just after the process has exited.
_DRAIN_SECONDS = 0.1
_DRAIN_BYTES = 256 * 1024
# How long a clean-up may take, beyond any grace.
_CLEANUP_SECONDS = 10


class Pump:
    """Moves one pipe into a sink, as text. Cancelling a method loses nothing that was read."""

    def __init__(self, output: Output, sink: TextSink, room: Callable[[], Awaitable[None]]) -> None:
        self._output = output
        self._sink = sink
        self._room = room
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.at_end = False

    async def run(self) -> None:
        """Read to the end of the pipe, pausing while there is no room."""
        while not self.at_end:
            await self._room()
            await self._move()

    async def catch_up(self) -> None:
        """Read what is in the pipe now. A pipe holds little, so this does not wait for room."""
        await self._move_at_least(self._output.unread())

    async def drain(self) -> None:
        """Catch up, then wait briefly for the end of the pipe."""
        await self.catch_up()
        with trio.move_on_after(_DRAIN_SECONDS):
            await self._move_at_least(_DRAIN_BYTES)

    def redirect(self, sink: TextSink) -> None:
        """Close the sink and continue into another, even in the middle of a character."""
        self._sink.close()
        self._sink = sink

    def close(self) -> None:
        """Flush an unfinished character, and close the sink."""
        if rest := self._decoder.decode(b"", final=True):
            self._sink.write(rest)
        self._sink.close()

    async def _move_at_least(self, count: int) -> None:
        while count > 0 and not self.at_end:
            count -= await self._move()

    async def _move(self) -> int:
        data = await self._output.receive_some(_CHUNK_BYTES)
        self.at_end = not data
        if text := self._decoder.decode(data):
            self._sink.write(text)
        return len(data)


async def communicate(
    process: Process, pumps: Sequence[Pump], grace: float, stdin: bytes = b""
) -> int:
    """Feed and read `process` until it exits, and return what `Process.wait` does.

    If this is cancelled or fails, it ends the process and all that it started, and reads what they
    write meanwhile. Either way the caller closes the process and the pumps.
    """
    try:
        async with trio.open_nursery() as nursery:
            if stdin:
                nursery.start_soon(_feed, process.stdin, stdin)
            else:
                await process.stdin.aclose()
            for pump in pumps:
                nursery.start_soon(pump.run)
            # Not for the end of the pipes, which a background child may hold for ever.
            code = await process.wait()
            nursery.cancel_scope.cancel()
        for pump in pumps:
            await pump.drain()
    except BaseException:
        await _end(process, pumps, grace)
        raise
    return code


async def read_remaining(pumps: Sequence[Pump]) -> None:
    """Read what is left in the pipes, even though the caller is cancelled."""
    with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
        for pump in pumps:
            await pump.catch_up()


async def _feed(stream: trio.abc.SendStream, data: bytes) -> None:
    # A process is free not to read its input.
    with suppress(trio.BrokenResourceError):
        async with stream:
            await stream.send_all(data)


async def _end(process: Process, pumps: Sequence[Pump], grace: float) -> None:
    async with trio.open_nursery() as nursery:
        # The shields are separate so that a pump that fails cannot leave the process running.
        reading = trio.move_on_after(grace + _CLEANUP_SECONDS, shield=True)
        nursery.start_soon(_read, pumps, reading)
        with trio.move_on_after(grace + _CLEANUP_SECONDS, shield=True):
            try:
                await process.end(grace)
            except (CompassError, OSError) as error:
                logger.error("could not end a process: %s", error)
        reading.cancel()


async def _read(pumps: Sequence[Pump], scope: trio.CancelScope) -> None:
    with scope:
        async with trio.open_nursery() as nursery:
            for pump in pumps:
                nursery.start_soon(pump.run)
    await read_remaining(pumps)
