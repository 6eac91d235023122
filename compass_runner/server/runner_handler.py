"""Answers the calls that arrive on one runner's link."""

from collections.abc import Awaitable, Callable

from sqlalchemy import Connection

from ..protocol import calls
from ..protocol.artifacts import ArtifactCall
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..protocol.figures import ReportMetrics
from ..protocol.frames import Asked
from ..protocol.peers import PeerCall
from ..store import archive, placement, supplies, transcripts
from ..store.placement import Lease
from ..store.store import Store
from . import artifacts, transactions
from .connected_link import ConnectedLink
from .metrics import Metrics
from .router import Router
from .scope import Scope
from .signals import Signals

FEATURES = (
    *("batch", "secrets", "config", "workspaces", "metrics", "begin", "branches"),
    *("artifacts", "inputs", "setup", "model", "repair", "inspect", "diffs", "gateway"),
)

# Answers a call of a session's gateway.
PeerHandler = Callable[[Lease, PeerCall], Awaitable[object]]


class RunnerHandler:
    """A link must enroll first. That gives it the lease that authorizes its other calls."""

    def __init__(
        self,
        store: Store,
        router: Router,
        signals: Signals,
        metrics: Metrics,
        server_id: str,
        scope: Scope,
        answer_gateway: PeerHandler,
        connected: ConnectedLink,
    ) -> None:
        self._answer_gateway = answer_gateway
        self._connected = connected
        self._store = store
        self._router = router
        self._signals = signals
        self._metrics = metrics
        self._server_id = server_id
        self._scope = scope
        self._enrolling = False
        self.lease: Lease | None = None

    async def handle(self, asked: Asked) -> object:
        """Return a call's result, or raise its refusal. A cancelled write may still be stored."""
        if isinstance(asked.body, calls.Enroll):
            await self._enroll(asked, asked.body)
            return None  # It has sent its own reply.
        if (lease := self.lease) is None:
            raise CompassError(Code.FAILED_PRECONDITION, "enroll first, and wait for the reply")
        try:
            return await self._answer(lease, asked.body)
        except placement.Superseded as error:
            # If the later link died before evicting this one, the runner would retry for ever.
            self._connected.evict(1012, error.message)
            raise

    async def _answer(self, lease: Lease, call: object) -> object:
        match call:
            case calls.CommitTranscript():
                await self._store.write(transcripts.commit, lease, call.session_id, call.entries)
            case calls.BindLifetime():
                await self._store.write(placement.bind, lease, call.container_name, call.session_id)
            case calls.FetchTranscript():
                return await self._store.read(_history, lease, call)
            case calls.FetchSecrets():
                return await self._store.read(_secrets, lease, call)
            case calls.FetchConfig():
                return await self._store.read(supplies.config, lease.tenant, call.have_version)
            case ReportMetrics():
                self._metrics.reported(lease, call)
            case _ if isinstance(call, ArtifactCall):
                return await artifacts.answer(self._store, lease, call)
            case _ if isinstance(call, PeerCall):
                return await self._answer_gateway(lease, call)
        return Done()

    async def _enroll(self, asked: Asked, hello: calls.Enroll) -> None:
        identity = self._connected.identity
        if hello.runner_id != identity.runner_id:
            raise CompassError(
                Code.PERMISSION_DENIED,
                f"this token is for the runner id {identity.runner_id}; use that id, or make a"
                " token with `compass-runner token create --runner ID`",
            )
        if self._enrolling or self.lease is not None:
            raise CompassError(Code.FAILED_PRECONDITION, "a link enrolls only once")
        self._enrolling = True
        starting = self._router.starting(hello.runner_id)
        try:
            self.lease, known, disowned = await self._store.write(
                transactions.enroll, identity.tenant, hello, starting, self._server_id, self._scope
            )
        finally:
            self._enrolling = False
        features = tuple(each for each in FEATURES if each in hello.features)
        # The reply is queued first, so that no command reaches a runner that has not heard it.
        self._connected.link.reply(asked, calls.Enrolled(known, features, disowned))
        if "batch" in features:
            self._connected.link.allow_batches()
        self._router.attach(self._connected, self.lease, hello, features)
        self._metrics.enrolled(self.lease, known)
        self._signals.catch_up(hello)
        self._store.changes.wake(["runners"])


def _history(db: Connection, lease: Lease, call: calls.FetchTranscript) -> calls.Page:
    session = placement.authorize_placed(db, lease, call.container_name, call.session_id)
    after = max(call.after_seq, session.checkpoint_seq - 1 if call.from_checkpoint else 0)
    entries = archive.page(db, session.id, after, session.last_seq)
    return calls.Page(tuple(entries), bool(entries) and entries[-1].entry_seq < session.last_seq)


def _secrets(db: Connection, lease: Lease, call: calls.FetchSecrets) -> calls.Secrets:
    placement.authorize_placed(db, lease, call.container_name, call.session_id)
    return supplies.read_secrets(db, lease.tenant)
