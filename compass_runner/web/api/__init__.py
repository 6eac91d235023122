"""The HTTP API. `table` lists its operations, which `handlers` serves and `openapi` describes."""

from .handlers import error_response, routes

__all__ = ["error_response", "routes"]
