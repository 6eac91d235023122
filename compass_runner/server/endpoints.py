"""The paths on the server's port, and the kind of token that each needs."""

from functools import partial

from ..link.listen import HttpRequest, HttpResponse, Upgrade
from ..protocol.errors import CompassError
from ..protocol.frames import CLIENT_PATH, RUNNER_PATH
from ..protocol.tokens import new_token
from ..store import tokens
from ..store.tokens import Identity
from .metrics import CONTENT_TYPE
from .server import Server


class Endpoints:
    """Routes HTTP requests by the end of the path, so a proxy may keep or strip its prefix."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._invited: dict[str, Identity] = {}

    def invite(self, identity: Identity) -> str:
        """Return a token that is valid only in this process, so that a kill leaves none behind."""
        token = new_token(identity.runner_id)
        self._invited[tokens.digest(token)] = identity
        return token

    async def route(self, request: HttpRequest) -> HttpResponse | Upgrade:
        """Return the response to a request, or the handler for its websocket."""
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
        identity = await self._identify(request.token)
        if identity is None or for_runner != (identity.runner_id is not None):
            kind, flag = ("runner", "--runner ID") if for_runner else ("client", "--client")
            fix = f"make one with `compass-runner token create {flag}`"
            return HttpResponse(401, f"this endpoint needs a valid {kind} token; {fix}\n".encode())
        if request.path.endswith("/metrics"):
            return HttpResponse(200, await self._server.api.metrics_page(identity), CONTENT_TYPE)
        links = self._server.links
        return Upgrade(partial(links.serve_runner if for_runner else links.serve_client, identity))

    async def _identify(self, token: str | None) -> Identity | None:
        if not token:
            return None
        invited = self._invited.get(tokens.digest(token))
        return invited or await self._server.api.identify(token)
