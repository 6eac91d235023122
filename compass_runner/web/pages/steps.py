"""The views of one step, and steering it."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...display import events, facts
from ...protocol import api, codec, commands, overview
from ...protocol.errors import Code, CompassError
from ...protocol.limits import KiB
from ...protocol.plans import PlanEvent
from ...store import peers
from ..api import decoding
from ..calls import Call, call_of
from . import conversation
from .plans import load_diff
from .view import Loaded, View, path_value

# So many of an attempt's last turns and checks are shown. Earlier ones are only linked.
_TURNS_SHOWN = 4
_TURN_SIZE = 64 * KiB


async def _history(request: Request) -> overview.StepHistory:
    call, ids = call_of(request), (path_value(request, name) for name in ("plan_id", "step"))
    return await call.api.read_overview(call.who, overview.ReadStep(*ids))


def _is_in_a_turn(found: overview.StepHistory) -> bool:
    """Return whether the step's agent is working now, so that a prompt would steer it."""
    own = (e.kind for e in reversed(found.events) if e.kind != "step.steered" and not e.peer)
    last = next(own, None)
    is_working = found.step.state == "running" and last == "step.working"
    return is_working and found.plan.state == "running" and found.step.agent != "shell"


async def _heading(request: Request) -> Loaded:
    found = await _history(request)
    step, result = found.step, found.step.result
    asked = (event.seq for event in found.events if event.kind.startswith("step.needs_"))
    last_asked = max(asked, default=None)
    waits_to_land = step.state == "running" and step.waits_for == "approval"
    has_work = result is not None and (waits_to_land or step.state in ("done", "failed"))
    can_revise = has_work and step.agent != "shell"
    kept = result.kept_branch if result else None
    context = {
        "found": found,
        "plan": found.plan,
        "step": step,
        "can_steer": _is_in_a_turn(found),
        "can_revise": can_revise,
        "last_asked": last_asked,
        # When this changes, so may the diff, and the browser loads it again.
        "diff_version": f"{len(facts.landings(result))} {last_asked} {kept} {can_revise}",
    }
    return Loaded(context, (f"plan:{found.plan.plan_id}",))


async def _activity(request: Request) -> Loaded:
    loaded = await _heading(request)
    attempts: dict[int, list[PlanEvent]] = {}
    for attempt, event in events.by_attempt(loaded.context["found"].events):
        attempts.setdefault(max(attempt, 1), []).append(event)
    chosen = decoding.count_in(request.query_params, "attempt") or max(attempts, default=1)
    turns = [event for event in attempts.get(chosen, ()) if events.names_a_turn(event)]
    parts = await _read_turns(call_of(request), turns[-_TURNS_SHOWN:])
    context = loaded.context | {"attempts": attempts, "chosen": chosen, "parts": parts}
    sessions = [f"session:{event.session_id}" for event in turns[-1:]]
    step = loaded.context["step"]
    if live := [each.session_id for each in step.peers if each.state != "ended"]:
        sessions += [peers.topic(step.session_id), *(f"end:{each}" for each in live)]
    return Loaded(context, (*(loaded.topics or ()), *sessions))


async def _read_turns(
    call: Call, turns: Sequence[PlanEvent]
) -> dict[int, conversation.Part | None]:
    """Return the end of each turn by its event's number, or None if it has been pruned."""
    parts: dict[int, conversation.Part | None] = {}
    for event in turns:
        asked = api.ReadExcerpt(str(event.session_id), _TURN_SIZE, event.turn_id)
        try:
            excerpt = await call.api.read_excerpt(call.who, asked)
            parts[event.seq] = conversation.arrange(excerpt, event.turn_id)
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
            parts[event.seq] = None
    return parts


async def steer(request: Request) -> Response:
    """Queue a prompt. Once the turn has ended, nothing that one does would land, so refuse it."""
    call, found = call_of(request), await _history(request)
    if not _is_in_a_turn(found):
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"the turn of {found.step.id} has ended; send this as a revision once the step has",
        )
    given = await decoding.json_object(request) | {"session_id": found.step.session_id}
    prompt = codec.structure(given, commands.Prompt, "form")
    await call.api.prompt(call.who, prompt, decoding.request_id(request))
    return JSONResponse({})


VIEWS = (
    View("/plans/{plan_id}/steps/{step}", "step_activity.html", _activity),
    View("/plans/{plan_id}/steps/{step}/changes", "step_changes.html", _heading, load_diff),
)
