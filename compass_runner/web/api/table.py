"""Each operation of the HTTP API, as the request of the server's API that it stands for."""

import enum
import re
from typing import Any

import attrs
from attrs import frozen

from ...protocol import api, commands, fleet, overview, plans
from ...protocol.artifacts import ReadArtifacts
from ...protocol.diffs import DiffPage
from ...protocol.fields import result_type


@frozen
class Entry:
    """One entry of a transcript. `data` has a `type`."""

    seq: int
    data: dict[str, Any]
    checkpoint: bool


@frozen
class Transcript:
    entries: tuple[Entry, ...]
    more: bool
    live: bool


class Shape(enum.Enum):
    """How an operation's answer is made from its request's result."""

    AS_IS = enum.auto()
    # The result lists one thing, which is the answer.
    ONLY_ITEM = enum.auto()
    # The result is a page, or with `Accept: text/event-stream` all pages are sent as events.
    FOLLOWED = enum.auto()
    TAR = enum.auto()


@frozen
class Operation:
    """The request's fields come from the path, and then from the body, or else from the query."""

    method: str
    path: str
    request: type[Any]
    status: int = 200
    shape: Shape = Shape.AS_IS
    # These fields keep their defaults.
    hidden: tuple[str, ...] = ()
    # If these are not given, they are the request's own.
    returns: type | None = None
    about: str | None = None

    @property
    def result(self) -> type:
        return self.returns or result_type(self.request)

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")

    @property
    def in_path(self) -> list[str]:
        return re.findall(r"{(\w+)", self.path)

    @property
    def in_body_or_query(self) -> list[str]:
        taken = {*self.in_path, *self.hidden}
        return [name for name in attrs.fields_dict(self.request) if name not in taken]


_PLAN = "/plans/{plan_id}"
_STEP = _PLAN + "/steps/{step}"
_SESSION = "/sessions/{session_id}"

# The page has these too, for its buttons.
DECISIONS = (
    Operation("POST", f"{_PLAN}/cancel", plans.CancelPlan),
    Operation("POST", f"{_PLAN}/continue", overview.ContinuePlan),
    Operation("POST", f"{_STEP}/approve", plans.ApproveStep),
    Operation("POST", f"{_STEP}/reject", plans.RejectStep),
    Operation("POST", f"{_STEP}/answer", plans.AnswerStep),
    Operation("POST", f"{_STEP}/revise", plans.ReviseStep),
    Operation("POST", f"{_STEP}/redo", plans.RedoStep),
    Operation("POST", f"{_STEP}/kill", plans.KillStep),
    Operation("POST", f"{_SESSION}/cancel", commands.Cancel),
    Operation("POST", f"{_SESSION}/stop", commands.Stop),
)
OPERATIONS = (
    Operation("POST", "/plans", plans.SubmitPlan, 201),
    Operation(
        "GET", "/plans", plans.ListPlans, hidden=("plan_id",), about="List the newest plans."
    ),
    Operation(
        "GET",
        _PLAN,
        plans.ListPlans,
        shape=Shape.ONLY_ITEM,
        hidden=("mine", "before", "limit", "state"),
        returns=plans.PlanInfo,
        about="Read one plan.",
    ),
    Operation("GET", f"{_PLAN}/steps", plans.ReadSteps),
    Operation("GET", f"{_PLAN}/events", plans.ReadEvents, shape=Shape.FOLLOWED),
    Operation("GET", f"{_PLAN}/diff", overview.FindWork, hidden=("step",), returns=DiffPage),
    Operation("GET", _STEP, overview.ReadStep),
    Operation("GET", f"{_STEP}/diff", overview.FindWork, returns=DiffPage),
    Operation(
        "GET",
        f"{_STEP}/artifacts",
        ReadArtifacts,
        shape=Shape.TAR,
        hidden=("seq",),
        about="Fetch a finished step's artifacts, as a tar file.",
    ),
    *DECISIONS,
    Operation("POST", "/previews", overview.PreviewPlan),
    Operation("POST", "/continuations", plans.ReadContinuation),
    Operation("GET", "/approvals", overview.ListApprovals),
    Operation("POST", "/containers", api.NewContainer, 201),
    Operation("DELETE", "/containers/{container_name}", commands.Remove),
    Operation("POST", "/sessions", api.NewSession, 201),
    Operation(
        "GET",
        "/sessions",
        api.ListSessions,
        hidden=("session_id",),
        about="List every live session, and the `recent` newest of the rest.",
    ),
    Operation(
        "GET",
        _SESSION,
        api.ListSessions,
        shape=Shape.ONLY_ITEM,
        hidden=("recent", "before"),
        returns=api.SessionInfo,
        about="Read one session.",
    ),
    Operation("POST", f"{_SESSION}/prompt", commands.Prompt),
    Operation("POST", f"{_SESSION}/resume", api.Resume),
    Operation("POST", f"{_SESSION}/reload", commands.Reload),
    Operation(
        "GET",
        f"{_SESSION}/transcript",
        api.ReadTranscript,
        shape=Shape.FOLLOWED,
        returns=Transcript,
    ),
    Operation("GET", f"{_SESSION}/turns/{{turn_id:path}}", api.WaitTurn),
    Operation("GET", "/runners", fleet.ListRunners),
    Operation("POST", "/runners/{runner_id}/drain", fleet.DrainRunner),
    Operation("GET", "/secrets", api.ListSecrets),
    Operation("PUT", "/secrets/{name}", api.SetSecret),
    Operation("DELETE", "/secrets/{name}", api.RemoveSecret),
    Operation("PUT", "/config", api.PushConfig, about="Store a gzipped tar file, in base64."),
    Operation("POST", "/prune", api.Prune),
    Operation("POST", "/sign-in-codes", api.NewSignInCode, 201),
)
