"""Wrappers that put a gate before each operation of any engine or agent."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

from ..agents.interface import Agent, AgentContext, Conversation, Outcome, Turn
from ..engines.interface import Container, Engine, LimitsHosts, OpensPorts, Process, SharesFolders
from ..protocol.bundle import File
from ..protocol.errors import Code, CompassError
from .gates import Gates


class GatedEngine:
    """Wraps an engine for as long as one runner lives, and counts its containers."""

    def __init__(self, engine: Engine, gates: Gates) -> None:
        self._engine = engine
        self._killed = False
        self._clean_ups: set[trio.CancelScope] = set()
        self.around = gates.around
        #: The containers that were created or recovered, and have not been destroyed.
        self.names: set[str] = set()

    async def create(self, name: str, borrowed: Path | None = None) -> Container:
        async with self.around("create", name):
            return self._wrap(await self._engine.create(name, borrowed))

    async def recover(self) -> list[Container]:
        return [self._wrap(each) for each in await self._engine.recover()]

    def _wrap(self, container: Container) -> Container:
        self.names.add(container.name)
        return _GatedContainer(container, self)

    def kill(self) -> None:
        """Interrupt every clean-up, now and later, because the runner is being killed.

        A runner shields its clean-ups, so one that is parked at a gate would hold up the kill.
        """
        self._killed = True
        for scope in self._clean_ups:
            scope.cancel()

    @contextmanager
    def until_killed(self) -> Iterator[None]:
        """Run the block, and leave it quietly if `kill` is or has been called."""
        with trio.CancelScope() as scope:
            if self._killed:
                scope.cancel()
            self._clean_ups.add(scope)
            try:
                yield
            finally:
                self._clean_ups.remove(scope)


class _GatedContainer:
    """Wraps a container, so that a test can hold or fail its operations."""

    def __init__(self, container: Container, engine: GatedEngine) -> None:
        self._container = container
        self._engine = engine
        self._around = engine.around
        # Since Python 3.12, `isinstance` with a protocol does not consult `__getattr__`.
        if isinstance(container, SharesFolders):
            self.share = container.share
        if isinstance(container, OpensPorts):
            self.listen = container.listen
        if isinstance(container, LimitsHosts):
            self.open_proxy = container.open_proxy
            self.allow_providers = container.allow_providers

    def __getattr__(self, name: str) -> Any:
        # This covers the properties, and whatever an engine adds for its own agents.
        return getattr(self._container, name)

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> Process:
        async with self._around("spawn", self.name):
            return await self._container.spawn(argv, env)

    async def put(self, name: str, data: bytes) -> None:
        async with self._around("put", self.name):
            await self._container.put(name, data)

    async def append(self, name: str, data: bytes) -> None:
        async with self._around("put", self.name):
            await self._container.append(name, data)

    async def put_tree(self, name: str, files: Mapping[str, File]) -> None:
        async with self._around("put", self.name):
            await self._container.put_tree(name, files)

    async def commit(self) -> None:
        async with self._around("commit", self.name):
            await self._container.commit()

    async def end_processes(self, grace: float) -> None:
        with self._engine.until_killed():
            async with self._around("end_processes", self.name):
                await self._container.end_processes(grace)
                return
        # The killed runner's tasks wait for these processes, so they have to end now.
        await self._container.end_processes(0)

    async def destroy(self) -> None:
        with self._engine.until_killed():
            async with self._around("destroy", self.name):
                await self._container.destroy()
                self._engine.names.discard(self.name)
                return
        raise CompassError(Code.ABORTED, "the runner was killed")


@frozen
class GatedAgent:
    """Wraps an agent with the gates `launch` and `turn`."""

    agent: Agent
    gates: Gates

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        name = context.container.name
        async with AsyncExitStack() as stack:
            async with self.gates.around("launch", name):
                conversation = await stack.enter_async_context(self.agent.launch(context))
            yield _GatedConversation(conversation, self.gates, name)


@frozen
class _GatedConversation:
    """Wraps a conversation, so that a test can hold or fail its turns."""

    conversation: Conversation
    gates: Gates
    name: str

    async def take_turn(self, turn: Turn) -> Outcome:
        async with self.gates.around("turn", self.name):
            return await self.conversation.take_turn(turn)
