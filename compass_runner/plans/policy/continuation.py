"""`--continue`: which old step each step of an edited plan is, and what it keeps of the old run."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ...protocol.errors import Code, CompassError
from ...protocol.plans import PlanOptions, ReadContinuation, StepResult, SubmitPlan
from ...protocol.steps import PlanStep
from ..stages import Phase, Stage
from ..states import HALT, STEP, Halt, HaltChange, StepChange, StepState
from .rounds import with_turn

# The title of a section begins with its number, as "Task 2: Parse it" does.
_HEADING_NUMBER = re.compile(r"^\W*(?:\w+ )?\d[\d.]*[a-z]?[:.)]\W*(?=\w)")
# These parts of a result cover all of a step's attempts, and so outlast a run.
_TOTALS = ("usage", "currency", "earlier")
_CHECK_OR_FENCE = re.compile(r"[\W_]{0,12}check[*_` ]{0,4}:|```|~~~", re.IGNORECASE)


@frozen(kw_only=True)
class StepRecord:
    """What a step can take with it from one run of its plan to the next."""

    state: StepState = StepState.WAITING
    # Names the step's work on the branch. With None, the step needs a new key.
    key: str | None = None
    # See `schema.steps`. It goes with the key.
    since: str | None = None
    attempts: int = 0
    session_id: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    # The result in its stored form, which is only copied.
    result: Mapping[str, object] | None = None
    # The stored stage with which its next attempt begins.
    opening: Mapping[str, object] | None = None
    # This is false if its start has been approved, and that approval still holds.
    gated: bool | None = None
    agent: str | None = None

    @property
    def finished(self) -> bool:
        """Whether its work was done. A step that is done with no result was only ticked."""
        return self.state == StepState.DONE and self.result is not None


def continued_options(
    name: str, old: PlanOptions, new: PlanOptions, branch: str | None = None
) -> PlanOptions:
    """Return the new options, but with the old run's branch and starting commit.

    `branch` is the one that the old run has reserved. Raises `INVALID_ARGUMENT` if that run worked
    in another place, or if the new options ask for another base or branch.
    """
    was, now = old.workspace, new.workspace
    if (was.repository, was.in_place) != (now.repository, now.in_place):
        where = "in place" if was.in_place else was.repository or "in empty workspaces"
        raise CompassError(
            Code.INVALID_ARGUMENT, f"{name} ran elsewhere ({where}); continue it there"
        )
    if (now.base and now.base != was.base) or (now.exact and now.branch != (branch or was.branch)):
        if branch is None:  # Nothing has begun, perhaps because of a mistake in these.
            return new
        raise CompassError(
            Code.INVALID_ARGUMENT,
            f"{name} goes on from where it is, on {branch}; leave out --base and --branch, or"
            " start over without --continue",
        )
    return evolve(new, workspace=evolve(was, copy=now.copy))


def check_dialect(asked: SubmitPlan | ReadContinuation, old: str, new: str) -> None:
    """Raise `INVALID_ARGUMENT` if a plan is now read in another dialect, and nobody asked for that.

    One new field can cause it. The steps would be others, and finished work would be done again.
    """
    old = "compass" if old == "auto" else old  # A plan from before dialects has none stored.
    if asked.options.dialect == "auto" and old != new:
        raise CompassError(
            Code.INVALID_ARGUMENT,
            f"{asked.name} was read as {old}, and now it is read as {new}; pass --dialect {old} to"
            f" go on as before, or --dialect {new}",
        )


def match_steps(new: Sequence[PlanStep], old: Sequence[PlanStep]) -> dict[str, int]:
    """Map the id of each new step that the old plan had too, to its index in `old`.

    It is the same step if it has the id that the plan gave it, or else the same text, or else a
    title that only it has. A generated id proves nothing, since a new step may have taken it. Old
    steps with the same text are told apart by a neighbour if they can be, and otherwise by order.
    Another tool's number comes last, since adding a task often renumbers those after it.
    """
    repeated = {text for text, count in Counter(step.text for step in old).items() if count > 1}
    left = dict(enumerate(_traits(old, repeated)))
    unmatched = dict(zip((step.id for step in new), _traits(new, repeated), strict=True))
    found: dict[str, int] = {}
    for trait in ("id", "previous", "next", "text", "title", "number"):
        alike: dict[object, list[int]] = {}
        for at, traits in left.items():
            if traits[trait] is not None:
                alike.setdefault(traits[trait], []).append(at)
        rivals = Counter(traits[trait] for traits in unmatched.values())
        for name, traits in list(unmatched.items()):
            places = alike.get(value := traits[trait])
            if places and (trait == "text" or len(places) == rivals[value] == 1):
                found[name] = at = places.pop(0)
                del left[at], unmatched[name]
    return found


def _traits(plan: Sequence[PlanStep], repeated: Container[str]) -> Iterator[dict[str, object]]:
    def pair(step: PlanStep, neighbour: PlanStep | None) -> tuple[str, str] | None:
        return (step.text, neighbour.text) if neighbour and step.text in repeated else None

    for previous, step, following in zip([None, *plan], plan, [*plan[1:], None], strict=False):
        yield {
            "id": step.id if step.named else None,
            "previous": pair(step, previous),
            "next": pair(step, following),
            "text": step.text,
            "title": _HEADING_NUMBER.sub("", step.title) if step.numbered else step.title,
            "number": step.id if step.numbered else None,
        }


def as_it_ran(new: PlanStep, old: PlanStep, result: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the `text` and `check` that a finished step ran with, where `new` has others.

    Its stored result keeps this under `ran`, until the step is sent back.
    """
    ran = {"text": old.text, "check": old.check, **result.get("ran", {})}
    return {name: value for name, value in ran.items() if value != getattr(new, name)}


def edit_is_ignored(ran: Container[str], *, ticked: bool) -> bool:
    """Return whether to say that a step was edited after it finished. `ran` is from `as_it_ran`."""
    return "text" in ran and not ticked


def resumes(record: StepRecord, old_scope: str, new_scope: str) -> bool:
    """Return whether an old step's attempt goes on. Another scope cannot reach its container."""
    return record.state == StepState.RUNNING and old_scope == new_scope


def resumed_halt(new: PlanStep, old: PlanStep, halt: Halt | None) -> Halt | None:
    """Return the halt of an attempt that is resumed.

    It must stop if more than its check has changed, or if it was being stopped already.
    """
    changed = _task(new) != _task(old) or new.ticked
    return HALT.after(halt, HaltChange.EDIT if changed else HaltChange.CONTINUE)


def first_record(
    step: PlanStep | None, old: StepRecord | None, *, blocked: bool, resumed: bool
) -> StepRecord:
    """Return the record with which a step begins a run. `step` is None for a join.

    `old` is its record from the run before, if any. `blocked` says that it depends on something.
    """
    old = old or StepRecord()
    if resumed or old.finished:
        return old
    state = STEP.after(old.state, StepChange.RESET)
    if step is None or step.ticked:
        return StepRecord(state=STEP.after(state, StepChange.TICK))
    if not blocked:
        state = STEP.after(state, StepChange.UNBLOCK)
    # A step whose state is as it was, such as one that was paused, still shows its last attempt.
    if state == old.state:
        return evolve(old, attempts=0)
    totals = {name: value for name in _TOTALS if (value := (old.result or {}).get(name))}
    result = {"ok": False, **totals} if totals else None
    return StepRecord(
        state=state,
        key=old.key,
        since=old.since,
        result=result,
        opening=old.opening,
        gated=old.gated,
        session_id=old.session_id if old.opening else None,
    )


def keeps_approval(new: PlanStep, old: PlanStep, record: StepRecord) -> bool:
    """Return whether a start that was approved, and has not ended, needs no second approval."""
    is_under_way = record.state in (StepState.READY, StepState.RUNNING)
    return is_under_way and new.text == old.text and old.approve == "start" and not record.gated


def continued_opening(
    new: PlanStep,
    old: PlanStep,
    opening: Stage,
    result: StepResult | None,
    *,
    in_place: bool,
    has_new_notes: bool,
) -> Stage:
    """Return how a step's first attempt begins, given how it would have without the edits.

    `has_new_notes` says that the plan's notes, which are in every agent's prompt, have changed.
    """
    if result is not None and opening == Stage():  # A release before schema 0005 has stored this.
        opening = Stage(kept_branch=result.kept_branch)
    if (_task(new), new.agent) != (_task(old), old.agent):
        return evolve(with_turn(opening), resumes=False)
    if has_new_notes and new.agent != "shell":
        return with_turn(opening)
    # Artifacts are not on the kept branch, so only the turn can make them again.
    has_work = in_place or (opening.kept_branch is not None and not new.artifacts)
    if new.check != old.check and has_work and opening.only_check_failed:
        return evolve(opening, phase=Phase.RESTORE, resumes=True)
    return opening


def _task(step: PlanStep) -> tuple[str | None, list[str]]:
    """Return a step's command, and the lines of its text but for those of its check."""
    of_check = {line.strip() for line in (step.check or "").splitlines()}
    lines = (line.strip() for line in step.text.splitlines())
    return step.run, [x for x in lines if x and x not in of_check and not _CHECK_OR_FENCE.match(x)]
