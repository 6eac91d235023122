"""The options that choose a runner's engine and agents, for `connect`, `run` and `doctor`."""

import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import platformdirs
import trio
from attrs import frozen

from ..agents import definitions
from ..agents.command import is_installed
from ..agents.defined import DefinedAgent
from ..agents.definitions import Definition
from ..agents.interface import Agent
from ..agents.probe import scratch_container
from ..agents.shell import ShellAgent
from ..engines.interface import Engine
from ..engines.process import ProcessEngine
from ..protocol.errors import CompassError
from . import values
from .options import Command, setting

if TYPE_CHECKING:
    from ..engines.podman import PodmanEngine

PODMAN_ONLY = ("image", "network", "allow_host", "memory", "cpus", "pids_limit")
FLAGS = ("agents", "allow_commands", "engine", *PODMAN_ONLY)


@frozen(kw_only=True)
class EngineOptions:
    """What the user chose, and the methods that make an engine and agents from it."""

    # With an image the engine is Podman, and without one it is processes.
    image: str | None
    # These are the fields of `PodmanOptions` that the user gave.
    limits: dict[str, Any]
    agents_file: Path | None
    allow_commands: bool

    def make_engine(self, root: Path) -> Engine:
        if self.image is not None:
            return self._podman(root)
        return ProcessEngine(root, cache=root.with_name("cache"))

    async def check_engine(self, root: Path) -> None:
        """Raise `CompassError` if the engine is Podman and it cannot run a container."""
        if self.image is not None:
            await self._podman(root).check()

    def _podman(self, root: Path) -> "PodmanEngine":
        from ..engines.podman import PodmanEngine, PodmanOptions

        return PodmanEngine(root, PodmanOptions(str(self.image), **self.limits))

    def definitions(self) -> dict[str, Definition]:
        """Return the built-in agents' definitions, and those in the agents file. This blocks."""
        default = _default_agents_file()
        return definitions.load(self.agents_file or (default if os.path.lexists(default) else None))

    async def offered(self, defined: Mapping[str, Definition], root: Path) -> dict[str, Definition]:
        """Return `defined` without the built-in agents whose program is not installed."""
        programs = {each.command[0] for each in defined.values() if each.built_in}
        if self.image is None:
            found = await trio.to_thread.run_sync(lambda: set(filter(shutil.which, programs)))
        else:
            async with scratch_container(self._podman(root)) as container:
                found = {each for each in programs if await is_installed(container, each, {})}
        return {
            name: each
            for name, each in defined.items()
            if not each.built_in or each.command[0] in found
        }

    def choices(self, agents: Mapping[str, Agent]) -> str:
        """Return the advice for a user who named an agent that is not among `agents`."""
        file = self.agents_file or _default_agents_file()
        return f"choose from {', '.join(agents)}, or define another in {file}"

    def agents(self, defined: Mapping[str, Definition]) -> dict[str, Agent]:
        """Make the `shell` agent, and an agent for each definition."""
        return {"shell": ShellAgent()} | {
            name: DefinedAgent(definition, os.environ, allow_commands=self.allow_commands)
            for name, definition in defined.items()
        }


def _default_agents_file() -> Path:
    return platformdirs.user_config_path("compass-runner") / "agents.toml"


def _hosts(value: str) -> str:
    """Accept a host, or several with commas between them."""
    from ..engines.allowed_hosts import parse_allowed

    try:
        hosts = (parse_allowed(each.strip()) for each in values.non_empty(value).split(","))
        return ",".join(map(str, hosts))
    except CompassError as error:
        raise click.BadParameter(error.message) from None


def _podman_options(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the values of flags into fields of `PodmanOptions`."""
    fields = {name.removesuffix("_limit"): value for name, value in given.items()}
    if hosts := fields.pop("allow_host", None):
        if (network := fields.get("network", "none")) != "none":
            raise click.UsageError(
                f"--network {network} would be a way around --allow-host; give only one of them"
                " (with --continue, --forget drops the other)"
            )
        fields["allow_hosts"] = ",".join(hosts).split(",")
    return fields


def flags(command: Command) -> Command:
    """Add the options that choose the engine and the agents, passed on as `engine_options`."""

    @setting(
        "--agents",
        type=values.path,
        metavar="FILE",
        help="A TOML file that defines agents; by default ~/.config/compass-runner/agents.toml.",
    )
    @setting(
        "--allow-commands",
        is_flag=True,
        help="Let agents run commands, and not only edit the workspace. Podman implies it.",
    )
    @setting(
        "--engine",
        type=click.Choice(["process", "podman"]),
        default="process",
        help="What a container is. With `process` it is a folder, and not a sandbox.",
    )
    @setting("--image", type=values.word, metavar="IMAGE", help="Podman: the containers' image.")
    @setting(
        "--network", type=values.word, metavar="NAME", help="Podman: their network, such as none."
    )
    @setting(
        "--allow-host",
        type=_hosts,
        multiple=True,
        metavar="HOST",
        help="Podman: the only hosts that they can reach, besides a built-in agent's provider."
        " *.example.com works too. Ports are 80 and 443, unless you add :PORT. Repeatable.",
    )
    @setting(
        "--memory",
        type=values.memory,
        metavar="SIZE",
        help="Podman: memory for each (4g); 0 is no limit.",
    )
    @setting(
        "--cpus", type=values.cpus, metavar="N", help="Podman: CPUs for each (2); 0 is no limit."
    )
    @setting(
        "--pids-limit",
        type=values.pids,
        metavar="N",
        help="Podman: processes and threads for each (2048); 0 is no limit.",
    )
    @functools.wraps(command)
    def with_engine_options(
        agents: Path | None, allow_commands: bool, engine: str, **rest: Any
    ) -> None:
        given = {name: value for name in PODMAN_ONLY if (value := rest.pop(name)) not in (None, ())}
        if engine == "podman" and "image" not in given:
            raise click.UsageError("--engine podman needs --image; `podman images` lists yours")
        if engine != "podman" and "allow_host" in given:
            raise click.UsageError(
                "--allow-host cannot be enforced on a folder, whose processes have the machine's"
                " network; add --engine podman"
            )
        if engine != "podman" and given:
            flag = "--" + next(iter(given)).replace("_", "-")
            raise click.UsageError(f"{flag} has no effect on a folder; add --engine podman")
        engine_options = EngineOptions(
            image=given.pop("image", None),
            limits=_podman_options(given),
            agents_file=agents,
            allow_commands=allow_commands or engine == "podman",
        )
        command(engine_options=engine_options, **rest)

    return with_engine_options
