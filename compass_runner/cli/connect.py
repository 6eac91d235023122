"""The former path of `commands.connect`."""

from .commands.connect import connect

__all__ = ["connect"]
