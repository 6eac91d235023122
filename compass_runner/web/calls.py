"""What every handler is given, and how a refusal becomes an HTTP status."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from attrs import frozen
from starlette.requests import Request

from ..protocol.errors import Code, CompassError
from ..server.api import ServerApi
from ..server.scope import Scope
from ..server.slow_work import SlowWork
from ..store.scheduling import NoRunner
from ..store.tokens import Identity

T = TypeVar("T")
STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_RUNNING: 409,
    Code.FAILED_PRECONDITION: 409,
    Code.ABORTED: 409,
    Code.WORK_MISSING: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
}


class HttpError(CompassError):
    """A refusal whose status does not follow from its code."""

    def __init__(self, status: int, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.status = status


def status_of(error: CompassError) -> int:
    if isinstance(error, NoRunner):  # The server is well, so a proxy must not try another.
        return 409
    return error.status if isinstance(error, HttpError) else STATUSES[error.code]


@frozen
class Call:
    """One request's server and caller."""

    api: ServerApi
    scope: Scope
    # This is the caller, or else why there is none.
    caller: Identity | CompassError
    cookie_name: str
    _slow_work: SlowWork

    @property
    def who(self) -> Identity:
        """The caller. Every request to the server needs one, so no handler can skip the check."""
        if isinstance(self.caller, CompassError):
            raise self.caller
        return self.caller

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        """Return the result of CPU-bound work, which waits behind the tenant's earlier work."""
        tenant = self.caller.tenant if isinstance(self.caller, Identity) else ""
        return await self._slow_work.run(tenant, partial(work, *args))


def call_of(request: Request) -> Call:
    call: Call = request.scope["call"]
    return call
