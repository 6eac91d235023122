"""An agent whose turns are an async function of the test's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from ..agents.interface import AgentContext, Conversation, Outcome, Turn
from .gates import Gates


class ScriptedTurn:
    """What a script is given."""

    def __init__(self, turn: Turn, context: AgentContext) -> None:
        self._id = turn.id
        self._recorder = context.recorder
        self.text: str = turn.text
        self.env: Mapping[str, str] = context.env

    async def say(self, text: str, *, stream: str = "stdout") -> None:
        """Add output to the transcript. Like a real agent, this waits while the spool is full."""
        await self._recorder.room()
        sink = self._recorder.text("output", turn_id=self._id, stream=stream)
        sink.write(text)
        sink.close()


# It returns the turn's exit code, if any. An exception is a crash, and makes the session `ERRORED`.
Script = Callable[[ScriptedTurn], Awaitable[int | None]]


class ScriptedAgent:
    def __init__(self, script: Script, gates: Gates) -> None:
        self._script = script
        self._gates = gates

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        script, around, name = self._script, self._gates.around, context.container.name

        class Scripted:
            async def take_turn(self, turn: Turn) -> Outcome:
                async with around("turn", name):
                    return Outcome(exit_code=await script(ScriptedTurn(turn, context)))

        async with around("launch", name):
            conversation = Scripted()
        yield conversation
