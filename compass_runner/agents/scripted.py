"""An agent that is one async function, which runs in the runner's own process."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

import attrs

from .interface import AgentContext, Conversation, Outcome, Turn


class ScriptedTurn:
    """One turn, as a script sees it: the prompt's `text`, and the session's `env`."""

    def __init__(self, turn: Turn, context: AgentContext) -> None:
        self._id = turn.id
        self._recorder = context.recorder
        self.text: str = turn.text
        self.env: Mapping[str, str] = context.env
        #: For a script that needs more, such as the container or the history.
        self.context = context

    async def say(self, text: str, *, stream: str = "stdout") -> None:
        """Add output to the transcript. This waits while the spool is full."""
        await self._recorder.room()
        sink = self._recorder.text("output", turn_id=self._id, stream=stream)
        sink.write(text)
        sink.close()


Script = Callable[[ScriptedTurn], Awaitable[int | None]]


class ScriptedAgent:
    """An agent that runs `await script(turn)` for each turn, in the runner's own process.

    The script returns the turn's exit code, or `None`. It is cancelled if the turn is. A
    `CompassError` or an `OSError` fails the turn; any other exception makes the session `ERRORED`.
    """

    def __init__(self, script: Script) -> None:
        self._script = script

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        yield _ScriptedConversation(self._script, context)


@attrs.frozen
class _ScriptedConversation:
    """Takes each turn by calling the script."""

    script: Script
    context: AgentContext

    async def take_turn(self, turn: Turn) -> Outcome:
        running = callable(self.script) and self.script(ScriptedTurn(turn, self.context))
        if not isinstance(running, Awaitable):
            raise TypeError("a script must be a function that is defined with `async def`")
        code = await running
        if code is not None and type(code) is not int:
            raise TypeError(
                f"a script must return an exit code or None, not {type(code).__name__};"
                " give its output to `await turn.say(text)`"
            )
        return Outcome(exit_code=code)
