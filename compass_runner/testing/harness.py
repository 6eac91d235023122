"""The real runner on a fake engine and disk, in a task of its own so that it can be killed."""

import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from ..agents.interface import Agent
from ..agents.shell import ShellAgent
from ..runner.options import RunnerOptions
from ..runner.runner import Runner, open_runner
from .fake_disk import FakeDisk
from .fake_engine import FakeEngine
from .gates import Gates


class RunnerHarness:
    runner: Runner

    def __init__(self, nursery: trio.Nursery, options: RunnerOptions, spool: Path) -> None:
        self._nursery = nursery
        self._options = options
        self.spool = spool
        self.gates = Gates()
        self.engine = FakeEngine(nursery, self.gates)
        self.disk = FakeDisk()
        self.agents: dict[str, Agent] = {"shell": ShellAgent()}

    async def boot(self) -> None:
        self._scope, self._down = trio.CancelScope(), trio.Event()
        await self._nursery.start(self._live)

    async def _live(self, task_status: trio.TaskStatus[None]) -> None:
        with self._scope:
            async with (
                open_runner(
                    self._options, self.engine, self.agents, self.spool, self.disk
                ) as runner,
                trio.open_nursery() as self._tasks,
            ):
                self.runner = runner
                task_status.started()
                await trio.sleep_forever()
        self._down.set()

    def start_soon(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run something that dies with the runner."""
        self._tasks.start_soon(work)

    async def shut_down(self) -> None:
        self._scope.cancel()
        await self._down.wait()

    async def kill(self) -> None:
        """As SIGKILL would: nothing that the runner writes on its way down reaches the disk."""
        before = self.spool.with_name(f"{self.spool.name}.before")
        await self.disk.run(lambda: shutil.copytree(self.spool, before))
        await self.shut_down()
        await self.disk.run(lambda: shutil.rmtree(self.spool))
        await self.disk.run(lambda: before.rename(self.spool))

    def leaks(self) -> list[str]:
        """What is held that should not be, if no command is under way."""
        counts = self.runner.statistics()
        held = {
            "commands are running": counts.commands_running,
            "container locks are in use": counts.locks_in_use,
            "provisions hold a slot": counts.provisions_running,
            "provisions are waiting": counts.provisions_waiting,
            "containers are half made": len(self.engine.containers) - counts.containers,
            "agents run without a session": counts.lifetimes - counts.live_sessions,
        }
        return [f"{count} {what}" for what, count in held.items() if count]
