"""`max-parallel`: which plan gets a free slot, for which step, and when a plan is over.

A slot goes to the plan that has the fewest running steps. Among equals it goes to the one that has
waited longest, as told by `served`, a number that is raised above all others whenever a plan gets a
slot. Within a plan, steps are taken in the order of its file.
"""

from collections.abc import Collection, Iterable, Sequence

from attrs import evolve, frozen

from ..states import PlanChange, PlanStatus, StepState

# A plan with a step in one of these states is not done. A step that waits or was skipped depends on
# one that is in such a state, or that is running.
UNFINISHED = (StepState.READY, StepState.FAILED, StepState.CANCELLED)
# How many ready steps are searched for one that some runner can take.
_LOOK_AHEAD = 64


@frozen(kw_only=True)
class Contender:
    """A running plan with no halt, as one pass of the supervisor sees it."""

    id: str
    running: int = 0
    served: int = 0
    max_parallel: int | None = None
    # The agents for which this pass has found no runner with room.
    unplaced: frozenset[str] = frozenset()
    # The agents that must wait for a provider, or for room under the spend cap.
    held_back: frozenset[str] = frozenset()
    # The same for steps that need features too. These are their `needs`, as in `schema.steps`.
    unmet: frozenset[str] = frozenset()
    # Whether this pass has found that the plan has no further step to begin.
    exhausted: bool = False

    @property
    def waits(self) -> bool:
        """Return whether this pass has found a step of it that no runner can take."""
        return bool(self.unplaced or self.unmet)

    @property
    def look_ahead(self) -> int:
        """Return how many of its ready steps `next_step` needs to see."""
        return _LOOK_AHEAD if self.unplaced or self.held_back else 1


def next_plan(contenders: Iterable[Contender], running: int, cap: int) -> Contender | None:
    """Return the plan that is offered the next slot, or None if no slot is free or wanted."""
    if running >= cap:
        return None
    wanting = (
        plan
        for plan in contenders
        if not plan.exhausted and plan.running < (plan.max_parallel or cap)
    )
    return min(wanting, key=lambda plan: (plan.running, plan.served), default=None)


def next_step(plan: Contender, agents: Sequence[str]) -> int | None:
    """Given the agents of a plan's ready steps, return the index of the step to begin, if any."""
    passed_over = plan.unplaced | plan.held_back
    return next((at for at, agent in enumerate(agents) if agent not in passed_over), None)


def given_a_slot(plan: Contender, contenders: Iterable[Contender]) -> Contender:
    """Return the plan as it is once it has begun one more step."""
    highest = max(each.served for each in contenders)
    return evolve(plan, running=plan.running + 1, served=back_of_queue(highest))


def back_of_queue(highest_served: int | None) -> int:
    """Return the `served` of a plan that goes behind all others.

    A new plan goes there too, or a stream of new plans would starve the old ones.
    """
    return (highest_served or 0) + 1


def time_left(stored: float, counted: float | None) -> float:
    """Return the seconds to a plan's deadline: the least that any supervisor has counted.

    If each subtracted the time that had passed, two would reach the deadline twice as fast.
    """
    return stored if counted is None else min(stored, counted)


def conclusion(status: PlanStatus, unfinished: Collection[StepState]) -> PlanChange | None:
    """Return how a running plan with no running step ends, or None if it goes on.

    `unfinished` has those of the `UNFINISHED` states that some step of the plan is in.
    """
    if StepState.READY in unfinished and status.halt is None:
        return None
    return PlanChange.STOP if unfinished else PlanChange.SUCCEED
