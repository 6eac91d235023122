"""Builds containers, and leaves nothing of one that it could not finish.

`provision-cap`: only so many are built at once, and nothing else waits for that.

`bounded-relay`: a build has a deadline, after which it is rolled back and fails like any other.
"""

import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext

import trio

from ..agents.script import run_script
from ..core import ProvisionLimit
from ..engines.interface import Container, Engine
from ..git.workspaces import Workspaces
from ..protocol.commands import Provision
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_WAITING_PROVISIONS
from ..protocol.workspaces import Workspace
from .aborts import Abort, AbortTable
from .options import RunnerOptions
from .reporting import Waits
from .source import find_source

logger = logging.getLogger(__name__)

DESTROY_TIMEOUT = 120


class Provisioner:
    def __init__(self, engine: Engine, workspaces: Workspaces, options: RunnerOptions) -> None:
        self._workspaces = workspaces
        self._engine = engine
        self._options = options
        self.waits = Waits()
        self._limit = ProvisionLimit(options.max_provisions, time_wait=self.waits.timing)
        self._slot_waits = AbortTable()
        self._admitted = 0

    @property
    def running(self) -> int:
        return self._limit.in_use

    @property
    def waiting(self) -> int:
        return self._admitted - self.running

    @contextmanager
    def admit(self, name: str) -> Iterator[Abort]:
        """Count a provision from its arrival, and give the abort of its wait for a slot."""
        if self.waiting >= MAX_WAITING_PROVISIONS:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, f"{self.waiting} provisions are waiting; retry later"
            )
        self._admitted += 1
        try:
            with self._slot_waits.register(name) as slot_wait:
                yield slot_wait
        finally:
            self._admitted -= 1

    def abort_waiting(self, name: str) -> None:
        """Let no provision of this container that has arrived so far wait for a slot."""
        self._slot_waits.request(name)

    async def build(self, command: Provision, slot_wait: Abort) -> Container:
        """Make the container in a slot. If this fails or is cancelled, nothing is left.

        The caller holds the container's lock already. The other way round, provisions of one
        container would fill every slot while they waited for each other.
        """
        async with AsyncExitStack() as held:
            # A plain `remove` aborts only a provision that would have to wait.
            removed = "removed while it waited for a slot"
            with slot_wait.allowed(removed, patience=0) if self._limit.full else nullcontext():
                await held.enter_async_context(self._limit.slot())
            return await self._make(command)

    async def _make(self, command: Provision) -> Container:
        wanted, limit = command.workspace or Workspace(), self._options.provision_timeout
        waiting_for = "the engine"
        with trio.move_on_after(limit):
            needs_source = wanted.in_place or wanted.copy
            source = await find_source(self._options.source) if needs_source else None
            borrowed = source if wanted.in_place else None
            container = await self._engine.create(command.container_name, borrowed)
            try:
                waiting_for = "its workspace to be cloned or copied"
                await self._workspaces.fill(container, wanted, source)
                waiting_for = "the --setup command"
                await self._set_up(container)
                waiting_for = "the engine"
                await container.commit()
            except BaseException:
                await self._roll_back(container)
                raise
            return container
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"after {limit:g} s, the provision of {command.container_name} was still waiting for"
            f" {waiting_for}; see why that hangs, or raise --provision-timeout",
        )

    async def _set_up(self, container: Container) -> None:
        if self._options.setup:
            source = self._options.source
            env = {"COMPASS_SOURCE": str(source.absolute())} if source else {}
            code, output = await run_script(container, self._options.setup, env, grace=0)
            if code != 0:
                raise CompassError(
                    Code.FAILED_PRECONDITION,
                    f"the --setup command exited with status {code}: {output.strip()}",
                )
            await self._workspaces.note_set_up(container)

    async def _roll_back(self, container: Container) -> None:
        with trio.move_on_after(DESTROY_TIMEOUT, shield=True):
            try:
                await container.destroy()
                await self._workspaces.forget(container.name)
            except Exception as error:  # The provision's own error is the one to report.
                logger.warning("%s", as_refusal(error, f"rolling back {container.name}"))
