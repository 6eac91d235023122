"""The former path of `commands.serve`."""

from .commands.serve import serve

__all__ = ["serve"]
