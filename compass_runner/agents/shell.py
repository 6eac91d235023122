"""The shell agent: each prompt is a `sh` script. Between turns it has no process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from attrs import frozen

from ..engines.interface import Container
from .interface import AgentContext, Conversation, Outcome, Turn
from .turns import ProcessTurns, open_process_turns

_SCRIPT = "prompt.sh"


class ShellAgent:
    """Runs each prompt with `/bin/sh` in the workspace, and records what it prints as `output`.

    The turn's `exit_code` is the script's. What it leaves running lives until the session stops.
    """

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        async with open_process_turns(context) as turns:
            yield _Shell(context.container, turns)


@frozen
class _Shell:
    """Takes each turn by running its prompt as a shell script."""

    container: Container
    turns: ProcessTurns

    async def take_turn(self, turn: Turn) -> Outcome:
        # It goes in a file, since every user can read argv and an argument holds only 128 KiB.
        argv = ["/bin/sh", str(self.container.paths.files / _SCRIPT)]
        return await self.turns.run(turn, argv, files={_SCRIPT: turn.text.encode()})
