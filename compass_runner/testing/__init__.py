"""Test against the real runner: on a fake engine and a virtual clock, or for real.

Two modules have extra requirements: `strategies` needs Hypothesis, and `contract` needs pytest.
"""

from ..agents.scripted import ScriptedTurn
from .gates import Event, Gate
from .rig import Reply, Rig, open_rig
from .seeded import run_seeded
from .stack import Stack, open_stack
from .threaded import AsyncRunnerThread, AsyncThreadGate, RunnerThread, ThreadGate, connect_runner

__all__ = [
    "AsyncRunnerThread",
    "AsyncThreadGate",
    "Event",
    "Gate",
    "Reply",
    "Rig",
    "RunnerThread",
    "ScriptedTurn",
    "Stack",
    "ThreadGate",
    "connect_runner",
    "open_rig",
    "open_stack",
    "run_seeded",
]
