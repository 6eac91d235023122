"""The masker lives with the agents, since their probe needs it too."""

from ..agents.masking import Masker

__all__ = ["Masker"]
