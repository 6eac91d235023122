"""The real runner on an in-memory link, with the test acting as its server.

The test sends commands as plain JSON, and gets a `Reply` for each. The calls that a runner makes,
such as `commit_transcript`, pass their gates and are answered by a `FakeServer`. A command that
has no answer yet is remembered, and is sent again on the next link, as a real server would do.
"""

import itertools
import json
import math
import tempfile
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import trio
import trio.testing

from .._nursery import open_service_nursery
from ..agents.scripted import Script, ScriptedAgent
from ..link.errors import LinkError
from ..link.memory import MemoryTransport, memory_pair
from ..protocol.bundle import File
from ..protocol.errors import Code, CompassError
from ..runner.arguments import Agents, EngineFactory, check_agents, check_engine, check_options
from ..runner.runner import RunnerStatistics
from .fake_server import FakeServer, Json
from .gates import Event, Gate, hang_timeout, on_virtual_clock
from .harness import RunnerHarness, open_harness

_REAL_SETTLE = 5


def _timeout_error(problem: str) -> AssertionError:
    hint = "is a gate still shut, or has the link ended with no reconnect()?"
    if on_virtual_clock():
        hint += " An engine or agent that waits on a thread or a process needs the real clock."
    seconds = "virtual seconds" if on_virtual_clock() else "seconds"
    return AssertionError(f"{problem} in {hang_timeout()} {seconds}; {hint}")


class Reply:
    """The answer to a command. Awaiting it gives the result, or raises the `CompassError`."""

    def __init__(self, request_id: str, kind: str, body: Json) -> None:
        self.request_id = request_id
        #: The frame that answered it, once one has.
        self.frame: Json | None = None
        self._kind = kind
        self._request = {"request_id": request_id, kind: body}
        self._answered = trio.Event()

    @property
    def done(self) -> bool:
        """Whether the answer has come."""
        return self.frame is not None

    async def code(self) -> str:
        """Wait for the answer, and return the error's code, or "OK"."""
        try:
            await self
        except CompassError as error:
            return error.code.value
        return "OK"

    def __await__(self) -> Generator[Any, None, Json]:
        return self._result().__await__()

    async def _result(self) -> Json:
        with trio.move_on_after(hang_timeout()):
            await self._answered.wait()
        if self.frame is None:
            raise _timeout_error(f"no answer to {self._request}")
        if error := self.frame.get("error"):
            raise CompassError(Code(error["code"]), error["message"])
        result: Json = self.frame[self._kind]
        return result


class Rig:
    """What `open_rig` and the `compass_rig` fixture give."""

    _ours: MemoryTransport
    _theirs: MemoryTransport

    def __init__(self, harness: RunnerHarness, nursery: trio.Nursery) -> None:
        self._harness = harness
        self._nursery = nursery
        self._server = FakeServer()
        self._ids = (f"request-{number}" for number in itertools.count(1))
        self._unanswered: list[Reply] = []
        self._batch: list[Json] | None = None
        self._cause: LinkError | None = None
        self._call_answered = trio.lowlevel.ParkingLot()
        #: Every frame that the runner has sent.
        self.frames: list[Json] = []
        #: Each gated operation's beginning and end, in order.
        self.events: list[Event] = harness.gates.events

    # Commands

    def send(self, kind: str, /, *, request_id: str | None = None, **body: Any) -> Reply:
        """Send a command without waiting. Give an earlier `request_id` to retry."""
        reply = Reply(request_id or next(self._ids), kind, body)
        self._unanswered.append(reply)
        self.send_frame(reply._request)
        return reply

    def send_frame(self, frame: Any) -> None:
        """Send any JSON value, such as a signal or nonsense."""
        if self._batch is not None:
            self._batch.append(frame)
        else:
            self._outbox.send_nowait(json.dumps(frame))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Send all the frames of the block in one message."""
        self._batch = frames = list[Json]()
        try:
            yield
        finally:
            self._batch = None
        self.send_frame(frames)

    async def session(self, container: str, session_id: str, *, agent: str = "shell") -> None:
        """Provision a container and start a session in it."""
        await self.send("provision", container_name=container)
        await self.send("start", container_name=container, session_id=session_id, agent=agent)

    def push_config(self, files: Mapping[str, bytes]) -> None:
        """Replace the config bundle, and tell the runner its new version."""
        self._server.config = {name: File(data) for name, data in files.items()}
        self._server.config_version += 1
        self.send_frame({"config_version": {"version": self._server.config_version}})

    def set_secrets(self, secrets: Mapping[str, str], *, signal: str | None = None) -> None:
        """Replace the secrets. If `signal` is a session's id, tell the runner to refresh it."""
        self._server.secrets = dict(secrets)
        self._server.secrets_version += 1
        if signal is not None:
            body = {"session_id": signal, "version": self._server.secrets_version}
            self.send_frame({"secrets_version": body})

    # Faults and timing

    def gate(self, operation: str, name: str | None = None) -> Gate:
        """Park an operation, for one container or session, or for all."""
        self._harness.gates.gates.append(gate := Gate(operation, name))
        return gate

    def agent(self, name: str, script: Script) -> None:
        """Offer an agent whose turns run `await script(turn)`."""
        self._harness.offer(name, ScriptedAgent(script))

    def fill_disk(self, full: bool = True) -> None:
        """Make writes to the spool fail as on a full disk, or with `False` succeed again."""
        self._harness.disk.full = full

    def break_send(self) -> None:
        """Make the runner's next send fail, and then look like a clean close."""
        self._theirs.break_send()

    async def cut(self) -> None:
        """Break the link, and wait until the runner has left it."""
        self._ours.cut()
        await self.link_ended()

    async def close(self) -> None:
        """Close the link cleanly, and wait until the runner has left it."""
        await self._ours.close()
        await self.link_ended()

    async def link_ended(self) -> Exception | None:
        """Wait for the receive loop to end. Returns what it raised, or `None` if it returned."""
        with trio.fail_after(hang_timeout()):
            await self._ended.wait()
        return self._cause

    async def reconnect(self) -> None:
        """Make a new link, and send the unanswered commands again in their first order."""
        await self.cut()
        await self._connect()

    async def restart(self) -> None:
        """Kill the runner and start another on its state. No command is sent again."""
        self._ours.cut()
        await self._harness.kill()
        self._unanswered.clear()
        await self._harness.boot()
        await self._connect()

    async def settle(self) -> None:
        """Wait until every task is blocked, even if on a thread. A virtual clock does not move."""
        await trio.testing.wait_all_tasks_blocked()

    async def turn_ended(self, session_id: str, turn_id: str) -> Json:
        """Wait until the turn's `turn_end` entry is stored, and return it."""
        with trio.move_on_after(hang_timeout()):
            await trio.lowlevel.checkpoint()
            while True:
                for entry in self.transcript(session_id).values():
                    if (entry["type"], entry.get("turn_id")) == ("turn_end", turn_id):
                        return entry
                await self._call_answered.park()
        raise _timeout_error(f"the turn {turn_id!r} of session {session_id!r} did not end")

    # Inspection

    @property
    def linked(self) -> bool:
        """Whether the runner's receive loop is still running."""
        return not self._ended.is_set()

    def count(self, operation: str, name: str | None = None) -> int:
        """Return how many times an operation has begun."""
        begun = (
            each for each in self.events if (each.operation, each.phase) == (operation, "begin")
        )
        return sum(name in (None, each.name) for each in begun)

    def transcript(self, session_id: str) -> dict[int, Json]:
        """Return the session's stored entries, by number."""
        stored = self._server.entries[session_id]
        return {seq: json.loads(stored[seq]["entry_json"]) for seq in sorted(stored)}

    def statistics(self) -> RunnerStatistics:
        """Return counts of what the runner holds now."""
        return self._harness.runner.statistics()

    def assert_nothing_leaked(self) -> None:
        """Assert that no command, lock or slot is held, and no container or agent is half made."""
        leaks = self._harness.leaks()
        assert not leaks, f"leaked: {'; '.join(leaks)}"

    # The server's end of the link

    async def _connect(self) -> None:
        self._ours, self._theirs = memory_pair()
        self._outbox, queued = trio.open_memory_channel[str](1_000_000)
        self._ended, self._cause = trio.Event(), None
        self._harness.start_soon(self._run_runner)
        self._nursery.start_soon(self._run_server, self._ours, self._outbox, queued)
        await self.settle()
        for reply in self._unanswered:
            self.send_frame(reply._request)

    async def _run_runner(self) -> None:
        try:
            await self._harness.runner.serve(self._theirs)
        except LinkError as cause:
            self._cause = cause
        finally:
            self._theirs.cut()
            self._ended.set()

    async def _run_server(
        self,
        transport: MemoryTransport,
        outbox: trio.MemorySendChannel[str],
        queued: trio.MemoryReceiveChannel[str],
    ) -> None:
        async def write() -> None:
            with suppress(LinkError, trio.EndOfChannel):
                async for message in queued:
                    await transport.send([message])

        with suppress(LinkError, trio.EndOfChannel):
            async with open_service_nursery() as nursery:
                nursery.start_soon(write)
                while True:
                    message = json.loads(await transport.receive())
                    for frame in message if isinstance(message, list) else [message]:
                        self.frames.append(frame)
                        if "call_id" in frame:
                            nursery.start_soon(self._answer, frame, outbox)
                        else:
                            self._resolve(frame)

    async def _answer(self, call: Json, outbox: trio.MemorySendChannel[str]) -> None:
        (kind,) = call.keys() - {"call_id"}
        reply: Json = {"call_id": call["call_id"]}
        try:
            async with self._harness.gates.around(kind, call[kind].get("session_id", "")):
                reply[kind] = getattr(self._server, kind)(call[kind])
        except CompassError as error:
            reply["error"] = {"code": error.code, "message": error.message}
        outbox.send_nowait(json.dumps(reply))
        self._call_answered.unpark_all()

    def _resolve(self, frame: Json) -> None:
        for reply in self._unanswered:
            if reply.request_id == frame["request_id"]:
                self._unanswered.remove(reply)
                reply.frame = frame
                reply._answered.set()
                return


@asynccontextmanager
async def open_rig(
    *, engine: EngineFactory | None = None, agents: Agents | None = None, **options: Any
) -> AsyncIterator[Rig]:
    """Run a runner whose server is the test. Leaving cuts the link and asserts that nothing leaked.

    The arguments are those of `open_runner`, but the default engine is a fake. Run that on a
    `trio.testing.MockClock(autojump_threshold=0)`, so that timeouts and sleeps take no time. An
    engine or agent that waits on a thread, a socket or a process needs the real clock.
    """
    # `settle` does not move the clock, so entries that lingered would not be stored.
    # With a provision timeout, a gate that was left shut would not be reported as that.
    settings = check_options({"linger": 0, "provision_timeout": math.inf, **options})
    make_engine, offered = None if engine is None else check_engine(engine), check_agents(agents)
    with tempfile.TemporaryDirectory(prefix="compass-rig-") as folder:
        async with (
            open_harness(Path(folder), settings, make_engine, offered) as harness,
            open_service_nursery() as nursery,
        ):
            await harness.boot()
            rig = Rig(harness, nursery)
            await rig._connect()
            yield rig
            await rig.cut()
            await rig.settle()
            # `settle` does not wait for a real engine, which may still be ending a crashed agent.
            with trio.move_on_after(0 if on_virtual_clock() else _REAL_SETTLE):
                while harness.leaks():  # noqa: ASYNC110
                    await trio.sleep(0.01)
            rig.assert_nothing_leaked()
