"""Run one process as one turn."""

import logging
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

from ..engines.interface import Process
from ..protocol.errors import as_refusal, lacks_descriptors
from .interface import AgentContext, Outcome, Turn
from .pipes import Pump, communicate, read_remaining

logger = logging.getLogger(__name__)

_SHORTAGE_PAUSE = 0.25


class ProcessTurns:
    """Runs the turns of one lifetime, and records the output of what they leave running."""

    def __init__(self, context: AgentContext, nursery: trio.Nursery) -> None:
        self._context = context
        self._nursery = nursery

    async def run(
        self,
        turn: Turn,
        argv: Sequence[str],
        stdin: bytes = b"",
        files: Mapping[str, bytes] | None = None,
    ) -> Outcome:
        """Record the process's `output` until it exits. Cancelling ends all that it started.

        `files` are put in the container first. A child that outlives the process keeps its pipes,
        and what comes later is recorded as `background`.
        """
        context, recorder = self._context, self._context.recorder
        process = await self._start(argv, files or {})
        pumps = {
            name: Pump(output, recorder.text("output", turn_id=turn.id, stream=name), recorder.room)
            for name, output in (("stdout", process.stdout), ("stderr", process.stderr))
        }
        both = list(pumps.values())
        try:
            code = await communicate(process, both, context.grace, stdin)
        except BaseException:
            _close(process, both)
            raise
        if all(pump.at_end for pump in both):
            _close(process, both)
        else:
            for name, pump in pumps.items():
                pump.redirect(recorder.text("background", turn_id=turn.id, stream=name))
            self._nursery.start_soon(_listen, process, both)
        if code < 0:
            return Outcome("error", None, f"killed by signal {-code} ({signal.strsignal(-code)})")
        return Outcome("end_turn", code)

    async def _start(self, argv: Sequence[str], files: Mapping[str, bytes]) -> Process:
        """Spawn the process, waiting for as long as the runner has no free file descriptors.

        Nothing has run at that point, so the turn need not fail for what other turns hold.
        """
        context, reported = self._context, False
        while True:
            try:
                for name, data in files.items():
                    await context.container.put(name, data)
                return await context.container.spawn(argv, context.env)
            except OSError as error:
                if not lacks_descriptors(error):
                    raise
                if not reported:
                    why = as_refusal(error, f"a turn in {context.container.name} is waiting")
                    logger.warning("%s", why.message)
                    context.recorder.record("notice", message=why.message)
                    reported = True
            await trio.sleep(_SHORTAGE_PAUSE)


@asynccontextmanager
async def open_process_turns(context: AgentContext) -> AsyncIterator[ProcessTurns]:
    """Leaving the block records what background processes last wrote. It does not end them."""
    async with trio.open_nursery() as nursery:
        yield ProcessTurns(context, nursery)
        nursery.cancel_scope.cancel()


async def _listen(process: Process, pumps: Sequence[Pump]) -> None:
    try:
        async with trio.open_nursery() as nursery:
            for pump in pumps:
                nursery.start_soon(pump.run)
    finally:
        try:
            await read_remaining(pumps)
        finally:
            _close(process, pumps)


def _close(process: Process, pumps: Sequence[Pump]) -> None:
    process.close()
    for pump in pumps:
        pump.close()
