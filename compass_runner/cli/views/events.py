"""Describes a plan's events at a terminal, with the commands that answer them."""

from ...display.events import in_words
from ...protocol.plans import PlanEvent
from .hints import Hints

# People must see these events, whatever else a view shows.
NOTICES = (
    "plan.notice",
    "plan.spend_refused",
    "step.needs_answer",
    "step.needs_approval",
    "step.waiting",
    "worker.dispatch_error",
)


def describe(event: PlanEvent, hints: Hints) -> str:
    """Return an event as a labelled line, with what to type if it needs a person. No newline."""
    label = f"[{event.step}] " if event.step else ""
    if event.kind == "step.paused":  # The summary gives the reason, once for all steps.
        return f"{label}paused; the plan stops once its running steps have ended"
    if event.kind.startswith("step.needs_") and event.step:
        how = how_to_decide(
            event.step, event.kind.removeprefix("step.needs_"), event.message, hints
        )
        return f"{label}{in_words(event)}; {how}"
    return label + in_words(event)


def how_to_decide(step: str, waits_for: str | None, why: str | None, hints: Hints) -> str:
    """Return what to type for a step that waits for a person. `why` is its wait's message."""
    if waits_for == "answer":
        return f"answer it with: {hints.plan('answer', step, 'TEXT')}"
    first = f"read it with `plan diff {step}`, then " if (why or "").endswith("to land") else ""
    return f"{first}approve (or reject) it with: {hints.plan('approve', step)}"
