"""The real runner with gates, in a task of its own so that a test can kill and restart it.

The rig and `connect_runner` both use it, and each adds its own kind of link.
"""

import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from .._nursery import open_service_nursery
from ..agents.interface import Agent
from ..agents.shell import ShellAgent
from ..engines.interface import Engine
from ..runner.arguments import EngineFactory
from ..runner.options import RunnerOptions
from ..runner.runner import Runner, assemble_runner
from .fake_disk import FakeDisk
from .fake_engine import FakeEngine
from .gated import GatedAgent, GatedEngine
from .gates import Gates

_DESTROY_TIMEOUT = 30


class RunnerHarness:
    """Holds what outlives a runner: the engine's state, the spool, the agents and the gates.

    Each `boot` calls `make_engine`, as a new process would. Without it, the engine is the fake.
    """

    runner: Runner

    def __init__(
        self,
        nursery: trio.Nursery,
        options: RunnerOptions,
        spool: Path,
        make_engine: EngineFactory | None = None,
        agents: Mapping[str, Agent] | None = None,
    ) -> None:
        self._nursery = nursery
        self._options = options
        self._make_engine = make_engine
        self._gated: GatedEngine | None = None
        self.spool = spool
        self.gates = Gates()
        self.engine: Engine = FakeEngine(nursery)
        self.disk = FakeDisk()
        self.agents: dict[str, Agent] = {}
        for name, agent in (agents or {"shell": ShellAgent()}).items():
            self.offer(name, agent)

    def offer(self, name: str, agent: Agent) -> None:
        """Add an agent. The shell gets no gates of its own, since its turns pass `spawn`."""
        self.agents[name] = agent if type(agent) is ShellAgent else GatedAgent(agent, self.gates)

    async def boot(self) -> None:
        """Start a runner, and wait until it has recovered what the last one left."""
        if self._make_engine is not None:
            self.engine = self._make_engine(self.spool.with_name("containers"))
        self._gated = GatedEngine(self.engine, self.gates)
        self._scope, self._down = trio.CancelScope(), trio.Event()
        await self._nursery.start(self._run, self._gated)

    async def _run(self, engine: Engine, task_status: trio.TaskStatus[None]) -> None:
        try:
            with self._scope:
                async with (
                    assemble_runner(
                        self._options, engine, self.agents, self.spool, self.disk
                    ) as runner,
                    trio.open_nursery() as self._tasks,
                ):
                    self.runner = runner
                    task_status.started()
                    await trio.sleep_forever()
        finally:
            self._down.set()

    def start_soon(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start a task that is cancelled when this runner ends."""
        self._tasks.start_soon(work)

    async def shut_down(self) -> None:
        """End the runner, if there is one, and wait until it has gone. No gate delays this."""
        if self._gated is not None:
            self._gated.kill()
            self._scope.cancel()
            await self._down.wait()

    async def kill(self) -> None:
        """End the runner as SIGKILL would: what it writes while it ends is not kept."""
        before = self.spool.with_name(f"{self.spool.name}.before")
        await self.disk.run(lambda: shutil.copytree(self.spool, before))
        await self.shut_down()
        await self.disk.run(lambda: shutil.rmtree(self.spool))
        await self.disk.run(lambda: before.rename(self.spool))

    def leaks(self) -> list[str]:
        """Describe what is held and should not be, given that no command is running."""
        assert self._gated is not None
        counts = self.runner.statistics()
        held = {
            "commands are running": counts.commands_running,
            "container locks are in use": counts.locks_in_use,
            "provisions hold a slot": counts.provisions_running,
            "provisions are waiting": counts.provisions_waiting,
            "containers are half made": len(self._gated.names) - counts.containers,
            "agents run without a session": counts.lifetimes - counts.live_sessions,
        }
        return [f"{count} {what}" for what, count in held.items() if count]


@asynccontextmanager
async def open_harness(
    folder: Path,
    options: RunnerOptions,
    make_engine: EngineFactory | None,
    agents: Mapping[str, Agent],
) -> AsyncIterator[RunnerHarness]:
    """Give a harness that has not booted yet.

    However the block ends, the runner is shut down and every container is destroyed, because a
    real engine may hold more than the files in `folder`.
    """
    async with open_service_nursery() as nursery:
        harness = RunnerHarness(nursery, options, folder / "spool", make_engine, agents)
        try:
            yield harness
        finally:
            with trio.move_on_after(_DESTROY_TIMEOUT, shield=True):
                await harness.shut_down()
                for container in await harness.engine.recover():
                    await container.destroy()
