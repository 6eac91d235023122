"""Checks the options, the engine and the agents that a Python caller gives to a runner."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from ..agents.interface import Agent
from ..agents.shell import ShellAgent
from ..engines.interface import Engine
from ..protocol.fields import LABEL, NAME
from .options import RunnerOptions

EngineFactory = Callable[[Path], Engine]
Agents = Mapping[str, Agent | None]
StrPath = str | os.PathLike[str]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _are_labels(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(
        isinstance(each, str) and LABEL.allows(each) for each in value
    )


_Rule = tuple[str, Callable[[Any], bool]]
_COUNT: _Rule = "a whole number above 0", lambda value: type(value) is int and value > 0
_SECONDS: _Rule = (
    "a number of seconds, 0 or more",
    lambda value: _is_number(value) and 0 <= value < math.inf,
)
_TIMEOUT: _Rule = "a number of seconds above 0", lambda value: _is_number(value) and value > 0
_RULES: dict[str, _Rule] = {
    "runner_id": (NAME.expected, lambda value: isinstance(value, str) and NAME.allows(value)),
    "labels": (f"a list of labels, each {LABEL.expected}", _are_labels),
    "setup": ("the text of a sh script", lambda value: isinstance(value, str)),
    "source": ("the path of a folder", lambda value: isinstance(value, str | os.PathLike)),
    **dict.fromkeys(["max_provisions", "max_sessions", "spool_limit"], _COUNT),
    **dict.fromkeys(["stop_grace", "linger"], _SECONDS),
    **dict.fromkeys(
        ["provision_timeout", "relay_timeout", "keepalive", "enroll_timeout", "timeout"], _TIMEOUT
    ),
}


def check_value(name: str, value: object) -> None:
    """Raise `ValueError` if the option `name` cannot have this value."""
    expected, allows = _RULES[name]
    if not allows(value):
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def check_options(options: Mapping[str, Any]) -> RunnerOptions:
    """Return the options. Raises `TypeError` for an unknown one, `ValueError` for a bad value."""
    known, checked = attrs.fields_dict(RunnerOptions), dict(options)
    for name, value in options.items():
        if name not in known:
            names = ", ".join(sorted([*known, "agents", "engine"]))
            raise TypeError(f"there is no option {name!r}; choose from {names}")
        if name in _RULES and (value is not None or known[name].default is not None):
            check_value(name, value)
    if "labels" in checked:
        checked["labels"] = tuple(dict.fromkeys(checked["labels"]))
    if checked.get("source") is not None:
        checked["source"] = Path(checked["source"])
    return RunnerOptions(**checked)


def check_engine(engine: EngineFactory | None) -> EngineFactory:
    """Return `engine`, or else `ProcessEngine`, with a check of what it makes.

    Either check raises `TypeError`.
    """
    if engine is None:
        from ..engines.process import ProcessEngine  # The rig does without it.

        return ProcessEngine
    advice = "engine must be a function from a folder to an engine, such as the engine's class"
    if not callable(engine):
        raise TypeError(f"{advice}, not {engine!r}")

    def make_engine(folder: Path) -> Engine:
        made = engine(folder)
        if not _has_methods(made, "create", "recover"):
            raise TypeError(f"{advice}; it returned {made!r}, which lacks create() or recover()")
        return made

    return make_engine


def check_agents(agents: Agents | None) -> dict[str, Agent]:
    """Return `shell` and `agents`, without those that are `None`.

    Raises `TypeError` for a value that is not an agent, and `ValueError` for a bad name.
    """
    if not isinstance(agents, Mapping | None):
        raise TypeError(f"agents must be a dict from name to agent, not {agents!r}")
    offered: dict[str, Agent] = {}
    for name, agent in {"shell": ShellAgent(), **(agents or {})}.items():
        if not (isinstance(name, str) and NAME.allows(name)):
            raise ValueError(f"an agent's name must be {NAME.expected}, not {name!r}")
        if agent is None:
            continue
        if not _has_methods(agent, "launch"):
            raise TypeError(
                f"the agent {name!r} must be an object with a launch() method, not {agent!r};"
                " pass an instance of your class, or ScriptedAgent(your_async_function)"
            )
        offered[name] = agent
    if not offered:
        raise ValueError("a runner needs at least one agent")
    return offered


def _has_methods(value: object, *names: str) -> bool:
    return not isinstance(value, type) and all(callable(getattr(value, n, None)) for n in names)
