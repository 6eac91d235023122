"""Run one process as one turn."""

import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from ..engines.interface import Process
from .interface import AgentContext, Outcome, Turn
from .pipes import Pump, communicate, read_remaining


class ProcessTurns:
    """Runs the turns of one lifetime, and records the output of what they leave running."""

    def __init__(self, context: AgentContext, nursery: trio.Nursery) -> None:
        self._context = context
        self._nursery = nursery

    async def run(self, turn: Turn, argv: Sequence[str], stdin: bytes = b"") -> Outcome:
        """Record the process's `output` until it exits. Cancelling ends all that it started.

        A child that outlives it keeps its pipes, and what comes later is recorded as `background`.
        """
        context, recorder = self._context, self._context.recorder
        process = await context.container.spawn(argv, context.env)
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
