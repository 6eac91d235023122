"""What a supervisor gives to a worker, and what it gets back."""

import enum
from collections.abc import Awaitable, Callable
from typing import Protocol

from attrs import frozen

from ..protocol.plans import PlanOptions, StepResult
from ..protocol.steps import PlanStep
from ..store.tokens import Identity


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
    # How the last attempt failed, if it did.
    failure: StepResult | None
    # Whether another worker has had this claim, so that some of the work may be done.
    inherited: bool
    # Where its container was placed, unless that was before this worker had the claim.
    runner_id: str | None = None
    # The verdict that an earlier worker stored, if it got that far.
    verdict: Verdict | None = None

    @property
    def container(self) -> str:
        """The name of the attempt's container."""
        return f"step-{self.token[:16]}"


class Work(Protocol):
    """One attempt at a step."""

    async def perform(self) -> Verdict:
        """Do the step and verify it. If this is cancelled, the agent may still be running."""

    async def clean_up(
        self, verdict: Verdict, record: Callable[[Verdict], Awaitable[None]]
    ) -> Verdict:
        """Return the completed verdict, but only once the agent is confirmed stopped.

        `record` stores a verdict, or cancels its caller if the claim has been taken over.
        """
