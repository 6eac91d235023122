"""Places where a test can park, delay or fail an operation, and a log of what passed them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from attrs import frozen

# Virtual seconds after which a wait in the kit is taken to be a hang.
PATIENCE = 3600

OPERATIONS = (
    # The engine's, by container name.
    *("create", "commit", "put", "spawn", "end_processes", "destroy"),
    # A scripted agent's, by container name.
    *("launch", "turn"),
    # The server's, by session id where the call has one.
    *("enroll", "bind_lifetime", "commit_transcript", "fetch_transcript"),
    *("fetch_secrets", "fetch_config"),
)


@frozen
class Event:
    """`phase` is "begin", "end", or "abort" if the operation failed or was cancelled."""

    time: float
    operation: str
    name: str
    phase: str


class Gate:
    """Parks the operations it matches until it is opened. Made by `Rig.gate`."""

    def __init__(self, operation: str, name: str | None) -> None:
        if operation not in OPERATIONS:
            raise ValueError(f"no operation {operation!r}; choose from {', '.join(OPERATIONS)}")
        self._operation = operation
        self._name = name
        self._opened = trio.Event()
        self._arrival = trio.lowlevel.ParkingLot()
        self._error: Exception | None = None
        self._delay = 0.0
        self._arrived = 0
        #: How many operations are parked here now.
        self.parked = 0

    async def reached(self, count: int = 1) -> None:
        """Wait until this many operations have come to the gate."""
        with trio.move_on_after(PATIENCE):
            await trio.lowlevel.checkpoint()
            while self._arrived < count:
                await self._arrival.park()
            return
        raise AssertionError(f"{self._arrived} of {count} reached the {self._operation} gate")

    def open(self, *, delay: float = 0) -> None:
        """Let operations through, now and later, each after `delay` seconds."""
        self._error, self._delay = None, delay
        self._opened.set()

    def fail(self, error: Exception) -> None:
        """Make operations raise `error`, now and later, until the gate is opened."""
        self._error = error
        self._opened.set()

    async def _pass(self, operation: str, name: str) -> None:
        if operation != self._operation or self._name not in (None, name):
            return
        self._arrived += 1
        self._arrival.unpark_all()
        self.parked += 1
        try:
            await self._opened.wait()
            await trio.sleep(self._delay)
        finally:
            self.parked -= 1
        if self._error is not None:
            raise self._error.with_traceback(None)


class Gates:
    def __init__(self) -> None:
        self.gates: list[Gate] = []
        self.events: list[Event] = []

    @asynccontextmanager
    async def around(self, operation: str, name: str) -> AsyncIterator[None]:
        self.events.append(Event(trio.current_time(), operation, name, "begin"))
        phase = "abort"
        try:
            await trio.lowlevel.checkpoint()
            for gate in self.gates[:]:
                await gate._pass(operation, name)
            yield
            phase = "end"
        finally:
            self.events.append(Event(trio.current_time(), operation, name, phase))
