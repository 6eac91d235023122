"""Test against the real runner: on a fake engine and a virtual clock, or for real.

Two modules need more than this package does: `strategies` Hypothesis, and `contract` pytest.
"""

from .gates import Event, Gate
from .rig import Reply, Rig, open_rig
from .scripted import ScriptedTurn
from .seeded import run_seeded
from .stack import Stack, open_stack
from .threaded import RunnerThread, connect_runner

__all__ = [
    "Event",
    "Gate",
    "Reply",
    "Rig",
    "RunnerThread",
    "ScriptedTurn",
    "Stack",
    "connect_runner",
    "open_rig",
    "open_stack",
    "run_seeded",
]
