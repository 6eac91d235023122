"""The events that people are notified of, and the JSON that `--notify` and `--webhook` send."""

import json

import attrs

from .plans import PlanEvent, PlanInfo
from .text import without_credentials

ENDED = "plan.ended"
KINDS = ("step.needs_approval", "step.needs_answer", "step.paused", ENDED)


def notification(plan: PlanInfo, event: PlanEvent) -> bytes:
    """Return one line of JSON. Its `id` is the same each time that the event is sent."""
    repository = plan.repository and without_credentials(plan.repository)
    fields = {
        "version": 1,
        "id": f"{plan.plan_id}:{event.seq}",
        **{name: getattr(event, name) for name in ("kind", "step", "message", "seq", "time")},
        "text": _sentence(plan, event),
        "plan": attrs.asdict(attrs.evolve(plan, repository=repository)),
    }
    return f"{json.dumps(fields)}\n".encode()


def _sentence(plan: PlanInfo, event: PlanEvent) -> str:
    message = " ".join((event.message or "").split())
    if event.kind == ENDED:
        # A plan that has been continued since has another reason, or none.
        is_latest = plan.reason and event.seq >= plan.first_event and message not in plan.reason
        what = f"{message} ({' '.join(str(plan.reason).split())})" if is_latest else message
    elif event.kind == "step.paused":
        what = f"step {event.step} has paused: {message}"
    else:
        what = f"step {event.step} {message.removeprefix('it ')}"
    return f"Plan {plan.name} ({plan.plan_id}): {what}"
