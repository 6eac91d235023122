"""The form for a new plan, and its preview."""

import re
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...plans import identity, parser
from ...protocol import codec, overview, plans
from ...protocol.errors import Code, CompassError
from ...protocol.steps import Plan
from ..api import decoding
from ..calls import call_of
from . import graph
from .templating import render
from .view import Context

_WORKSPACE = ("repository", "base", "branch")


async def choices(request: Request) -> Context:
    """Return what the form offers."""
    call = call_of(request)
    runners = (await call.api.list_runners(call.who)).runners
    connected = [each for each in runners if each.state == "connected"]
    agents = {agent for each in connected for agent in each.agents or ()} - {"shell"}
    return {"agents": sorted(agents), "has_runner": bool(connected), "dialects": plans.DIALECTS}


async def preview(request: Request) -> Response:
    call, asked = call_of(request), await _read_form(request)
    plan = await call.api.read_overview(
        call.who,
        overview.PreviewPlan(name=asked.name, markdown=asked.markdown or "", options=asked.options),
    )
    context = await call.in_thread(_describe, plan)
    html = await render(call, "preview.html", context | {"workspace": asked.options.workspace})
    return JSONResponse({"html": html})


async def submit(request: Request) -> Response:
    call, asked = call_of(request), await _read_form(request)
    who = call.who
    if call.scope.is_local:
        raise CompassError(
            Code.FAILED_PRECONDITION, "only the page of `compass-runner serve` takes new plans"
        )
    info = await call.api.submit_plan(who, asked, decoding.request_id(request))
    return JSONResponse({"go": f"plans/{info.plan_id}"})


async def _read_form(request: Request) -> plans.SubmitPlan:
    """Read the flat form. Every field but the plan's name, text and workspace is an option."""
    options = await decoding.json_object(request)
    name, markdown = options.pop("name", "plan.md"), options.pop("markdown", "")
    workspace = {key: options.pop(key) for key in _WORKSPACE if key in options}
    if workspace and "repository" not in workspace:
        raise CompassError(Code.INVALID_ARGUMENT, "a base or a branch needs a repository")
    if workspace:
        named_after_it = identity.branch_for_plan(PurePath(codec.structure(name, str, "name")))
        workspace = {"branch": named_after_it, "exact": "branch" in workspace} | workspace
    given = {"name": name, "markdown": markdown, "options": options | {"workspace": workspace}}
    try:
        return codec.structure(given, plans.SubmitPlan, "plan")
    except CompassError as error:  # The form has no nesting, so name only the field.
        raise CompassError(
            error.code, re.sub(r"^plan(\.options|\.workspace)*(\.|: )", "", error.message)
        ) from None


def _describe(plan: Plan) -> Context:
    """Return the preview's context, with only the first steps. This is slow for a long plan."""
    shown = plan.steps[: overview.PAGE_STEPS]
    after = {step.id: () if step.ticked else step.after for step in shown}
    is_whole = len(shown) == len(plan.steps)
    return {
        "plan": plan,
        "shown": shown,
        "waves": len(parser.waves(plan)),
        "waits_for": parser.waits_for(plan),
        "unchecked": sum(not (step.ticked or step.check) for step in plan.steps),
        "graph": graph.lay_out(list(after), after | plan.joins) if is_whole else None,
    }
