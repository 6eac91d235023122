"""Run coding agents and commands in containers, concurrently, losing nothing.

The public names are those in the `__all__` of this module, of `compass_runner.core`, of
`compass_runner.testing`, and of its `contract` and `strategies`. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents.history import History
    from .agents.interface import (
        Agent,
        AgentContext,
        Conversation,
        Outcome,
        Recorder,
        TextSink,
        Turn,
    )
    from .agents.scripted import ScriptedAgent, ScriptedTurn
    from .client import Client, Entry, open_client
    from .embedding import RunnerHandle, open_runner
    from .engines.interface import (
        Container,
        Engine,
        OpensPorts,
        Output,
        Paths,
        Process,
        SharesFolders,
    )
    from .engines.podman import PodmanEngine, PodmanOptions
    from .engines.process import ProcessEngine
    from .link.errors import (
        ConnectionLost,
        DialFailed,
        LinkError,
        Overloaded,
        PeerSilent,
        Replaced,
        SendFailed,
        TokenRefused,
    )
    from .protocol.api import SessionInfo, TurnEnd
    from .protocol.bundle import File
    from .protocol.errors import Code, CompassError
    from .protocol.fleet import RunnerInfo
    from .protocol.peers import PeerInfo
    from .protocol.plans import (
        Continuation,
        Landing,
        PlanEvent,
        PlanInfo,
        PlanOptions,
        Question,
        Requeued,
        StepInfo,
        StepResult,
    )
    from .protocol.workspaces import Diffstat, Workspace
    from .runner.runner import RunnerStatistics

__all__ = [
    "Agent",
    "AgentContext",
    "Client",
    "Code",
    "CompassError",
    "ConnectionLost",
    "Container",
    "Continuation",
    "Conversation",
    "DialFailed",
    "Diffstat",
    "Engine",
    "Entry",
    "File",
    "History",
    "Landing",
    "LinkError",
    "OpensPorts",
    "Outcome",
    "Output",
    "Overloaded",
    "Paths",
    "PeerInfo",
    "PeerSilent",
    "PlanEvent",
    "PlanInfo",
    "PlanOptions",
    "PodmanEngine",
    "PodmanOptions",
    "Process",
    "ProcessEngine",
    "Question",
    "Recorder",
    "Replaced",
    "Requeued",
    "RunnerHandle",
    "RunnerInfo",
    "RunnerStatistics",
    "ScriptedAgent",
    "ScriptedTurn",
    "SendFailed",
    "SessionInfo",
    "SharesFolders",
    "StepInfo",
    "StepResult",
    "TextSink",
    "TokenRefused",
    "Turn",
    "TurnEnd",
    "Workspace",
    "open_client",
    "open_runner",
]

# Each name is imported on first use. So `--help` and pytest's start-up do not pay for Trio, and
# only a program that uses a real engine needs Linux.
_MODULES = {
    "agents.history": ["History"],
    "agents.interface": [
        "Agent",
        "AgentContext",
        "Conversation",
        "Outcome",
        "Recorder",
        "TextSink",
        "Turn",
    ],
    "agents.scripted": ["ScriptedAgent", "ScriptedTurn"],
    "client": ["Client", "Entry", "open_client"],
    "embedding": ["RunnerHandle", "open_runner"],
    "engines.interface": [
        "Container",
        "Engine",
        "OpensPorts",
        "Output",
        "Paths",
        "Process",
        "SharesFolders",
    ],
    "engines.podman": ["PodmanEngine", "PodmanOptions"],
    "engines.process": ["ProcessEngine"],
    "link.errors": [
        "ConnectionLost",
        "DialFailed",
        "LinkError",
        "Overloaded",
        "PeerSilent",
        "Replaced",
        "SendFailed",
        "TokenRefused",
    ],
    "protocol.api": ["SessionInfo", "TurnEnd"],
    "protocol.bundle": ["File"],
    "protocol.errors": ["Code", "CompassError"],
    "protocol.fleet": ["RunnerInfo"],
    "protocol.peers": ["PeerInfo"],
    "protocol.plans": [
        "Continuation",
        "Landing",
        "PlanEvent",
        "PlanInfo",
        "PlanOptions",
        "Question",
        "Requeued",
        "StepInfo",
        "StepResult",
    ],
    "protocol.workspaces": ["Diffstat", "Workspace"],
    "runner.runner": ["RunnerStatistics"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
