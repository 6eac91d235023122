"""What a supervisor gives to a worker, and what it gets back."""

import enum
from typing import Protocol

from attrs import Factory, frozen

from ..agents.interface import MODEL_VARIABLE
from ..protocol.plans import STEP_CONTAINER, PlanOptions, StepResult
from ..protocol.steps import PlanStep
from ..store.removals import Removal
from ..store.runners import RunnerRecord
from ..store.tokens import Identity
from .policy import features
from .stages import Stage, Suspension


class Ending(enum.StrEnum):
    """How an attempt ended."""

    DONE = "done"
    # The step is tried again if it has retries left.
    FAILED = "failed"
    KILLED = "killed"
    CANCELLED = "cancelled"
    # The step was not at fault, so this costs no retry.
    INTERRUPTED = "interrupted"
    # The cause would fail every step, as a refused key does. The plan pauses.
    BLOCKED = "blocked"


@frozen
class Verdict:
    """How an attempt ended, with the evidence."""

    ending: Ending
    result: StepResult
    # The commits of finished steps whose work the result's commit is known to contain.
    contains: tuple[str, ...] = ()


@frozen
class Inputs:
    """The final message, or the end of the output, of each step that a step waits for, by id."""

    texts: dict[str, str] = Factory(dict)
    # This is false if a limit has left some out.
    complete: bool = True


@frozen(kw_only=True)
class Claim:
    """The right to make one attempt at a step, with all that a worker needs for it."""

    # The request id of the attempt's `start`. The names of its container and turn come from it.
    token: str
    session_id: str
    who: Identity
    plan_id: str
    options: PlanOptions
    context: str
    branch: str | None
    step: PlanStep
    # Names the step's work on the branch, so that landing twice lands once.
    key: str
    # The commits that the branch must hold, and one from before any attempt could use the key.
    holds: tuple[str, ...] = ()
    since: str | None = None
    stage: Stage = Factory(Stage)
    # What is stored of its earlier rounds and attempts, and how many of its retries they have used.
    result: StepResult | None = None
    failures: int = 0
    inputs: Inputs = Factory(Inputs)
    # Whether the artifacts of other steps are to be restored in its workspace.
    restores: bool = False
    # Whether another worker has had this claim, so that some of the work may be done.
    inherited: bool
    # The runner that its container was placed on, as it was when this worker got the claim.
    runner: RunnerRecord | None = None
    # Whether its session's row was written with the claim, for a `begin` that follows at once.
    has_session: bool = False
    # Whether its tenant had never had a secret by then.
    no_secrets: bool = False
    # The verdict that an earlier worker stored. See `schema.claims`.
    verdict: Verdict | None = None

    @property
    def container(self) -> str:
        """Return the name of the attempt's container."""
        return f"{STEP_CONTAINER}{self.token[:16]}"

    @property
    def request_id(self) -> str:
        """Return the id from which the id of this round's turn is made."""
        return f"{self.token}-{self.stage.round}" if self.stage.round else self.token

    @property
    def agent(self) -> str:
        """Who takes this round's turn."""
        return self.stage.fallback or str(self.step.agent)

    @property
    def features(self) -> tuple[str, ...]:
        """Return the features that its runner must have."""
        return features.required(self.step, self.options, restores=self.restores)

    @property
    def env(self) -> dict[str, str]:
        """Return the variables of its turn and its check."""
        model = None if self.stage.fallback else self.step.model  # Another agent would not know it.
        return self.options.env | self.step.env | ({MODEL_VARIABLE: model} if model else {})


class ContainerLost(Exception):
    """The container or its session went away while the step needed it."""

    ending = Ending.INTERRUPTED


class WorkEdited(Exception):
    """Someone has changed the work that waited for approval, so it is checked and shown anew."""

    ending = Ending.INTERRUPTED


class Blocked(Exception):
    """No step can work until the operator fixes something, such as a login or the set-up."""

    ending = Ending.BLOCKED


class SpendCapPassed(Blocked):
    """The plan has spent more than its cap, and a turn may still be running."""


class LimitExceeded(Exception):
    """A turn has passed a limit of its step, and may still be running."""

    ending = Ending.FAILED


class WorkFailed(Exception):
    """The work cannot land. If it is `repairable`, its agent could put that right in place."""

    def __init__(
        self, message: str, output: str = "", *, repairable: bool = False, in_check: bool = False
    ) -> None:
        self.result = StepResult(ok=False, message=message, output=output, check_failed=in_check)
        self.repairable = repairable


class StepWork(Protocol):
    """One worker's part of an attempt at a step."""

    async def perform(self) -> Verdict | Suspension:
        """Do one round of the step. If this is cancelled, the agent may still be running."""

    async def clean_up(self, verdict: Verdict) -> tuple[Verdict, Removal | None]:
        """Return the completed verdict, but only once the agent is confirmed stopped.

        Also return what is to be removed once that verdict has been stored.
        """
