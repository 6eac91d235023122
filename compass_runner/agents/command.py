"""An agent for any program that reads a prompt on stdin. Each turn runs it anew."""

import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from attrs import Factory, frozen

from ..engines.interface import Container
from ..protocol.errors import Code, CompassError
from .interface import MODEL_VARIABLE, AgentContext, Conversation, Outcome, Turn
from .script import run_script
from .turns import ProcessTurns, open_process_turns


@frozen
class CommandAgent:
    """Runs `command` once for each turn. It is given no history."""

    command: Sequence[str]
    env: Mapping[str, str] = Factory(dict)
    install_hint: str = ""
    model_env: str | None = None

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        await require_program(context, self.command[0], self.env, self.install_hint)
        async with open_process_turns(WithEnv(context, self.env, self.model_env)) as turns:
            yield _Command(self.command, turns)


@frozen
class _Command:
    """Takes each turn by running the agent's command."""

    command: Sequence[str]
    turns: ProcessTurns

    async def take_turn(self, turn: Turn) -> Outcome:
        return await self.turns.run(turn, self.command, turn.text.encode())


def agent_env(
    own: Mapping[str, str], session: Mapping[str, str], model_env: str | None
) -> dict[str, str]:
    """Merge an agent's variables with the session's, which win. `model_env` gets the model."""
    model = session.get(MODEL_VARIABLE)
    return {**own, **session, **({model_env: model} if model_env and model else {})}


class WithEnv:
    """An `AgentContext` with the agent's variables added."""

    def __init__(self, outer: AgentContext, env: Mapping[str, str], model_env: str | None) -> None:
        self.container = outer.container
        self.recorder = outer.recorder
        self.grace = outer.grace
        self.history = outer.history
        self._outer = outer
        self._env = env
        self._model_env = model_env

    @property
    def env(self) -> Mapping[str, str]:
        return agent_env(self._env, self._outer.env, self._model_env)

    @property
    def stopping(self) -> bool:
        return self._outer.stopping


class NotInstalled(CompassError):
    """The container has no such program."""


async def is_installed(container: Container, program: str, env: Mapping[str, str]) -> bool:
    """Return whether a process in the container could run this program."""
    quoted = shlex.quote(program)
    # Given a path, some shells' `command -v` asks only whether it exists.
    test = f"test -f {quoted} && test -x {quoted}" if "/" in program else f"command -v -- {quoted}"
    code, _ = await run_script(container, test, env, 0)
    return code == 0


async def require_program(
    context: AgentContext, program: str, env: Mapping[str, str], hint: str
) -> None:
    """Raise `NotInstalled`, with `hint` as the fix, if the container lacks this program."""
    container = context.container
    if await is_installed(container, program, {**env, **context.env}):
        return
    fix = hint or "install it"
    # Only a container made from an image sees its workspace at another path than we do.
    if str(container.paths.workspace) != str(container.workspace):
        fix = f"it belongs in the --image, not on this machine, so in the image's build: {fix}"
    raise NotInstalled(
        Code.FAILED_PRECONDITION, f"{program} is not installed where the agent runs; {fix}"
    )
