"""Stores which flags `run` was given, and gives them to `--continue` again.

The server stores a plan's options anyway, so for most flags only the name is added. The values of
variables are never among what is added. What `compass.toml` gave is not remembered either, since
the file is read anew.

Some flags act on this machine: they run a command, read a file or grant a permission. Those are
taken only from a run in our own state folder. A server's answer cannot set them.
"""

import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click
from attrs import Factory, frozen
from click.core import ParameterSource

from ..plans.identity import repository_key
from ..protocol import codec
from ..protocol.errors import CompassError
from ..protocol.limits import MAX_SECRET_BYTES, MiB
from ..protocol.plans import PlanOptions
from ..protocol.text import abbreviate, without_credentials
from .engine_options import FLAGS, PODMAN_ONLY
from .env_file import EnvFile
from .failures import Refused
from .last_run import LastRun
from .log import tell
from .values import Assignment
from .workspace import repository_location

log = logging.getLogger(__name__)

_VERSION = 1
_TIMES = ("timeout", "deadline", "wait_for_quota", "stall_timeout")
# The values of these are in the plan's options.
_OF_PLAN = (
    *("agent", "model", "check", "retries", "dialect", "max_parallel", "spend_cap", *_TIMES),
    *(
        "max_output",
        "max_peers",
        "peer_depth",
        "allow_questions",
        "labels",
        "repo",
        "in_place",
        "copy",
    ),
)
_OF_MACHINE = (*FLAGS, "setup", "provision_timeout", "stop_grace", "notify")
_COMMANDS = ("check", "setup", "notify")
_LOCAL, _REMOTE = ("in_place", "copy", *_OF_MACHINE), ("labels", "repo")


def _flag(name: str) -> str:
    return "label" if name == "labels" else name.replace("_", "-")


FORGETTABLE = ("all", "env", "env-file", *map(_flag, (*_OF_PLAN, *_OF_MACHINE)))


@frozen
class _File:
    # This is None for a pipe, which cannot be read again.
    path: str | None
    names: tuple[str, ...]


@frozen(kw_only=True)
class _Record:
    """The form of `PlanOptions.remembered`."""

    version: int
    # These flags were given. Those in `ambient` were given by an environment variable.
    given: tuple[str, ...] = ()
    ambient: tuple[str, ...] = ()
    # The values of the flags that act on this machine, as they would be typed.
    values: dict[str, str] = Factory(dict)
    # For each name in --env, whether its value came from the environment.
    env: dict[str, bool] = Factory(dict)
    env_files: tuple[_File, ...] = ()
    # This is where the steps worked, if that was in place.
    folder: str | None = None


def remember(ctx: click.Context, *, remote: bool, folder: Path | None) -> str | None:
    """Return the value for `PlanOptions.remembered`. `folder` is given for a run in place."""
    sources = {name: ctx.get_parameter_source(name) for name in (*_OF_PLAN, *_OF_MACHINE)}
    given = [name for name, source in sources.items() if source is not ParameterSource.DEFAULT]
    if remote:
        given = [name for name in given if name not in _LOCAL or name == "notify"]
    record = _Record(
        version=_VERSION,
        given=tuple(given),
        ambient=tuple(name for name in given if sources[name] is ParameterSource.ENVIRONMENT),
        values={n: _typed(ctx.params[n]) for n in given if n in _OF_MACHINE and not remote},
        env={each.name: each.is_exported and not remote for each in ctx.params["env"]},
        env_files=tuple(
            _File(None if remote else each.path, tuple(each.variables))
            for each in ctx.params["env_file"]
        ),
        folder=str(folder) if folder else None,
    )
    if len(text := json.dumps(codec.unstructure(record))) <= MAX_SECRET_BYTES:
        return text
    log.warning("the options are too long to remember; give them again with --continue")
    return None


def recall(ctx: click.Context, last: LastRun, forget: Collection[str]) -> dict[str, Any]:
    """Return the parameters that the last run adds to ours, and say on stderr what they are.

    They are put in `ctx` too, as if they had been given again.
    """
    if (options := last.options) is None:
        log.warning("another account ran the plan last, so none of its options are remembered")
        return _repository(ctx, last)
    record = _read(options)
    if last.ran_here and record.folder and _is_elsewhere(record.folder):
        raise Refused(f"{last.plan.plan_id} worked in place in {record.folder}; continue it there")

    def is_kept(name: str) -> bool:
        return not {"all", _flag(name)} & set(forget)

    names = [name for name in record.given if is_kept(name) and not _is_given(ctx, name, record)]
    taken, unused = _values(ctx, last, options, record, names)
    said = [_describe(name, value) for name, value in taken.items()]
    for name in taken:
        is_ambient = name in record.ambient
        source = ParameterSource.ENVIRONMENT if is_ambient else ParameterSource.COMMANDLINE
        ctx.set_parameter_source(name, source)
    ctx.params |= taken
    taken |= _repository(ctx, last)
    files = record.env_files if is_kept("env_file") else ()
    env = record.env if is_kept("env") else {}
    variables, described = _variables(ctx, env, files, options.env, read_again=last.ran_here)
    ctx.params |= variables
    lists = {"remembered": said + described, "not remembered:": unused}
    if line := "; ".join(f"{verb} {', '.join(each)}" for verb, each in lists.items() if each):
        tell(ctx.meta, f"{last.plan.plan_id}: {line}")
    return taken | variables


def warn_of_lost_defaults(last: LastRun, now: PlanOptions) -> None:
    """Name what `compass.toml` gave the last run and no longer gives, as when it is not here."""
    if last.options is None or last.options.remembered is None:
        return
    by_flag = _read(last.options).given
    ctx = click.get_current_context()
    lost = [
        name
        for name in ("agent", "model", "setup", "check", "retries", "timeout")
        if getattr(last.options, name) and not getattr(now, name)
        if name == "setup"
        or (name not in by_flag and ctx.get_parameter_source(name) is ParameterSource.DEFAULT)
    ]
    if lost:
        log.warning("unlike the last run, this one has no %s from compass.toml", ", ".join(lost))


def _read(options: PlanOptions) -> _Record:
    if options.remembered is not None:
        try:
            record = codec.structure(json.loads(options.remembered), _Record, "remembered")
            if record.version == _VERSION:
                return record
        except (ValueError, RecursionError, CompassError):
            pass
        log.warning("another version has stored the last run's options, so some may be missing")
    # An earlier release has submitted it, or a program. What is not the default was given.
    usual = _plan_values(PlanOptions(max_parallel=4))
    given = [
        name
        for name, value in _plan_values(options).items()
        if value is not None and value != usual[name] and name != "dialect"
    ]
    return _Record(version=_VERSION, given=tuple(given), env=dict.fromkeys(options.env, False))


def _plan_values(options: PlanOptions) -> dict[str, Any]:
    """Return the options as the values of their flags."""
    workspace = options.workspace
    return {name: getattr(options, name, None) for name in _OF_PLAN} | {
        "agent": options.agent and (options.agent, *options.fallback_agents),
        "repo": workspace.repository,
        "in_place": workspace.in_place,
        "copy": tuple(os.path.join(workspace.repository or "", each) for each in workspace.copy),
    }


def _is_elsewhere(folder: str) -> bool:
    return os.path.isdir(folder) and not os.path.samefile(folder, ".")


def _is_given(ctx: click.Context, name: str, record: _Record) -> bool:
    """A flag replaces what is remembered. A variable replaces only what a variable gave."""
    source = ctx.get_parameter_source(name)
    return source is ParameterSource.COMMANDLINE or (
        source is ParameterSource.ENVIRONMENT and name in record.ambient
    )


def _values(
    ctx: click.Context, last: LastRun, options: PlanOptions, record: _Record, names: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the values of those flags that still apply, and the others with their reasons."""
    of_plan, params = _plan_values(options), {each.name: each for each in ctx.command.params}
    engine = record.values.get("engine") if "engine" in names else ctx.params["engine"]
    taken, unused = {}, []
    for name in names:
        if name in _LOCAL and not last.ran_here:
            unused.append(f"--{_flag(name)} (a server does not keep it)")
        elif name in _REMOTE and not last.remote:
            continue
        elif name == "model" and (ctx.params["agent"] or [options.agent])[0] != options.agent:
            unused.append(f"--model (it is for {options.agent or 'the last run'})")
        elif name in PODMAN_ONLY and engine != "podman":
            unused.append(f"--{_flag(name)} (it is for Podman)")
        elif name in of_plan:
            taken[name] = of_plan[name]
        elif name in _OF_MACHINE and name in record.values:
            param, value = params[name], record.values[name]
            taken[name] = param.type_cast_value(ctx, [value] if param.multiple else value)
    return taken, unused


def _repository(ctx: click.Context, last: LastRun) -> dict[str, Any]:
    """A plan stays in its repository, under the URL that it began with."""
    was, now = last.plan.repository, ctx.params["repo"]
    if not (last.remote and was) or (now and repository_location(now) == was):
        return {}
    if now and repository_key(repository_location(now)) != repository_key(was):
        return {}  # The server refuses that.
    log.warning("the plan goes on in %s, as it began", without_credentials(was))
    ctx.params["repo"] = was
    ctx.set_parameter_source("repo", ParameterSource.COMMANDLINE)
    return {"repo": was}


def _variables(
    ctx: click.Context,
    env: Mapping[str, bool],
    files: Collection[_File],
    stored: Mapping[str, str],
    *,
    read_again: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Return `env` and `env_file` with the last run's under ours, and a description of those.

    With `read_again`, files and exported variables give their present values, so a key that was
    replaced takes effect. What cannot be read has its `stored` value.
    """
    new_files: tuple[EnvFile, ...] = ctx.params["env_file"]
    new = {each.name for each in ctx.params["env"]}.union(*(f.variables for f in new_files))
    old_files, old_env, said, as_before = [], [], [], []
    for file in files:
        path = file.path if read_again else None
        if path and any(path == each.path for each in new_files):
            continue
        if path and os.path.isfile(path):
            old_files.append(EnvFile.read(path))
            said.append(f"--env-file {os.path.relpath(path)}")
        elif names := [name for name in file.names if name in stored and name not in new]:
            old_files.append(EnvFile(path, {name: stored[name] for name in names}))
            as_before += names
    for name, is_exported in env.items():
        if name in new or name not in stored:
            continue
        if is_exported and read_again and name in os.environ:
            old_env.append(Assignment.parse(name))
            said.append(f"--env {name}")
        else:
            old_env.append(Assignment(name, stored[name], is_exported and read_again))
            as_before.append(name)
    if as_before:
        said.append(f"the last values of {abbreviate(list(dict.fromkeys(as_before)), 5)}")
    return {"env": (*old_env, *ctx.params["env"]), "env_file": (*old_files, *new_files)}, said


def _typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return f"{value:.12f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)


def _describe(name: str, value: Any) -> str:
    """Return a flag with its value. A command is left out, since it may be long or secret."""
    if value is None or value in ("", ()) or value is False:
        return f"no --{_flag(name)}"
    if name in _COMMANDS or value is True:
        return f"--{_flag(name)}"
    if name in (*_TIMES, "provision_timeout", "stop_grace"):
        unit = "h" if value % 3600 == 0 else "m" if value % 60 == 0 else "s"
        value = _typed(value / {"h": 3600, "m": 60, "s": 1}[unit]) + (unit if value else "")
    elif name == "max_output":
        value = f"{value // MiB}m"
    elif name == "repo":
        value = without_credentials(value)
    elif isinstance(value, tuple):
        value = ",".join(map(os.path.relpath, value) if name == "copy" else value)
    return f"--{_flag(name)} {_typed(value)}"
