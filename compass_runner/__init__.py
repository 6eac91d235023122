"""Run coding agents and commands in containers, concurrently, losing nothing.

The public names are those listed here and in `compass_runner.testing`. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client, Entry, open_client
    from .protocol.api import SessionInfo, TurnEnd
    from .protocol.errors import Code, CompassError

__all__ = ["Client", "Code", "CompassError", "Entry", "SessionInfo", "TurnEnd", "open_client"]

# Imported on first use, so that `--help` and pytest's start-up do not pay for Trio.
_HOMES = {
    "Client": "client",
    "Entry": "client",
    "open_client": "client",
    "SessionInfo": "protocol.api",
    "TurnEnd": "protocol.api",
    "Code": "protocol.errors",
    "CompassError": "protocol.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
