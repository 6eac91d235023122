"""What the web page and the HTTP API ask about plans, beyond what a websocket client does."""

from attrs import Factory, field, frozen

from .diffs import ReadDiff
from .fields import Count, Key, Name, Request
from .plans import PlanEvent, PlanInfo, PlanOptions, StepInfo
from .steps import Plan

PAGE_STEPS = 100
MOST_NOTABLE = 20


@frozen(kw_only=True)
class PreviewPlan(Request[Plan]):
    """Read a Markdown plan as a submission would, and run nothing."""

    kind = "preview_plan"
    name: Key
    markdown: str = field(repr=False)
    options: PlanOptions = Factory(PlanOptions)


@frozen
class ContinuePlan(Request[PlanInfo]):
    """Run the unfinished steps of a plan that has ended, with its stored text and options."""

    kind = "continue_plan"
    plan_id: Name
    # If this is given, it replaces the plan's cap.
    spend_cap: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.spend_cap is not None and not self.spend_cap > 0:
            raise ValueError("spend_cap must be more than 0")


@frozen(kw_only=True)
class Overview:
    plan: PlanInfo
    # These are at most `PAGE_STEPS` steps, in the plan's order.
    steps: tuple[StepInfo, ...]
    # For each of them, and each join between them, these are the others that it waits for.
    after: dict[str, tuple[str, ...]]
    # These are the first few steps of the whole plan that need a person, have failed, or run.
    notable: tuple[StepInfo, ...]
    spend_cap: float | None
    last_event: int
    # This is the number of its last `step.done` event, or 0.
    last_done: int
    # This is true if it belongs to a `run` command, which alone can continue it.
    is_local: bool


@frozen
class ReadOverview(Request[Overview]):
    kind = "read_overview"
    plan_id: Name
    # The page of steps begins at this position. With None, no page is wanted.
    first: Count | None = 0


@frozen(kw_only=True)
class StepHistory:
    """A step with its text, and the newest of its events, oldest first."""

    plan: PlanInfo
    step: StepInfo
    text: str
    events: tuple[PlanEvent, ...]
    # This is false if it has older events too.
    complete: bool
    # These are the paths that it declares as its artifacts.
    artifacts: tuple[str, ...] = ()


@frozen
class ReadStep(Request[StepHistory]):
    """Read one step, with its text and its events."""

    kind = "read_step"
    plan_id: Name
    step: Key


@frozen
class Approval:
    plan_id: str
    plan_name: str
    step: StepInfo


@frozen
class ApprovalList:
    approvals: tuple[Approval, ...]
    # If there are more, this is the `first` of the next page.
    next: int | None


@frozen
class ListApprovals(Request[ApprovalList]):
    """List a page of the steps of running plans that wait for a person."""

    kind = "list_approvals"
    first: Count = 0


@frozen
class WorkSource:
    """How to get a diff: the command for a runner, and which runners may have the repository."""

    command: ReadDiff
    labels: tuple[str, ...]
    # The step ran on this runner, if that is known.
    runner_id: str | None
    # This is true if the plan belongs to a `run` command.
    is_local: bool


@frozen
class FindWork(Request[WorkSource]):
    """Read a step's work that has not landed, or else what it or the whole plan has landed."""

    kind = "find_work"
    plan_id: Name
    step: Key | None = None
    # The page begins after this many lines.
    first: Count = 0


OverviewRequest = PreviewPlan | ReadOverview | ReadStep | ListApprovals
