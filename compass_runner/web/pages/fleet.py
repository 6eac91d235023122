"""The views of runners and sessions."""

from starlette.requests import Request

from ...protocol import api
from ...protocol.errors import Code, CompassError
from ...protocol.fields import Id
from ...protocol.limits import KiB
from ...protocol.plans import STEP_CONTAINER
from ...store.plans import WORK
from ..api.decoding import count_in
from ..calls import call_of
from . import conversation
from .view import Context, Loaded, View, path_value, query_value

_ENDED = ("STOPPED", "ERRORED")
_ENDED_SESSIONS = 50
_LIVE_SESSIONS = 200
_PAGE_SIZE = 128 * KiB


async def _runners(request: Request) -> Loaded:
    call = call_of(request)
    listed = await call.api.list_runners(call.who, with_local=True)
    return Loaded({"runners": listed.runners}, ("runners", WORK))


async def _runner(request: Request) -> Loaded:
    call, runner_id = call_of(request), path_value(request, "runner_id")
    context: Context = {"runner_id": runner_id, "activity": None}
    try:
        context["activity"] = await call.api.inspect_runner(call.who, runner_id)
    except CompassError as error:
        if error.code == Code.NOT_FOUND:
            raise
        context["no_activity"] = error.message
    listed = await call.api.list_runners(call.who, with_local=True)
    context["runner"] = next((r for r in listed.runners if r.runner_id == runner_id), None)
    return Loaded(context, topics=None)


async def _sessions(request: Request) -> Loaded:
    call, before = call_of(request), query_value(request, "before")
    listed = await call.api.list_sessions(call.who, api.ListSessions(None, _ENDED_SESSIONS, before))
    newest = listed.statuses[::-1]
    ended = [each for each in newest if each.state in _ENDED]
    live = [each for each in newest if each.state not in _ENDED]
    context = {
        "sessions": [*live[:_LIVE_SESSIONS], *ended],
        "hidden": max(len(live) - _LIVE_SESSIONS, 0),
        "older": listed.next,
        "is_first": before is None,
    }
    return Loaded(context)


async def _session(request: Request) -> Loaded:
    call, session_id = call_of(request), path_value(request, "session_id")
    turn, query = query_value(request, "turn", Id), request.query_params
    [session] = (await call.api.list_sessions(call.who, api.ListSessions(session_id))).statuses
    where = count_in(query, "after"), count_in(query, "before")
    excerpt = await call.api.read_excerpt(
        call.who, api.ReadExcerpt(session_id, _PAGE_SIZE, turn, *where)
    )
    context = {
        "session": session,
        "is_a_steps": session.container_name.startswith(STEP_CONTAINER),
        "turn": turn,
        "part": conversation.arrange(excerpt, turn),
    }
    return Loaded(context, (f"session:{session_id}",))


VIEWS = (
    View("/runners", "runners.html", _runners),
    View("/runners/{runner_id}", "runner.html", _runner),
    View("/sessions", "sessions.html", _sessions),
    View("/sessions/{session_id}", "session.html", _session),
)
