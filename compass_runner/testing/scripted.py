"""The earlier way to make a scripted agent with gates, which one of our tests still imports."""

from .. import embedding
from .gated import GatedAgent
from .gates import Gates


def ScriptedAgent(script: embedding.Script, gates: Gates) -> GatedAgent:
    return GatedAgent(embedding.ScriptedAgent(script), gates)
