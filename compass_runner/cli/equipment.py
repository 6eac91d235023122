"""What a runner works with, whether `connect` or `run` starts it."""

import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ..agents.interface import Agent
from ..agents.shell import ShellAgent
from ..engines.interface import Engine
from ..engines.process import ProcessEngine


def engine_factory(name: str) -> Callable[[Path], Engine]:
    return {"process": ProcessEngine}[name]


def agents() -> Mapping[str, Agent]:
    return {"shell": ShellAgent()}


def raise_open_files_limit() -> None:
    """Each session holds several descriptors, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The kernel may allow less than the hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
