"""Join an `RpcEndpoint` to an agent's process, and notice when that process exits."""

import signal
from collections.abc import Callable
from contextlib import suppress

import trio

from ...engines.interface import Process
from ...protocol.errors import Code, CompassError
from ..interface import Recorder
from ..pipes import Pump, read_remaining
from .rpc import RpcEndpoint

# More is kept than is shown, so that a secret which the shown part begins in is still masked.
_STDERR_KEPT, _STDERR_SHOWN = 128 * 1024, 2000
_EXIT_SECONDS = 2
_EXTRA_READS = 1024


class Exited(CompassError):
    """The agent's process has exited, or has closed its stdout."""

    def __init__(self, status: int | None, stderr: str) -> None:
        if status is None:
            how = "closed its output"
        elif status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with code {status}"
        said = f"; its stderr ends: {stderr}" if stderr else ""
        super().__init__(Code.INTERNAL, f"the agent {how}{said}")
        self.status = status


class _Stderr:
    """Records an agent's standard error, and keeps its end for error messages."""

    def __init__(self, recorder: Recorder, on_text: Callable[[str], None]) -> None:
        self._sink = recorder.text("agent_log", stream="stderr")
        self._on_text = on_text
        self.tail = ""

    def write(self, text: str) -> None:
        self.tail = (self.tail + text)[-_STDERR_KEPT:]
        self._sink.write(text)
        self._on_text(text)

    def close(self) -> None:
        self._sink.close()


class AgentPipes:
    """Carries JSON-RPC messages over the pipes of an agent's process."""

    def __init__(
        self,
        process: Process,
        rpc: RpcEndpoint,
        recorder: Recorder,
        on_stderr: Callable[[str], None],
    ) -> None:
        self._process = process
        self._rpc = rpc
        self._recorder = recorder
        self._stderr = _Stderr(recorder, on_stderr)
        self._waits: set[trio.CancelScope] = set()
        self._extra_reads = 0
        self._pumps = (
            Pump(process.stdout, rpc, self._room),
            Pump(process.stderr, self._stderr, self._room),
        )

    def ignore_full_spool(self, ignore: bool) -> None:
        """Read a bounded amount even if the spool is full, to get the answer to a cancel."""
        self._extra_reads = _EXTRA_READS if ignore else 0
        for wait in self._waits:
            wait.cancel()

    async def run(self) -> None:
        """Serve the pipes. However this ends, the endpoint has failed by then."""
        status = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                nursery.start_soon(self._read, nursery.cancel_scope)
                nursery.start_soon(self._pumps[1].run)
                status = await self._process.wait()
                nursery.cancel_scope.cancel()
            for pump in self._pumps:
                await pump.drain()
        finally:
            try:
                await read_remaining(self._pumps)
                for pump in self._pumps:
                    pump.close()
            finally:
                stderr = self._recorder.mask(self._stderr.tail)[-_STDERR_SHOWN:].strip()
                self._rpc.fail(Exited(status, stderr))

    async def _read(self, serving: trio.CancelScope) -> None:
        await self._pumps[0].run()
        serving.deadline = trio.current_time() + _EXIT_SECONDS

    async def _write(self) -> None:
        while True:
            line = await self._rpc.next_to_send()
            # Its exit will give a better error than a broken pipe does.
            with suppress(trio.BrokenResourceError):
                await self._process.stdin.send_all(line)

    async def _room(self) -> None:
        await self._rpc.room()
        while not self._extra_reads:
            with trio.CancelScope() as wait:
                self._waits.add(wait)
                try:
                    await self._recorder.room()
                    return
                finally:
                    self._waits.discard(wait)
        self._extra_reads -= 1
