"""Puts a plan's events into words, and a step's into attempts."""

from collections.abc import Iterable, Iterator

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


def by_account(account: str) -> str:
    """Say who has acted. "Approved by default" would mean something else."""
    return "by the default account" if account == "default" else f"by {account}"


def in_words(event: PlanEvent) -> str:
    """Return what happened and who did it, on one line and without the step's id."""
    what = event.kind.removeprefix("step.").replace(".", " ").replace("_", " ")
    message = " ".join((event.message or "").split())
    by = f" {by_account(event.by)}" if event.by else ""
    match event.kind:
        case "plan.notice":
            return message
        case "step.approved":
            return f"approved {message}{by}"
        case "peer.spawned" | "peer.working" | "peer.ended":
            what = f"peer {event.peer} {event.kind.removeprefix('peer.')}"
            return f"{what}: {message}" if message else what
        case "step.needs_approval" | "step.needs_answer":
            return message.removeprefix("it ")
        case "step.renamed":
            return f"renamed from {message}"
        case "step.set_up":  # Its message is the set-up's output.
            return what
    what = _WORDS.get(event.kind, what) + by
    return f"{what}: {message}" if message else what


def names_a_turn(event: PlanEvent) -> bool:
    return event.kind in TURNS and bool(event.session_id and event.turn_id)


def by_attempt(events: Iterable[PlanEvent]) -> Iterator[tuple[int, PlanEvent]]:
    """Yield one step's events, each with its attempt's number, which is 0 before the first.

    A turn is named again when another worker takes it over. Only the first such event is given.
    """
    attempt, retrying = 0, False
    turns: set[tuple[str | None, str | None]] = set()
    for event in events:
        # A repair is a new attempt in the same container, so it is resumed and not started.
        if event.kind == "step.started" or (event.kind == "step.resumed" and retrying):
            attempt, retrying = attempt + 1, False
        retrying = retrying or event.kind == "step.retrying"
        if event.turn_id:
            if (turn := (event.session_id, event.turn_id)) in turns:
                continue
            turns.add(turn)
        yield attempt, event
