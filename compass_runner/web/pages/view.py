"""What a page is made of."""

from collections.abc import Awaitable, Callable
from typing import Any

from attrs import frozen
from starlette.requests import Request

from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...protocol.fields import Key, Name

Context = dict[str, Any]


@frozen
class Loaded:
    context: Context
    # The store announces these when the page may have changed. None means that nothing tells.
    topics: tuple[str, ...] | None = ()


@frozen
class View:
    path: str
    template: str
    load: Callable[[Request], Awaitable[Loaded]]
    # This loads a part that is too costly to keep up to date, such as a diff.
    load_once: Callable[[Request], Awaitable[Context]] | None = None


def path_value(request: Request, name: str) -> str:
    """Return an id from the path. Raises `NOT_FOUND` if nothing could have it."""
    kind: Any = Key if name == "step" else Name
    try:
        return str(codec.structure(request.path_params[name], kind, name))
    except CompassError:
        raise CompassError(Code.NOT_FOUND, "there is nothing at this address") from None


def query_value(request: Request, name: str, kind: Any = Name) -> str | None:
    """Return an id from the query, if it has one. Raises `INVALID_ARGUMENT` for a malformed one."""
    value = request.query_params.get(name)
    return None if value is None else str(codec.structure(value, kind, name))
