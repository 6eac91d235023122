"""The states of steps and plans, and the tables of how they may change.

No code picks a new state by name. It says what has happened, and asks a table for the state that
follows. A change that a table does not list is a bug, and raises `IllegalTransition`, which rolls
back the write that asked. The values of the states are the strings that are stored and sent.

Stopping takes time, because agents must be stopped first. So the wish to stop is stored at once as
a *halt*, on a plan or on the claim of a running step, and the state changes once the work ends.
"""

import enum
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from attrs import frozen

from ..protocol.plans import PlanState

_State = TypeVar("_State")
_Change = TypeVar("_Change", bound=enum.Enum)


class IllegalTransition(Exception):
    """The code asked for a change that cannot happen in the present state."""


@frozen
class TransitionTable(Generic[_State, _Change]):
    """For each state, the changes that may happen in it and the state that each leads to."""

    rows: Mapping[_State, Mapping[_Change, _State]]

    def after(self, state: _State, change: _Change) -> _State:
        """Return the state that follows. Raises `IllegalTransition` if there is none."""
        try:
            return self.rows[state][change]
        except KeyError:
            raise IllegalTransition(f"{change} cannot happen in the state {state}") from None


class StepState(enum.StrEnum):
    # It depends on a step that is not done yet. Every step begins here.
    WAITING = "waiting"
    READY = "ready"
    # It has a claim. That has a slot unless it is parked, as `stages` describes.
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


class StepChange(enum.Enum):
    UNBLOCK = "all that it depends on is done"
    CLAIM = "a supervisor has claimed it"
    SUCCEED = "its attempt ended well"
    RETRY = "its attempt ended badly, and it gets another"
    FAIL = "its attempt ended badly, and it gets no other"
    SKIP = "a step that it depends on has failed"
    CANCEL = "its plan was stopped"
    TICK = "the plan's file marks it as done"
    REJECT = "a person has refused to let it start"
    RESET = "it begins afresh, or waits again for a step that does"


_RESET = {StepChange.RESET: StepState.WAITING}
STEP = TransitionTable[StepState, StepChange](
    {
        StepState.WAITING: {
            StepChange.UNBLOCK: StepState.READY,
            StepChange.SKIP: StepState.SKIPPED,
            StepChange.CANCEL: StepState.CANCELLED,
            StepChange.TICK: StepState.DONE,
            **_RESET,
        },
        StepState.READY: {
            StepChange.CLAIM: StepState.RUNNING,
            StepChange.REJECT: StepState.FAILED,
            StepChange.CANCEL: StepState.CANCELLED,
            **_RESET,
        },
        StepState.RUNNING: {
            StepChange.SUCCEED: StepState.DONE,
            StepChange.RETRY: StepState.WAITING,
            StepChange.FAIL: StepState.FAILED,
            StepChange.CANCEL: StepState.CANCELLED,
            StepChange.TICK: StepState.DONE,
            **_RESET,
        },
        StepState.DONE: _RESET,
        StepState.FAILED: _RESET,
        StepState.SKIPPED: _RESET,
        StepState.CANCELLED: _RESET,
    }
)


class Halt(enum.StrEnum):
    """Why the attempt of a running step is to stop. A claim with no halt goes on."""

    KILLED = "killed"
    CANCELLED = "cancelled"
    EDITED = "edited"
    # It was being killed or cancelled when its plan was interrupted. Its turn may have ended for
    # that reason, which must not count as a failure once the plan is continued.
    STOPPED = "stopped"
    # These two are only for a parked claim, and take its `reason` as their message.
    PAUSED = "paused"
    REJECTED = "rejected"


class HaltChange(enum.Enum):
    KILL = "a client has killed the step"
    CANCEL = "its plan is stopping"
    PAUSE = "its plan is pausing, and it needs another turn"
    REJECT = "a person has refused to let it land"
    EDIT = "its plan was continued, and the step was edited or ticked"
    CONTINUE = "its plan was continued, and the step is the same"


_OVERRULE = {HaltChange.KILL: Halt.KILLED, HaltChange.EDIT: Halt.EDITED}
_BEGIN_AGAIN = {HaltChange.CONTINUE: Halt.STOPPED}
HALT = TransitionTable[Halt | None, HaltChange](
    {
        None: {
            **_OVERRULE,
            HaltChange.CANCEL: Halt.CANCELLED,
            HaltChange.CONTINUE: None,
            HaltChange.PAUSE: Halt.PAUSED,
            HaltChange.REJECT: Halt.REJECTED,
        },
        Halt.PAUSED: {**_OVERRULE, HaltChange.CANCEL: Halt.CANCELLED, **_BEGIN_AGAIN},
        Halt.REJECTED: {
            **_OVERRULE,
            HaltChange.CANCEL: Halt.REJECTED,
            HaltChange.CONTINUE: Halt.REJECTED,
        },
        Halt.CANCELLED: {**_OVERRULE, HaltChange.CANCEL: Halt.CANCELLED, **_BEGIN_AGAIN},
        Halt.KILLED: {**_OVERRULE, HaltChange.CANCEL: Halt.KILLED, **_BEGIN_AGAIN},
        Halt.STOPPED: {**_OVERRULE, HaltChange.CANCEL: Halt.CANCELLED, **_BEGIN_AGAIN},
        # The attempt still has the old text, however often the plan is continued.
        Halt.EDITED: {
            **_OVERRULE,
            HaltChange.CANCEL: Halt.EDITED,
            HaltChange.CONTINUE: Halt.EDITED,
        },
    }
)


class PlanStatus(NamedTuple):
    """A plan's state, and its halt: the state that it will take once its running steps end."""

    state: PlanState
    halt: PlanState | None = None

    @property
    def stops_steps(self) -> bool:
        """Whether running steps are to be stopped. A pause lets them finish."""
        return self.halt not in (None, PlanState.PAUSED)


class PlanChange(enum.Enum):
    PAUSE = "no further step can begin until the user acts"
    TIME_OUT = "it has run past its deadline"
    CANCEL = "a client has cancelled it"
    ABANDON = "its process has ended, and it cannot be continued"
    INTERRUPT = "its process has ended, and it can be continued"
    SUCCEED = "all of its steps are done"
    STOP = "no step runs or can begin, and some are not done"
    CONTINUE = "a client has continued it"
    REQUEUE = "a step was sent back after its end, and nothing runs it yet"


# Every plan begins here.
ACTIVE = PlanStatus(PlanState.RUNNING)
_HALTS = {
    PlanChange.PAUSE: PlanStatus(PlanState.RUNNING, PlanState.PAUSED),
    PlanChange.TIME_OUT: PlanStatus(PlanState.RUNNING, PlanState.FAILED),
    PlanChange.CANCEL: PlanStatus(PlanState.RUNNING, PlanState.CANCELLED),
    PlanChange.ABANDON: PlanStatus(PlanState.RUNNING, PlanState.INTERRUPTED),
}
_PAUSED = PlanStatus(PlanState.PAUSED)
_ENDED = [PlanStatus(state) for state in PlanState if state != PlanState.RUNNING]
PLAN = TransitionTable[PlanStatus, PlanChange](
    {
        # A running plan. Any other halt replaces a pause, and after that the first halt stays.
        **{
            status: {
                **(dict.fromkeys(_HALTS, status) if status.stops_steps else _HALTS),
                PlanChange.SUCCEED: PlanStatus(PlanState.DONE),
                PlanChange.STOP: PlanStatus(status.halt or PlanState.FAILED),
                PlanChange.INTERRUPT: PlanStatus(PlanState.INTERRUPTED),
            }
            for status in (ACTIVE, *_HALTS.values())
        },
        # A plan that has ended. A halt comes too late, and changes nothing.
        **{
            status: {
                **dict.fromkeys(_HALTS, status),
                PlanChange.CONTINUE: ACTIVE,
                PlanChange.REQUEUE: _PAUSED if status.state == PlanState.DONE else status,
            }
            for status in _ENDED
        },
    }
)


def read_halt(stored: str | None) -> Halt | None:
    """Convert the stored halt of a claim."""
    return Halt(stored) if stored else None


def read_status(state: str, halt: str | None) -> PlanStatus:
    """Convert the stored state and halt of a plan."""
    return PlanStatus(PlanState(state), PlanState(halt) if halt else None)
