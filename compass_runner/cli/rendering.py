"""The former path of `views.transcript`."""

from .views.transcript import Story

__all__ = ["Story"]
