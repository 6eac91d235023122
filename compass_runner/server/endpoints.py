"""The paths on the server's port, and the kind of token that each needs."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from ..link.listen import Answer, HttpRequest, HttpResponse, Upgrade
from ..protocol.errors import CompassError
from ..protocol.frames import CLIENT_PATH, RUNNER_PATH
from ..protocol.tokens import new_token
from ..store import tokens
from ..store.tokens import Identity
from .metrics import CONTENT_TYPE
from .server import Server

# What comes before such a path is a proxy's prefix, which may hold "/v1/" or "/ui/" too.
_WEB_PATH = re.compile(
    r"/(?:v1/(?:approvals|config|containers|continuations|openapi\.json|plans|previews|prune"
    r"|runners|secrets|sessions|sign-in-codes)"
    r"|ui/(?:new|plans|preview|runners|sessions|sign-in|sign-out|static))(?:/.*)?$"
)
# These have no route of their own, but the web package can say so in JSON or HTML, or redirect.
_OTHER_WEB_PATH = re.compile(r".*(/v1/.*|/ui/.*|/ui|(?<!/ui)/)")
_OWN_PATHS = (RUNNER_PATH, CLIENT_PATH, "/metrics", "/healthz")

# Answers a request for the HTTP API or the page, given its path without the prefix.
WebRoute = Callable[["Endpoints", HttpRequest, str], Awaitable[Answer]]


def web_path(path: str) -> str | None:
    """Return a path of the HTTP API or the page without its prefix, and `None` for any other.

    So `/team/v1/plans` gives `/v1/plans`, and `/team/` gives `/`. `/team/metrics` gives `None`,
    though a path such as `/ui/plans/p-1/steps/metrics` is the page's.
    """
    if known := _WEB_PATH.search(path):
        return known[0]
    other = None if path.endswith(_OWN_PATHS) else _OTHER_WEB_PATH.fullmatch(path)
    return other[1] if other else None


class Endpoints:
    """Routes HTTP requests by the end of the path, so a proxy may keep or strip its prefix."""

    def __init__(self, server: Server, web: WebRoute | None = None) -> None:
        self._server = server
        self._web = web
        self._invited: dict[str, Identity] = {}

    def invite(self, identity: Identity) -> str:
        """Return a token that is valid only in this process, so that a kill leaves none behind."""
        token = new_token(identity.runner_id)
        self._invited[tokens.digest(token)] = identity
        return token

    async def route(self, request: HttpRequest) -> Answer:
        """Return the response to a request, or the handler for its websocket or its page."""
        if self._web is not None and (path := web_path(request.path)):
            return await self._web(self, request, path)
        if request.method not in ("GET", "HEAD"):
            return HttpResponse(405, b"only GET is served\n")
        if request.path.endswith("/healthz"):
            return HttpResponse(200, b"ok\n")
        if not request.path.endswith((RUNNER_PATH, CLIENT_PATH, "/metrics")):
            return HttpResponse(404, b"not found\n")
        try:
            return await self._guarded(request)
        except CompassError:  # A 401 would make a runner give up for good.
            return HttpResponse(503, b"the server cannot reach its database\n")

    async def _guarded(self, request: HttpRequest) -> HttpResponse | Upgrade:
        for_runner = request.path.endswith(RUNNER_PATH)
        identity = await self.identify(request.token)
        if identity is None or for_runner != (identity.runner_id is not None):
            kind, flag = ("runner", "--runner ID") if for_runner else ("client", "--client")
            fix = f"make one with `compass-runner token create {flag}`"
            return HttpResponse(401, f"this endpoint needs a valid {kind} token; {fix}\n".encode())
        if request.path.endswith("/metrics"):
            return HttpResponse(200, await self._server.api.metrics_page(identity), CONTENT_TYPE)
        links = self._server.links
        return Upgrade(partial(links.serve_runner if for_runner else links.serve_client, identity))

    async def identify(self, token: str | None) -> Identity | None:
        """Return whose token this is, or `None` if it is missing, unknown or revoked."""
        if not token:
            return None
        invited = self._invited.get(tokens.digest(token))
        return invited or await self._server.api.identify(token)
