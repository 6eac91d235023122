"""Serves each view as a whole page and as a stream, and the page's static files."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...protocol.errors import CompassError
from ...server.scope import NO_WORK
from ...store.changes import Changes
from ...store.tokens import Identity
from .. import streams
from ..api.handlers import routes_for
from ..api.table import DECISIONS
from ..calls import call_of
from . import fleet, plans, sign_in, steps, submitting
from .live import LiveViews
from .templating import render
from .view import Context, View

_REDIRECTS = {"/": "ui/", "/ui": "ui/", "/ui/plans": "./"}
_TYPES = {"page.css": "text/css", "icon.svg": "image/svg+xml"}
_TYPES |= dict.fromkeys(("page.js", "live.js", "forms.js", "review.js"), "text/javascript")
_STATIC = {name: (files("compass_runner.web") / "static" / name).read_bytes() for name in _TYPES}
# It is in the files' URLs, so a browser may keep them, and still gets those of an upgrade.
_STATIC_VERSION = hashlib.sha256(b"".join(sorted(_STATIC.values()))).hexdigest()[:10]


def routes(changes: Changes) -> list[Route]:
    """Return every route under `/ui`, and those that lead there."""
    live: dict[str, LiveViews] = defaultdict(partial(LiveViews, changes))  # By tenant.
    views = [*plans.VIEWS, *steps.VIEWS, *fleet.VIEWS]
    return [
        *(Route(path, _redirect) for path in _REDIRECTS),
        *(Route(f"/ui{view.path}", partial(_show, live, view)) for view in views),
        *routes_for(DECISIONS, "/ui"),
        Route("/ui/plans/{plan_id}/steps/{step}/steer", steps.steer, methods=["POST"]),
        Route("/ui/new", _new_plan),
        Route("/ui/preview", submitting.preview, methods=["POST"]),
        Route("/ui/plans", submitting.submit, methods=["POST"]),
        Route("/ui/sign-in", sign_in.sign_in, methods=["POST"]),
        Route("/ui/sign-out", sign_in.sign_out, methods=["POST"]),
        Route("/ui/static/{version}/{name}", _static),
    ]


async def error_page(request: Request, error: CompassError, status: int) -> Response:
    """Return the page for a refusal. Someone who has not signed in gets the form for that."""
    if status == 401:
        return await _page(request, "sign_in.html", {}, status)
    context = {"title": HTTPStatus(status).phrase, "message": error.message, "status": status}
    return await _page(request, "error.html", context, status)


def _common(request: Request) -> Context:
    """Links are relative to `root`, so they work under any prefix, even one that we never see."""
    call = call_of(request)
    return {
        "root": "../" * (request.scope["path"].count("/") - 2) or "./",
        "section": request.scope["path"].removeprefix("/ui/").partition("/")[0] or "plans",
        "runs_nothing": call.scope == NO_WORK,
        "takes_plans": not call.scope.is_local,
    }


async def _page(request: Request, template: str, context: Context, status: int = 200) -> Response:
    call = call_of(request)
    who = call.caller if isinstance(call.caller, Identity) else None
    frame = {"who": who, "static": _STATIC_VERSION}
    return HTMLResponse(await render(call, template, _common(request) | frame | context), status)


async def _show(live: dict[str, LiveViews], view: View, request: Request) -> Response:
    tenant = call_of(request).who.tenant
    if streams.is_wanted(request):
        return _Following(live[tenant], view, request)
    context = (await view.load(request)).context
    once = await view.load_once(request) if view.load_once else {}
    return await _page(request, view.template, context | once | {"is_live": True})


class _Following(Response):
    """Streams a view. Its head waits for the first load, so that a refusal has its status."""

    def __init__(self, live: LiveViews, view: View, request: Request) -> None:
        async def as_event(context: Context) -> bytes:
            context = _common(request) | context
            return streams.event(await render(call_of(request), view.template, context, "live"))

        key = request.scope["path"], request.scope["query_string"]
        self._follow = partial(live.follow, key, partial(view.load, request), as_event)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._follow() as follower:
            first = await follower.next_event()

            async def produce(emit: streams.Emit) -> None:
                await emit(first)
                with suppress(CompassError):  # The browser asks again, and then gets the refusal.
                    while True:
                        await emit(await follower.next_event())

            await streams.EventStream(produce)(scope, receive, send)


async def _new_plan(request: Request) -> Response:
    return await _page(request, "new_plan.html", await submitting.choices(request))


async def _redirect(request: Request) -> Response:
    return RedirectResponse(_REDIRECTS[request.scope["path"]])


async def _static(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _STATIC:
        raise HTTPException(404)
    kept = {"Cache-Control": "max-age=31536000, immutable"}
    return Response(_STATIC[name], 200, kept, _TYPES[name])
