"""`doctor`."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import attrs
import click
import trio

from ...agents.command import NotInstalled
from ...agents.interface import Agent
from ...agents.probe import probe_all, scratch_container
from ...agents.script import run_script
from ...protocol.errors import CompassError, as_refusal
from ...protocol.limits import MiB
from .. import options, values
from ..engine_options import EngineOptions, flags
from ..failures import Failed
from ..output import print_line
from ..signals import run_command

_OLDEST_GIT = (2, 30)
_MIN_FREE_SPACE = 100 * MiB


@attrs.frozen
class _Finding:
    check: str
    status: Literal["ok", "absent", "skipped", "failed"]
    message: str


@click.command()
@click.option(
    "--agent",
    "wanted",
    type=values.name,
    multiple=True,
    metavar="NAME",
    help="Check only this agent, and fail if it is not installed. Repeatable.",
)
@options.env
@flags
@options.state_dir
@options.as_json
@options.verbose
def doctor(
    wanted: tuple[str, ...],
    env: dict[str, str],
    engine_options: EngineOptions,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Check git, the state folder, the engine and the agents. Exits 1 if a check fails.

    Each agent is started in a scratch container and given no prompt, so a key that its provider
    will refuse can pass. Nothing lasting is changed.

    \b
    Example:
      compass-runner doctor --agent claude --engine podman --image my-agents
    """
    files = [_state_folder(state_dir)]
    try:
        agents = engine_options.agents(engine_options.definitions())
    except CompassError as error:
        files.append(_Finding("agents file", "failed", error.message))
        agents = {}
    if agents and not agents.keys() >= set(wanted):
        raise click.BadParameter(engine_options.choices(agents), param_hint="--agent")
    chosen = {name: agents[name] for name in agents if name in (wanted or agents)}

    with tempfile.TemporaryDirectory(prefix="compass-doctor-") as scratch:

        async def examine(_: object) -> list[_Finding]:
            root = Path(scratch, "containers")
            return [
                await _git(),
                *files,
                *await _containers(engine_options, root, chosen, env, required=bool(wanted)),
            ]

        findings = run_command(examine)
    failed = [each.check for each in findings if each.status == "failed"]
    if as_json:
        print_line(json.dumps({"ok": not failed, "checks": [*map(attrs.asdict, findings)]}))
    else:
        width = max(len(each.check) for each in findings)
        for each in findings:
            print_line(f"{each.status:7}  {each.check:{width}}  {' '.join(each.message.split())}")
    if failed:
        raise Failed(f"these checks failed: {', '.join(failed)}")


async def _git() -> _Finding:
    output = "git does not answer"
    try:
        with trio.move_on_after(10):
            done = await trio.run_process(
                ["git", "--version"], capture_stdout=True, capture_stderr=True, check=False
            )
            output = (done.stdout + done.stderr).decode(errors="replace").strip()
    except OSError as error:
        output = f"cannot run git: {error.strerror}"
    found = re.match(r"git version (\d+)\.(\d+)", output)
    if found and (int(found[1]), int(found[2])) >= _OLDEST_GIT:
        return _Finding("git", "ok", output)
    return _Finding("git", "failed", "{}; install {}.{} or later".format(output, *_OLDEST_GIT))


def _state_folder(path: Path) -> _Finding:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        problem = f"cannot write in {nearest}: {error.strerror}; choose another --state-dir"
        return _Finding("state folder", "failed", problem)
    room = f"{path}{'' if nearest == path else ' (not made yet)'}, {free // MiB:,} MiB free"
    if free < _MIN_FREE_SPACE:
        return _Finding("state folder", "failed", f"{room}; free some space")
    return _Finding("state folder", "ok", room)


async def _containers(
    engine_options: EngineOptions,
    root: Path,
    agents: Mapping[str, Agent],
    env: Mapping[str, str],
    *,
    required: bool,
) -> list[_Finding]:
    engine, broken = engine_options.make_engine(root), None
    try:
        await engine_options.check_engine(root)
        async with scratch_container(engine) as container:
            code, output = await run_script(container, "true", {}, 0)
        if code:
            broken = f"sh does not run in a container ({output.strip()}); it needs /bin/sh"
    except (CompassError, OSError) as error:
        broken = as_refusal(error, "making a container").message
    if broken:
        skipped = [_Finding(f"agent {name}", "skipped", "it needs the engine") for name in agents]
        return [_Finding("engine", "failed", broken), *skipped]
    kind = (
        f"podman, with {engine_options.image}"
        if engine_options.image
        else "process, which is no sandbox"
    )
    findings = [_Finding("engine", "ok", kind)]
    for name, problem in (await probe_all(engine, agents, env)).items():
        if problem is None:
            findings.append(_Finding(f"agent {name}", "ok", "it starts"))
        else:
            absent = isinstance(problem, NotInstalled) and not required
            status: Literal["absent", "failed"] = "absent" if absent else "failed"
            findings.append(_Finding(f"agent {name}", status, problem.message))
    return findings
