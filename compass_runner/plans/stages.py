"""`waiting-is-free`: how far an attempt has got, in the form that is stored while it waits.

An attempt is a series of *rounds* in one container. A round has at most one turn of ours, and then
merges, checks and lands. If it cannot go on, its worker returns a `Suspension` and ends. The claim
is then *parked*: it keeps its container and its `Stage`, but has no slot, no worker and no running
process. Once the wait is over and a slot is free, a new worker goes on from that stage. So a wait
needs nothing that is in memory, and survives a restart. For example:

    round 0   the provider refuses the turn        parked until the time that it gave
    round 1   the turn ends, and its check fails   parked until a slot is free
    round 2   the agent repairs its work           parked until a person approves, and then it lands
"""

import enum
from typing import Any

from attrs import frozen

from ..protocol import codec
from ..protocol.plans import Question, StepResult

TO_START, TO_LAND = "it needs approval to start", "it needs approval to land"


class Phase(enum.StrEnum):
    """Where a worker begins."""

    TURN = "turn"
    # An earlier attempt has done the work, which is to be brought back and checked.
    RESTORE = "restore"
    # The turn is over, and its usage has been counted.
    CHECK = "check"
    # The work has been merged and checked as well.
    LAND = "land"


class Wait(enum.StrEnum):
    """Why a step is not moving. A claim is parked for one of the first five."""

    APPROVAL = "approval"
    ANSWER = "answer"
    PROVIDER = "provider"
    BRANCH = "branch"
    SLOT = "slot"
    LOCK = "lock"
    RUNNER = "runner"


@frozen
class AnsweredQuestion:
    question: str
    text: str


@frozen(kw_only=True)
class Stage:
    """What the next worker of a claim is to do. A step stores one too, for its next attempt."""

    round: int = 0
    phase: Phase = Phase.TURN
    # Who takes the turn, if that is a fallback and not the step's own agent.
    fallback: str | None = None
    # Whether the step's session has a history, so that the turn resumes it.
    resumes: bool = False
    # The first round begins with the work that an earlier attempt has kept on this branch.
    kept_branch: str | None = None
    # How earlier work failed, and whether that work is in the workspace.
    failure: StepResult | None = None
    has_work: bool = False
    # Whether that work is all that was asked for, and has only failed its check.
    only_check_failed: bool = False
    # What people have asked to have changed, oldest first.
    feedback: tuple[str, ...] = ()
    # What its agent waits to have answered, and what it has been told so far, oldest first.
    question: Question | None = None
    answers: tuple[AnsweredQuestion, ...] = ()
    # Since when providers have refused its turns.
    refused_since: float | None = None
    # Whether a person has approved this very work for landing.
    approved: bool = False
    # How often in a row its branch has been unavailable.
    branch_tries: int = 0


@frozen(kw_only=True)
class Suspension:
    """Says that a round has ended and its attempt has not. Nothing runs in the container."""

    # With `SLOT`, the work has failed and goes back to the agent, which uses a retry.
    waits_for: Wait
    # Where the next worker begins.
    phase: Phase
    # The evidence of this round.
    result: StepResult
    # Why it waits, in words for the user.
    reason: str
    # The seconds that the provider has asked for, and whether the turn did any work before that.
    retry_after: float | None = None
    progressed: bool = False
    question: Question | None = None


def read_stage(stored: Any) -> Stage:
    return codec.structure(stored, Stage, "stage") if stored else Stage()


def stored_stage(stage: Stage) -> Any:
    return None if stage == Stage() else codec.unstructure(stage)
