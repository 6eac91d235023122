"""Finds out who is asking, and passes the request to the API or the pages, within limits.

The API takes only a bearer token, which a browser never adds by itself. The pages take a cookie
too, so their changes also need the header `X-Compass`. A page of another origin can send that only
after a CORS preflight, and we allow none. `SameSite` alone would not do: to a browser, every port
of 127.0.0.1 is the same site.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import unquote

import trio
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request, cookie_parser
from starlette.responses import Response
from starlette.types import Message, Receive, Send
from starlette.types import Scope as AsgiScope

from ..link.heads import CHALLENGE
from ..link.listen import Handover, HttpRequest
from ..protocol.errors import Code, CompassError
from ..protocol.limits import MAX_MESSAGE_BYTES, KiB
from ..server.api import ServerApi
from ..server.endpoints import Endpoints
from ..server.scope import Scope
from ..server.slow_work import SlowWork
from ..store.store import Store
from ..store.tokens import Identity
from . import api, pages, streams
from .calls import Call, HttpError, status_of
from .connection import serve_request

# One tenant may have this many requests and streams open on one server.
MAX_OPEN = 512
_MAX_UNAUTHENTICATED_BODY = 4 * KiB
# On SQLite, nothing announces that another process has revoked a token.
_RECHECK_SECONDS = 10
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none';"
    " frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Web:
    """The HTTP API and the pages of one server. Making it reads files, so do that in a thread."""

    def __init__(self, server: ServerApi, endpoints: Endpoints, store: Store, scope: Scope) -> None:
        self._server = server
        self._endpoints = endpoints
        self._changes = store.changes
        self._slow_work = SlowWork(store.run_blocking)
        self._scope = scope
        self._open = Counter[str]()
        self._app = Starlette(
            routes=[*api.routes(), *pages.routes(store.changes)],
            exception_handlers=dict.fromkeys((CompassError, HTTPException, Exception), _refuse),
        )
        self._app.router.redirect_slashes = False  # It would not know a proxy's prefix.

    async def route(self, request: HttpRequest, path: str) -> Handover:
        """Identify the caller, and return what serves the request."""
        # A browser sends a host's cookies to all its ports, and each may have another server.
        port = request.headers.get("host", "").rpartition(":")[2]
        cookie_name = f"compass-{port}" if port.isascii() and port.isdigit() else "compass"
        cookies = cookie_parser(request.headers.get("cookie", ""))
        cookie = None if path.startswith("/v1/") else cookies.get(cookie_name)
        identify = partial(self._identify, request.token, cookie)
        caller = await identify()
        if isinstance(caller, Identity) and self._open[caller.tenant] >= MAX_OPEN:
            full = f"{MAX_OPEN} requests and streams are open; close some, and try again"
            caller = CompassError(Code.RESOURCE_EXHAUSTED, full)
        call = Call(self._server, self._scope, caller, cookie_name, self._slow_work)
        serve = partial(serve_request, partial(self._answer, call, unquote(path)))
        if isinstance(caller, CompassError):
            briefly = partial(serve, max_body=_MAX_UNAUTHENTICATED_BODY, guard=trio.sleep_forever)
            return Handover(briefly, authenticated=False)

        async def counted(stream: trio.abc.Stream, received: bytes) -> None:
            self._open[caller.tenant] += 1
            try:
                guard = partial(self._until_signed_out, identify)
                await serve(stream, received, max_body=MAX_MESSAGE_BYTES, guard=guard)
            finally:
                self._open[caller.tenant] -= 1

        return Handover(counted, authenticated=True)

    async def _identify(self, token: str | None, cookie: str | None) -> Identity | CompassError:
        try:
            if cookie:
                who = await self._server.sign_ins.identify(cookie)
            else:
                who = await self._endpoints.identify(token)
        except CompassError:
            return CompassError(Code.UNAVAILABLE, "the server cannot reach its database")
        if who is not None and who.runner_id is None:
            return who
        fix = "make one with `compass-runner token create --client`"
        return HttpError(401, Code.PERMISSION_DENIED, f"this needs a valid client token; {fix}")

    async def _until_signed_out(
        self, identify: Callable[[], Awaitable[Identity | CompassError]]
    ) -> None:
        """Return once the token or the cookie has ended. A short request is left to finish."""
        await trio.sleep(1)
        with self._changes.watch("tokens") as watch:
            while not isinstance(await identify(), HttpError):
                await watch.wait(_RECHECK_SECONDS)

    async def _answer(
        self, call: Call, path: str, scope: AsgiScope, receive: Receive, send: Send
    ) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope = {**scope, "path": path, "call": call}
        request = Request(scope)
        is_change = request.method not in ("GET", "HEAD")
        if is_change and not path.startswith("/v1/") and "x-compass" not in request.headers:
            why = "only this server's own page can change anything here, and it needs JavaScript"
            refusal = await _refuse(request, CompassError(Code.PERMISSION_DENIED, why))
            await refusal(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)


async def _refuse(request: Request, error: Exception) -> Response:
    """Answer any exception. Hypercorn logs one that points to a bug."""
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        code, message = {
            404: (Code.NOT_FOUND, "there is nothing at this address"),
            405: (Code.INVALID_ARGUMENT, f"this address takes only {headers.get('Allow')}"),
        }.get(error.status_code, (Code.INVALID_ARGUMENT, error.detail))
        error = HttpError(error.status_code, code, message)
    elif not isinstance(error, CompassError):
        error = CompassError(Code.INTERNAL, "the server failed; its log has the cause")
    status = status_of(error)
    is_for_script = request.scope["path"].startswith("/v1/") or "x-compass" in request.headers
    if is_for_script or streams.is_wanted(request):
        response = api.error_response(error, status)
    else:
        response = await pages.error_page(request, error, status)
    response.headers.update(headers)
    if status == 401:
        response.headers["WWW-Authenticate"] = CHALLENGE.decode()
    return response
