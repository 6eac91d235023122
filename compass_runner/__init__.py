"""Run coding agents and commands in containers, concurrently, losing nothing.

The public names are those in the `__all__` of this module, of `compass_runner.testing`, and of its
`contract` and `strategies`. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client, Entry, open_client
    from .engines.interface import Container, Engine, Output, Paths, Process
    from .protocol.api import SessionInfo, TurnEnd
    from .protocol.bundle import File
    from .protocol.errors import Code, CompassError
    from .protocol.fleet import RunnerInfo
    from .protocol.plans import PlanEvent, PlanInfo, PlanOptions, StepInfo, StepResult
    from .protocol.workspaces import Workspace

__all__ = [
    "Client",
    "Code",
    "CompassError",
    "Container",
    "Engine",
    "Entry",
    "File",
    "Output",
    "Paths",
    "PlanEvent",
    "PlanInfo",
    "PlanOptions",
    "Process",
    "RunnerInfo",
    "SessionInfo",
    "StepInfo",
    "StepResult",
    "TurnEnd",
    "Workspace",
    "open_client",
]

# Imported on first use, so that `--help` and pytest's start-up do not pay for Trio.
_HOMES = {
    "Client": "client",
    "Entry": "client",
    "open_client": "client",
    "SessionInfo": "protocol.api",
    "TurnEnd": "protocol.api",
    "Code": "protocol.errors",
    "CompassError": "protocol.errors",
    "RunnerInfo": "protocol.fleet",
    "PlanEvent": "protocol.plans",
    "PlanInfo": "protocol.plans",
    "PlanOptions": "protocol.plans",
    "StepInfo": "protocol.plans",
    "StepResult": "protocol.plans",
    "Workspace": "protocol.workspaces",
    # For those who write an engine.
    "Engine": "engines.interface",
    "Container": "engines.interface",
    "Process": "engines.interface",
    "Output": "engines.interface",
    "Paths": "engines.interface",
    "File": "protocol.bundle",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
