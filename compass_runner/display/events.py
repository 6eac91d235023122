"""Puts a plan's events into words."""

from ..protocol.plans import PlanEvent

# These events name a turn, whose output can be read.
TURNS = ("step.working", "step.checking")
_WORDS = {
    "plan.cancelling": "plan cancelled",
    "plan.spend_refused": "not started",
    "step.killing": "killed",
    "step.redone": "sent back to run again",
    "step.revised": "sent back with feedback",
    "worker.dispatch_error": "could not be run",
}


def in_words(event: PlanEvent) -> str:
    """Return what happened and who did it, on one line and without the step's id."""
    what = event.kind.removeprefix("step.").replace(".", " ").replace("_", " ")
    message = " ".join((event.message or "").split())
    # "Approved by default" would mean something else.
    by = {None: "", "default": " by the default account"}.get(event.by, f" by {event.by}")
    match event.kind:
        case "plan.notice":
            return message
        case "step.approved":
            return f"approved {message}{by}"
        case "step.needs_approval":
            return message.removeprefix("it ")
        case "step.renamed":
            return f"renamed from {message}"
        case "step.set_up":  # Its message is the set-up's output.
            return what
    what = _WORDS.get(event.kind, what) + by
    return f"{what}: {message}" if message else what
