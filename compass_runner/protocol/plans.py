"""What a client asks of a supervisor."""

import enum
from typing import Annotated

from attrs import Factory, field, frozen

from .fields import (
    Count,
    Done,
    Key,
    Label,
    Model,
    Name,
    PromptText,
    Range,
    Request,
    Retries,
    Seq,
    Value,
    Variable,
)
from .limits import MAX_STEP_OUTPUT
from .peers import MaxPeers, PeerDepth, PeerInfo
from .workspaces import Diffstat, Workspace

DIALECTS = ("auto", "compass", "speckit", "numbered", "sections", "sequential", "ralph")
# The name of each attempt's container begins with this.
STEP_CONTAINER = "step-"
# A step that waits for one of these needs a person.
FOR_A_PERSON = ("approval", "answer")
MAX_QUESTION_BYTES, MAX_OPTION_BYTES, MAX_OPTIONS = 1000, 90, 10


class PlanState(enum.StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"


@frozen(kw_only=True)
class PlanOptions:
    """How to run a plan. Times are in seconds."""

    # This agent runs the steps that have neither `run` nor an agent of their own.
    agent: Name | None = None
    env: dict[Variable, Value] = field(default=Factory(dict), repr=False)
    workspace: Workspace = Factory(Workspace)
    # Its steps run only on runners that have all of these.
    labels: tuple[Label, ...] = ()
    # This is the plan's own cap. The server's cap applies too.
    max_parallel: Seq | None = None
    # An agent may be silent for this long. `run` and `check` commands may be silent for ever.
    stall_timeout: float = 300
    deadline: float | None = None
    # Once agents have reported this much cost, their turns are stopped and the plan pauses.
    spend_cap: float | None = None
    # A step fails once the transcript of its turn, or of its check, is longer than this in bytes.
    max_output: Seq = MAX_STEP_OUTPUT
    # This says how the Markdown is read. It is one of `DIALECTS`.
    dialect: str = "auto"
    # This command runs in each step's container, after the runner's own set-up.
    setup: Value | None = None
    # These four are for the steps that have no such field.
    model: Model | None = None
    check: Value | None = None
    retries: Retries = 0
    timeout: float | None = None
    # While the provider of `agent` refuses, the first of these that is not refused takes over.
    fallback_agents: tuple[Name, ...] = ()
    # A step waits this long for a provider that refuses. Then the plan pauses.
    wait_for_quota: float = 900
    # Each step may have so many live peers, nested so deep.
    max_peers: MaxPeers = 0
    peer_depth: PeerDepth = 1
    # If true, the agent of a step may ask a person.
    allow_questions: bool = False
    # The server only stores this. `run` keeps its other flags here, for `--continue`.
    remembered: Value | None = field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.dialect not in DIALECTS:
            raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}")
        for name in ("stall_timeout", "deadline", "spend_cap", "timeout"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be more than 0")
        if not self.wait_for_quota >= 0:
            raise ValueError("wait_for_quota must be 0 or more")
        if self.fallback_agents and "shell" in (self.agent or "shell", *self.fallback_agents):
            raise ValueError("fallback_agents needs an agent, and none of them can be shell")


@frozen
class PlanInfo:
    """A plan as the server sees it.

    `state` is `running`, `done`, `failed`, `cancelled`, `paused` or `interrupted`.
    """

    plan_id: str
    name: str
    state: str
    # This says why it has stopped or is stopping before its end, or why it waits for a runner.
    reason: str | None
    # This counts the steps in each state.
    steps: dict[str, int]
    spent: float
    created_at: float
    repository: str | None
    branch: str | None
    start: str | None
    # This is the number of the event with which it was last started or continued.
    first_event: int
    # This is the `base` that its workspace was given.
    base: str | None = None
    # This says how its Markdown was read.
    dialect: str = "compass"
    # These say what was guessed in reading it. Only the answer to its submission has them.
    warnings: tuple[str, ...] = ()
    # This is the account that submitted it.
    owner: str | None = None
    # This is the currency of `spent`, if agents have named one.
    currency: str | None = None
    ended_at: float | None = None


@frozen
class Landing:
    """A commit that a step has put on the plan's branch."""

    commit: str
    diffstat: Diffstat | None = None


@frozen(kw_only=True)
class StepResult:
    """The evidence for how an attempt ended."""

    ok: bool
    # This says why it failed.
    message: str | None = None
    # This is true if a check passed on it.
    checked: bool = False
    # This says whether it changed any file. It is `None` outside git, where that is not known.
    changed: bool | None = None
    commit: str | None = None
    # This is the end of what its turn, or its check, wrote.
    output: str = ""
    # These two say where its unmerged work is.
    kept_branch: str | None = None
    kept_container: str | None = None
    # This is what its agent reported: `cost`, `input_tokens`, `output_tokens` and the like.
    usage: dict[str, float] = Factory(dict)
    # These are the things that its agent asked to do and was refused.
    denied: tuple[str, ...] = ()
    # These sentences name what its commit does not hold, such as ignored files or a later edit.
    notes: tuple[str, ...] = ()
    # This is what its agent said last. A command has only `output`.
    final_message: str | None = None
    # This describes `commit`, or the work that waits for approval.
    diffstat: Diffstat | None = None
    # This is what the step had landed before it was revised or redone, oldest first.
    earlier: tuple[Landing, ...] = ()
    # This is true if its turn ended well, and its check failed.
    check_failed: bool = False
    # This is the currency of the `cost` in `usage`, if the agent has named one.
    currency: str | None = None


@frozen
class Question:
    """What an agent has asked a person. The answer need not be one of its `options`."""

    text: str
    options: tuple[str, ...] = ()


@frozen
class StepInfo:
    """A step as the server sees it.

    `state` is `waiting`, `ready`, `running`, `done`, `failed`, `skipped` or `cancelled`. A step
    that was ticked in the plan is `done` with no `result`.
    """

    id: str
    title: str
    state: str
    attempts: int
    session_id: str | None
    started_at: float | None
    ended_at: float | None
    result: StepResult | None
    # This says why it is not moving: `approval`, `answer`, `provider`, `slot`, `lock`, `runner` or
    # `branch`.
    waits_for: str | None = None
    # This says the same in a sentence.
    wait_message: str | None = None
    # This is who does the step, or `shell`. A fallback agent is named here once it has taken over.
    agent: str | None = None
    check: str | None = None
    # This is what it waits to have answered.
    question: Question | None = None
    # These are the newest hundred of the peers that it has spawned, oldest first.
    peers: tuple[PeerInfo, ...] = ()


@frozen
class PlanEvent:
    """One thing that happened in a plan. `seq` numbers a plan's events in order."""

    seq: int
    time: float
    kind: str
    step: str | None = None
    message: str | None = None
    # For `step.working`, `step.checking` and `peer.working`, these name a turn that can be read.
    session_id: str | None = None
    turn_id: str | None = None
    # For a decision, such as `step.approved`, this is the account that made it.
    by: str | None = None
    # For `step.waiting`, this is as in `StepInfo`.
    waits_for: str | None = None
    # For `peer.spawned`, `peer.working` and `peer.ended`, this is the peer's name.
    peer: str | None = None


@frozen(kw_only=True)
class SubmitPlan(Request[PlanInfo]):
    """Run a Markdown plan, or prompts as parallel steps.

    `origin` tells plans apart, as a file's path does. With `continued`, the newest plan of that
    origin continues with this text and these options, on its own branch.
    """

    kind = "submit_plan"
    name: Key
    markdown: str | None = field(default=None, repr=False)
    prompts: tuple[PromptText, ...] = field(default=(), repr=False)
    origin: Key | None = None
    continued: bool = False
    options: PlanOptions = Factory(PlanOptions)
    # If true, a continued plan takes its branch as it is, even without the work of finished steps.
    accept_branch: bool = False
    # With `continued`, this plan continues instead, and takes `origin` if that is given.
    plan_id: Name | None = None

    def __attrs_post_init__(self) -> None:
        if (self.markdown is None) == (not self.prompts):
            raise ValueError("give exactly one of markdown and prompts")
        if self.continued and self.origin is None and self.plan_id is None:
            raise ValueError("a plan is continued by its origin or its id")
        if self.plan_id is not None and not self.continued:
            raise ValueError("only a plan that is continued has an id already")


@frozen
class Continuation:
    """What a plan would go on with."""

    plan: PlanInfo
    # These are the options of its last run. Only the account that gave them gets them.
    options: PlanOptions | None = None
    # These are the ids of the steps in the request's `markdown` that would not run again.
    finished: tuple[str, ...] = ()
    # These would only run their check, on the work that they have kept.
    check_only: tuple[str, ...] = ()
    # These were running or waiting when the plan was interrupted, or still are.
    under_way: tuple[str, ...] = ()
    # These are among the `finished`, and their text is not the one that they ran with.
    edited: tuple[str, ...] = ()


@frozen(kw_only=True)
class ReadContinuation(Request[Continuation]):
    """Find the plan with this id, or else the newest with one of these origins. It changes nothing.

    Among those origins, the caller's own plans come first. If `markdown` is given, it is read as
    `name` and `options` say, and matched with the plan.
    """

    kind = "read_continuation"
    plan_id: Name | None = None
    origins: tuple[Key, ...] = ()
    markdown: str | None = field(default=None, repr=False)
    name: Key = "plan"
    options: PlanOptions = Factory(PlanOptions)


@frozen
class PlanList:
    plans: tuple[PlanInfo, ...]
    # If there are older ones, this is the `before` of the next page.
    next: str | None = None


@frozen
class ListPlans(Request[PlanList]):
    """List one plan, or else the newest ones, oldest first."""

    kind = "list_plans"
    plan_id: Name | None = None
    # If true, only the plans of the caller's account are listed.
    mine: bool = False
    # If this is given, only the plans that are older than this one are listed.
    before: Name | None = None
    limit: Annotated[int, Range(1, 100)] = 100
    # If this is given, only the plans that are in this state are listed.
    state: Name | None = None

    def __attrs_post_init__(self) -> None:
        if self.state not in (None, *PlanState):
            raise ValueError(f"state must be one of {', '.join(PlanState)}")


@frozen
class StepPage:
    steps: tuple[StepInfo, ...]
    # If there are more, this is the `first` of the next page.
    next: int | None = None


@frozen
class ReadSteps(Request[StepPage]):
    """Read a page of a plan's steps, from the position `first`."""

    kind = "read_steps"
    plan_id: Name
    first: Count = 0


@frozen
class EventPage:
    events: tuple[PlanEvent, ...]
    more: bool
    running: bool


@frozen
class ReadEvents(Request[EventPage]):
    """Read a page of the events after `after_seq`.

    With `wait`, an empty page comes only after some seconds, or once the plan has stopped.
    """

    kind = "read_events"
    plan_id: Name
    after_seq: Count = 0
    wait: bool = False


@frozen
class CancelPlan(Request[Done]):
    """Begin no more steps, and stop those that run."""

    kind = "cancel_plan"
    plan_id: Name


@frozen
class KillStep(Request[Done]):
    """Stop one running step. It fails, and is not tried again."""

    kind = "kill_step"
    plan_id: Name
    step: Key


@frozen
class ApproveStep(Request[Done]):
    """Let a step that waits for approval start, or land."""

    kind = "approve_step"
    plan_id: Name
    step: Key
    # If this is given, the approval is refused if the step has asked again since this event.
    seen_seq: Count | None = None


@frozen
class RejectStep(Request[Done]):
    """Fail a step that waits for a person. It is not tried again, and its work is kept."""

    kind = "reject_step"
    plan_id: Name
    step: Key
    reason: Value = ""


@frozen
class AnswerStep(Request[Done]):
    """Answer the question that the agent of a step has asked."""

    kind = "answer_step"
    plan_id: Name
    step: Key
    text: Value = field(repr=False)
    # If this is given, the answer is refused if the step has asked again since this event.
    seen_seq: Count | None = None

    def __attrs_post_init__(self) -> None:
        if not self.text.strip():
            raise ValueError("the answer is empty; say what the agent should do")


@frozen
class Requeued:
    # These are the steps that will run again.
    steps: tuple[str, ...]
    # If this is false, the request is only recorded, and continuing the plan carries it out.
    running: bool
    # These name the later steps that used the earlier work and do not run again.
    warnings: tuple[str, ...] = ()


@frozen
class ReviseStep(Request[Requeued]):
    """Send feedback to the agent of a step that is done, or whose work waits for approval."""

    kind = "revise_step"
    plan_id: Name
    step: Key
    text: Value = field(repr=False)

    def __attrs_post_init__(self) -> None:
        if not self.text.strip():
            raise ValueError("the feedback is empty; say what the agent should change")


@frozen
class RedoStep(Request[Requeued]):
    """Run a step that has ended again, on the branch's tip."""

    kind = "redo_step"
    plan_id: Name
    step: Key
    # If true, every step that depends on it runs again too.
    dependents: bool = False


Decision = CancelPlan | KillStep | ApproveStep | RejectStep | AnswerStep | ReviseStep | RedoStep
PlanRequest = SubmitPlan | ReadContinuation | ListPlans | ReadSteps | ReadEvents | Decision
