"""The older import path of `spool.disk.Disk`."""

from .spool.disk import Disk

__all__ = ["Disk"]
