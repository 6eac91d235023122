"""Test against the real runner: on a fake engine and a virtual clock, or for real."""

from .gates import Event, Gate
from .rig import Reply, Rig, open_rig
from .scripted import ScriptedTurn
from .seeded import run_seeded

__all__ = ["Event", "Gate", "Reply", "Rig", "ScriptedTurn", "open_rig", "run_seeded"]
