"""What a client asks of a server, beyond the commands that the server passes on as they are."""

from typing import Annotated, get_args

from attrs import Factory, field, frozen

from .artifacts import ReadArtifacts
from .calls import StoredEntry
from .commands import Cancel, Prompt, Provisioned, Reload, Remove, Started, Stop
from .fields import Count, Done, Id, Label, Name, Range, Request, Value, Variable
from .fleet import FleetRequest
from .frames import Role
from .peers import MaxPeers, PeerDepth
from .plans import PlanRequest


@frozen
class NewContainer(Request[Provisioned]):
    """Make a container on a runner: the one named, or else one that the server picks."""

    kind = "provision"
    container_name: Name
    runner_id: Name | None = None
    labels: tuple[Label, ...] = ()
    # If this is given, its runner must offer this agent.
    agent: Name | None = None


@frozen
class NewSession(Request[Started]):
    """Start a session in a container, under an id that the server picks."""

    kind = "start"
    container_name: Name
    agent: Name = "shell"
    env: dict[Variable, Value] = Factory(dict)
    # Its agent may have so many live peers, nested so deep.
    max_peers: MaxPeers = 0
    peer_depth: PeerDepth = 1


@frozen
class Resume(Request[Started]):
    """Begin a new lifetime of a stopped session, with its history."""

    kind = "resume"
    session_id: Name
    container_name: Name | None = None


@frozen
class SessionInfo:
    """A session as the server sees it.

    `state` is the runner's `STARTING`, `READY`, `WORKING` or `ERRORED`; or `STOPPED`; or
    `UNREACHABLE` while a runner that holds it does not answer.
    """

    session_id: str
    container_name: str
    state: str
    runner_id: str
    agent: str
    entries: int


@frozen
class SessionList:
    statuses: tuple[SessionInfo, ...]
    # If there are older ones, this is the `before` of the next page.
    next: str | None = None


@frozen
class ListSessions(Request[SessionList]):
    """List one session, or else every live one and the `recent` newest of the rest."""

    kind = "status"
    session_id: Name | None = None
    recent: Annotated[int, Range(0, 10_000)] = 50
    # If this is given, only the sessions that ended before this one are listed.
    before: Name | None = None


@frozen
class TranscriptPage:
    entries: tuple[StoredEntry, ...]
    more: bool
    # This is true while a runner holds the session, so that more entries may yet come.
    live: bool


@frozen
class ReadTranscript(Request[TranscriptPage]):
    """Read a page of the entries after `after_seq`.

    With `wait`, an empty page comes only after some seconds, or once the session is not live. With
    `turn_id`, entries from before that turn's prompt are skipped.
    """

    kind = "read_transcript"
    session_id: Name
    after_seq: Count = 0
    wait: bool = False
    turn_id: Id | None = None


@frozen
class Excerpt:
    entries: tuple[StoredEntry, ...]
    # These are the numbers of the first and the last entry of the whole transcript, or turn.
    first_seq: int
    last_seq: int


@frozen
class ReadExcerpt(Request[Excerpt]):
    """Read about `size` characters of entries: after `after_seq`, before `before_seq`, or last."""

    kind = "read_excerpt"
    session_id: Name
    size: Count
    turn_id: Id | None = None
    after_seq: Count | None = None
    before_seq: Count | None = None


@frozen
class TurnEnd:
    """How a turn ended. `exit_code` is `None` unless a process ran it and exited by itself."""

    stop_reason: str
    exit_code: int | None = None
    message: str | None = None

    @property
    def ok(self) -> bool:
        return self.stop_reason == "end_turn" and not self.exit_code


@frozen
class TurnState:
    end: TurnEnd | None = None


@frozen
class WaitTurn(Request[TurnState]):
    """Wait for a turn to end. If it has not after some seconds, the answer has no `end`."""

    kind = "wait_turn"
    session_id: Name
    turn_id: Id


@frozen
class Pruned:
    sessions: int
    # An older server does not count these.
    plans: int | None = None


@frozen
class Prune(Request[Pruned]):
    """Delete the sessions, with their transcripts, and plans that have been over for this long."""

    kind = "prune"
    older_than_seconds: Count


@frozen
class Versioned:
    version: int


@frozen
class PushConfig(Request[Versioned]):
    """Store a config bundle, as made by `bundle.pack`, for runners to fetch."""

    kind = "push_config"
    archive: str = field(repr=False)


@frozen
class SetSecret(Request[Versioned]):
    """Add or replace a secret. Live sessions get the new value."""

    kind = "set_secret"
    name: Variable
    value: Value = field(repr=False)


@frozen
class RemoveSecret(Request[Done]):
    """Delete a secret."""

    kind = "remove_secret"
    name: Variable


@frozen
class SecretNames:
    names: tuple[str, ...]


@frozen
class ListSecrets(Request[SecretNames]):
    """List the names of the secrets."""

    kind = "list_secrets"


@frozen
class SignInCode:
    code: str = field(repr=False)
    # It expires after this long.
    seconds: int


@frozen
class NewSignInCode(Request[SignInCode]):
    """Make a code with which one browser can sign in to the web page, with the caller's token."""

    kind = "new_sign_in_code"


@frozen
class Features:
    names: tuple[str, ...]


@frozen
class ListFeatures(Request[Features]):
    """List what the server has beyond the first release, which answers `UNIMPLEMENTED`.

    A server ignores the fields that it does not know, so a client asks before it relies on one.
    """

    kind = "list_features"


# `plans-2` stands for dialects, approvals, waits, and the fields and options that came with them.
# `gateway` stands for peers and questions.
SERVER_FEATURES = ("plans-2", "gateway")

SessionRequest = NewContainer | NewSession | Resume | Prompt | Cancel | Stop | Reload | Remove
ReadRequest = ListSessions | ReadTranscript | WaitTurn | ReadArtifacts | ListFeatures
TenantRequest = Prune | PushConfig | SetSecret | RemoveSecret | ListSecrets | NewSignInCode

CLIENT = Role("call_id", "request_id", ())
CLIENTS_SERVER = Role(
    "request_id",
    "call_id",
    get_args(SessionRequest | ReadRequest | TenantRequest | PlanRequest | FleetRequest),
)
