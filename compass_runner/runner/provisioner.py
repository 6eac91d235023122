"""`provision-cap`: only so many containers are built at once, and nothing else waits for that."""

import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext

import trio

from ..agents.script import run_script
from ..core import ProvisionLimit
from ..engines.interface import Container, Engine
from ..engines.source import find_source
from ..git.workspaces import Workspaces
from ..protocol.commands import Provision
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_WAITING_PROVISIONS
from ..protocol.workspaces import Workspace
from .options import RunnerOptions
from .reporting import Waits

logger = logging.getLogger(__name__)

DESTROY_TIMEOUT = 120


class Provisioner:
    def __init__(self, engine: Engine, workspaces: Workspaces, options: RunnerOptions) -> None:
        self._workspaces = workspaces
        self._engine = engine
        self._options = options
        self.waits = Waits()
        self._limit = ProvisionLimit(options.max_provisions, time_wait=self.waits.timing)
        self._tickets: dict[str, set[trio.CancelScope]] = {}
        self._building: dict[str, trio.CancelScope] = {}
        self._admitted = 0

    @property
    def running(self) -> int:
        return self._limit.in_use

    @property
    def waiting(self) -> int:
        return self._admitted - self.running

    @contextmanager
    def admit(self, name: str) -> Iterator[trio.CancelScope]:
        """Count a provision from its arrival. The ticket is the scope of its wait for a slot."""
        if self.waiting >= MAX_WAITING_PROVISIONS:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, f"{self.waiting} provisions are waiting; retry later"
            )
        ticket = trio.CancelScope()
        self._tickets.setdefault(name, set()).add(ticket)
        self._admitted += 1
        try:
            yield ticket
        finally:
            self._admitted -= 1
            self._tickets[name].remove(ticket)
            if not self._tickets[name]:
                del self._tickets[name]

    def abort_waiting(self, name: str) -> None:
        """Let no provision of this container that has arrived so far wait for a slot."""
        for ticket in self._tickets.get(name, ()):
            ticket.cancel()

    def abort_running(self, name: str) -> None:
        if scope := self._building.get(name):
            scope.cancel()

    async def build(self, command: Provision, ticket: trio.CancelScope) -> Container:
        """Make the container in a slot. If this fails or is cancelled, nothing is left.

        The caller holds the container's lock already. The other way round, provisions of one
        container would fill every slot while they waited for each other.
        """
        name = command.container_name
        async with AsyncExitStack() as held:
            # A `remove` aborts only a provision that would have to wait.
            with ticket if self._limit.full else nullcontext():
                await held.enter_async_context(self._limit.slot())
            if ticket.cancelled_caught:
                raise CompassError(Code.ABORTED, "removed while it waited for a slot")
            with trio.CancelScope() as self._building[name]:
                held.callback(self._building.pop, name)
                return await self._make(command)
        raise CompassError(Code.ABORTED, "removed while it was being made")

    async def _make(self, command: Provision) -> Container:
        wanted = command.workspace or Workspace()
        source = await find_source(self._options.source) if wanted.in_place or wanted.copy else None
        borrowed = source if wanted.in_place else None
        container = await self._engine.create(command.container_name, borrowed)
        try:
            await self._workspaces.fill(container, wanted, source)
            await self._set_up(container)
            await container.commit()
        except BaseException:
            await self._roll_back(container)
            raise
        return container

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
