"""A client of the Agent Client Protocol, version 1."""

from .agent import AcpAgent

__all__ = ["AcpAgent"]
