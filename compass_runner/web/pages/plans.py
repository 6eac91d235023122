"""The views of plans."""

from starlette.requests import Request

from ...protocol import overview, plans
from ...protocol.errors import CompassError
from ...store.plans import WORK
from ..api.decoding import count_in
from ..calls import call_of
from . import graph, highlight, timeline
from .view import Context, Loaded, View, path_value, query_value

_PLANS = 25
_STOPPED = 10
_EVENTS = 200


async def _plans(request: Request) -> Loaded:
    call, before = call_of(request), query_value(request, "before")
    listed = await call.api.list_plans(call.who, plans.ListPlans(before=before, limit=_PLANS))
    context = {
        "listed": listed,
        "is_first": before is None,
        "waiting": await call.api.read_overview(call.who, overview.ListApprovals()),
        "stopped": {
            state: await call.api.list_plans(call.who, plans.ListPlans(state=state, limit=_STOPPED))
            for state in ("paused", "interrupted")
        },
    }
    return Loaded(context, (WORK,))


async def _overview(request: Request, *, with_steps: bool) -> Loaded:
    call, plan_id = call_of(request), path_value(request, "plan_id")
    first = count_in(request.query_params, "first") or 0
    asked = overview.ReadOverview(plan_id, first if with_steps else None)
    found = await call.api.read_overview(call.who, asked)
    context = {"found": found, "plan": found.plan, "first": first}
    return Loaded(context, (f"plan:{plan_id}",))


async def _graph(request: Request) -> Loaded:
    loaded = await _overview(request, with_steps=True)
    found = loaded.context["found"]
    loaded.context["graph"] = graph.lay_out([step.id for step in found.steps], found.after)
    return loaded


async def _timeline(request: Request) -> Loaded:
    loaded = await _overview(request, with_steps=True)
    found = loaded.context["found"]
    loaded.context["timeline"] = timeline.lay_out(found.plan, found.steps)
    return loaded


async def _events(request: Request) -> Loaded:
    call, loaded = call_of(request), await _overview(request, with_steps=False)
    found, after = loaded.context["found"], count_in(request.query_params, "after")
    after = max(found.last_event - _EVENTS, 0) if after is None else after
    page = await call.api.read_events(call.who, plans.ReadEvents(found.plan.plan_id, after))
    loaded.context.update(events=page.events[:_EVENTS], after=after, page=_EVENTS)
    return loaded


async def _changes(request: Request) -> Loaded:
    return await _overview(request, with_steps=False)


async def load_diff(request: Request) -> Context:
    """Load a page of the diff of the path's step or plan, or else why there is none."""
    call, first = call_of(request), count_in(request.query_params, "first") or 0
    step = path_value(request, "step") if "step" in request.path_params else None
    try:
        asked = overview.FindWork(path_value(request, "plan_id"), step, first)
        diff = await call.api.read_diff(call.who, asked)
    except CompassError as error:  # The rest of the page is still of use.
        return {"diff": None, "no_diff": error.message}
    return {
        "diff": diff,
        "first": first,
        "files": await call.in_thread(highlight.by_file, diff.lines),
    }


VIEWS = (
    View("/", "plans.html", _plans),
    View("/plans/{plan_id}", "plan_graph.html", _graph),
    View("/plans/{plan_id}/timeline", "plan_timeline.html", _timeline),
    View("/plans/{plan_id}/events", "plan_events.html", _events),
    View("/plans/{plan_id}/changes", "plan_changes.html", _changes, load_diff),
)
