"""What a server sends to a runner: commands, their results, and signals."""

import enum
import re
from typing import Annotated

from attrs import Factory, field, frozen

from .activity import Inspect
from .artifacts import SaveArtifacts
from .diffs import ReadDiff
from .errors import Code, CompassError
from .fields import Count, Done, Name, PromptText, Request, Signal, Text, Value, Variable
from .peers import ReadPatch
from .workspaces import Commit, Workspace, WorkspaceCommand

INPUT_NAME = Text(
    "a file name of up to 255 bytes, not beginning with '.'",
    re.compile(r"[^./\x00][^/\x00]*"),
    255,
)
InputName = Annotated[str, INPUT_NAME]


class State(enum.StrEnum):
    """What a session is doing, as its runner sees it."""

    STARTING = "STARTING"
    READY = "READY"
    WORKING = "WORKING"
    ERRORED = "ERRORED"


@frozen
class SessionStatus:
    session_id: Name
    container_name: Name
    state: State


@frozen
class Provisioned:
    container_name: Name
    # This is the end of what the set-up wrote, if this command ran one.
    setup_output: str | None = None


@frozen
class Started:
    session_id: Name


@frozen
class Prompted:
    turn_id: str


class Part(enum.StrEnum):
    """The commands that a `begin` stands for, in their order."""

    PROVISION = "provision"
    START = "start"
    PROMPT = "prompt"


@frozen
class Failure:
    """The first part of a `begin` that failed, with the error that its own command would give."""

    part: Part
    code: Code
    message: str

    @property
    def error(self) -> CompassError:
        return CompassError(self.code, self.message)


@frozen
class Begun:
    # If this is absent, the turn is queued, and its id is the command's.
    failure: Failure | None = None
    setup_output: str | None = None


@frozen
class Statuses:
    statuses: tuple[SessionStatus, ...]


@frozen
class PlanSetup:
    """A plan's own set-up, which runs under `sh -e` after the runner's."""

    script: Value
    env: dict[Variable, Value] = field(default=Factory(dict), repr=False)


@frozen
class Provision(Request[Provisioned]):
    """Make a container. If it exists already, this succeeds and changes nothing."""

    kind = "provision"
    container_name: Name
    # This needs the `workspaces` feature, as every `WorkspaceCommand` does.
    workspace: Workspace | None = None
    # These two are as in `Begin`, and need the `repair` feature too.
    setup: PlanSetup | None = None
    restore_artifacts: bool = False


@frozen
class Start(Request[Started]):
    """Begin a lifetime, either of a new session or of an old one with its history."""

    kind = "start"
    container_name: Name
    session_id: Name | None = None
    resume_session_id: Name | None = None
    agent: Name = "shell"
    env: dict[Variable, Value] = Factory(dict)
    # The session gets a gateway with these groups of tools. It needs the `gateway` feature.
    gateway: tuple[Name, ...] = field(default=(), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.session_id is None) == (self.resume_session_id is None):
            raise ValueError("give exactly one of session_id and resume_session_id")

    @property
    def session(self) -> str:
        """Whichever of the two ids was given."""
        return self.session_id or self.resume_session_id or ""


@frozen
class Prompt(Request[Prompted]):
    """Queue a turn. Its outcome is the `turn_end` entry of the transcript."""

    kind = "prompt"
    session_id: Name
    text: PromptText
    checkpoint: bool = field(default=False, kw_only=True)


@frozen(kw_only=True)
class Begin(Request[Begun]):
    """Provision, start and prompt, and stop the session once it has no turn left.

    This needs the `begin` feature. A part that an earlier try has done is skipped.
    """

    kind = "begin"
    container_name: Name
    session_id: Name
    text: PromptText
    agent: Name = "shell"
    env: dict[Variable, Value] = Factory(dict)
    # If this is absent, the container must exist already.
    workspace: Workspace | None = None
    # The seconds after which the turn is cancelled, with the cause `timeout`.
    timeout: float | None = None
    # If true, the tenant has never had a secret, so the runner need not fetch any. It is only a
    # hint, so a repeat may differ in it.
    no_secrets: bool = field(default=False, eq=False)
    # These two are for the provision. They need the features `setup` and `artifacts`.
    setup: PlanSetup | None = None
    restore_artifacts: bool = False
    # These become the files in the folder `$COMPASS_INPUTS`. It needs the `inputs` feature.
    inputs: dict[InputName, Value] | None = field(default=None, repr=False)
    # If true, the session exists and is resumed with its history. It needs the `repair` feature.
    resume: bool = False
    # This is as in `Start`.
    gateway: tuple[Name, ...] = ()
    # The clone begins here, and not at its branch's tip. It needs the `gateway` feature.
    commit: Commit | None = None

    def __attrs_post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError("timeout must be more than 0")


@frozen
class Cancel(Request[Done]):
    """End the running and the queued turns. The session stays open."""

    kind = "cancel"
    session_id: Name


@frozen
class Stop(Request[Done]):
    """End a session's processes. It succeeds for an unknown session too."""

    kind = "stop"
    session_id: Name


@frozen
class Reload(Request[Started]):
    """End a session's lifetime and resume it in place."""

    kind = "reload"
    session_id: Name


@frozen
class Remove(Request[Done]):
    """Stop a container's session and delete the container. It succeeds for an unknown one too."""

    kind = "remove"
    container_name: Name
    # If true, a provision that is under way is aborted, not waited for.
    force: bool = field(default=False, kw_only=True)


@frozen
class Status(Request[Statuses]):
    """Report one session, or all."""

    kind = "status"
    session_id: Name | None = None


@frozen
class ConfigVersion(Signal):
    """The config bundle has changed. The version is a hint: the runner fetches the newest."""

    kind = "config_version"
    version: Count | str


@frozen
class SecretsVersion(Signal):
    """A session's secrets have changed. The version is a hint: the runner fetches the newest."""

    kind = "secrets_version"
    session_id: Name
    version: Count | str


Command = (
    Provision
    | Start
    | Prompt
    | Begin
    | Cancel
    | Stop
    | Reload
    | Remove
    | Status
    | WorkspaceCommand
    | SaveArtifacts
    | Inspect
    | ReadDiff
    | ReadPatch
)
SIGNALS = (ConfigVersion, SecretsVersion)
