"""The agent that a definition describes."""

import posixpath
import re
import shlex
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

from ..engines.interface import LimitsHosts
from ..protocol.errors import Code, CompassError
from .command import CommandAgent, require_program
from .definitions import Definition
from .interface import Agent, AgentContext, Conversation
from .providers import is_on
from .script import run_script


def _is_secret(name: str) -> bool:
    """Guess from the name. To mask every variable would also hide models and MAX_TOKENS."""
    return bool(re.search(r"(KEY|TOKEN|PASS|CREDENTIALS?)(_|$)|SECRET|PASSW", name.upper()))


class DefinedAgent:
    """Prepares the container as its definition says, and launches a command or an ACP agent."""

    def __init__(
        self, definition: Definition, environ: Mapping[str, str], *, allow_commands: bool
    ) -> None:
        self.definition = definition
        self._environ = {name: environ[name] for name in definition.variables if environ.get(name)}
        self._allow_commands = allow_commands
        # An agent that may not run commands may not spawn a peer that can.
        self.runs_commands = allow_commands or not definition.speaks_acp

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        env = self._own_env(context.env)
        variables = (*env.items(), *context.env.items())
        ours = self.definition.variables
        context.recorder.hide(v for name, v in variables if name in ours and _is_secret(name))
        if isinstance(context.container, LimitsHosts):
            context.container.allow_providers(self.provider_urls(context.env))
        await self._write_home(context, {**env, **context.env})
        async with (await self._choose(context, env)).launch(context) as conversation:
            yield conversation

    def provider_urls(self, session_env: Mapping[str, str]) -> list[str]:
        """Return the URLs of its models. A session may bring a key, but never a URL."""
        keys = {name: value for name, value in session_env.items() if name.endswith("_API_KEY")}
        find = self.definition.providers
        return find(self._own_env({}) | keys) if find else []

    def _own_env(self, session: Mapping[str, str]) -> dict[str, str]:
        """Return the definition's fixed variables, and those of the runner that it passes on."""

        def passed(names: Iterable[str]) -> dict[str, str]:
            return {name: self._environ[name] for name in names if name in self._environ}

        env = {**self.definition.env, **passed(self.definition.pass_env)}
        for switch, names in self.definition.pass_env_if.items():
            if is_on(session.get(switch, env.get(switch))):
                env |= passed(names)
        return env

    async def _choose(self, context: AgentContext, env: Mapping[str, str]) -> Agent:
        definition = self.definition
        if not definition.speaks_acp:
            return CommandAgent(
                definition.command, env, definition.install_hint, definition.model_env
            )
        from .acp import AcpAgent  # Most runs never need it.

        await require_program(context, definition.command[0], env, definition.install_hint)
        return AcpAgent(
            definition.command,
            env=env,
            allow_commands=self._allow_commands,
            model_env=definition.model_env,
            auth_method=definition.auth_method,
            derive_env=definition.derive_env,
            login_hint=definition.login_hint,
            install_hint=definition.install_hint,
        )

    async def _write_home(self, context: AgentContext, env: Mapping[str, str]) -> None:
        """Write its files into HOME. A file that set-up or an earlier run has left is kept."""
        derive = self.definition.derive_home
        if not (home := {**self.definition.home, **(derive(env) if derive else {})}):
            return
        lines = ["set -e", "cd", "umask 077"]
        for name, text in home.items():
            folder, file = map(shlex.quote, (f"./{posixpath.dirname(name)}", f"./{name}"))
            lines += [
                f"mkdir -p {folder}",
                f"[ -e {file} ] || printf %s {shlex.quote(text)} >{file}",
            ]
        code, output = await run_script(context.container, "\n".join(lines), {}, 0)
        if code:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"cannot write the agent's files into HOME ({output.strip()}); correct its `home`",
            )
