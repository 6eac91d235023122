"""What a runner asks of its server, and the replies."""

from attrs import field, frozen

from .artifacts import ArtifactCall
from .commands import SessionStatus
from .fields import Count, Done, Id, Key, Label, Name, Request, Seq, Value, Variable
from .figures import ReportMetrics
from .peers import PeerCall


@frozen
class Enrolled:
    reattached: bool
    features: tuple[str, ...]
    # The runner listed these sessions but no longer holds them. It must stop them.
    disowned: tuple[Name, ...] = ()


@frozen
class Enroll(Request[Enrolled]):
    """Say who the runner is and what it has. This is the first frame of a link."""

    kind = "enroll"
    runner_id: Name
    boot_id: Id
    features: tuple[str, ...]
    containers: tuple[Name, ...]
    sessions: tuple[SessionStatus, ...]
    # This lists every session, live or stopped, whose `lifetime_end` is not yet acknowledged. If
    # it is given, the server knows that no more entries will come for any other.
    spooled: tuple[Name, ...] | None = None
    # These are the agents on offer. If this is not given, any may be asked for.
    agents: tuple[Name, ...] | None = None
    max_sessions: Seq | None = None
    # Work that asks for labels is placed only on a runner that has them all.
    labels: tuple[Label, ...] = ()


@frozen
class BindLifetime(Request[Done]):
    """Place the session here, and number the next lifetime's entries after the stored ones."""

    kind = "bind_lifetime"
    container_name: Name
    session_id: Name


@frozen
class NewEntry:
    entry_seq: Seq
    entry_json: str
    idempotency_key: Key
    checkpoint: bool


@frozen
class CommitTranscript(Request[Done]):
    """Store entries of the current lifetime. It is answered once they are durable."""

    kind = "commit_transcript"
    session_id: Name
    entries: tuple[NewEntry, ...]


@frozen
class StoredEntry:
    entry_seq: Seq
    entry_json: str
    checkpoint: bool


@frozen
class Page:
    entries: tuple[StoredEntry, ...]
    more: bool


@frozen
class FetchTranscript(Request[Page]):
    """Read stored entries after `after_seq`; with `from_checkpoint`, none before the last one."""

    kind = "fetch_transcript"
    container_name: Name
    session_id: Name
    after_seq: Count
    from_checkpoint: bool = False


@frozen
class Secrets:
    version: Count
    secrets: dict[Variable, Value] = field(repr=False)


@frozen
class FetchSecrets(Request[Secrets]):
    """Read a session's current secrets. It needs the `secrets` feature."""

    kind = "fetch_secrets"
    container_name: Name
    session_id: Name


@frozen
class Config:
    # This is 0 until a bundle is pushed.
    version: Count
    # This is a gzipped tar file in base64. It is left out if the runner has this version already.
    archive: str | None = field(default=None, repr=False)


@frozen
class FetchConfig(Request[Config]):
    """Read the newest config bundle. It needs the `config` feature."""

    kind = "fetch_config"
    have_version: Count


Call = (
    Enroll
    | BindLifetime
    | CommitTranscript
    | FetchTranscript
    | FetchSecrets
    | FetchConfig
    | ReportMetrics
    | ArtifactCall
    | PeerCall
)
