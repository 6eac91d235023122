"""Begins a lifetime: drain, bind, history, config and secrets, and only then the agent.

All of that happens under the container's lock, so a later `stop` or `remove` may abort each wait
but the one for the bind's reply. A bind that has been sent cannot be taken back, and its reply says
whether the runner now holds the session. If it does, a failed launch still writes a
`lifetime_start` and a `lifetime_end`, because only the latter gives that hold back.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import trio

from ..agents.history import History
from ..agents.interface import Agent
from ..protocol.calls import Secrets
from ..protocol.errors import Code, CompassError, as_refusal
from .errors import Aborted, TurnAlreadyTaken
from .inputs import SessionInputs
from .lifetime import Lifetime
from .options import RunnerOptions
from .sessions import Session, Transition
from .spool.log import LifetimeLog
from .spool.spool import Spool
from .uplink import Uplink

DRAIN_TIMEOUT = 60


class Launcher:
    """Runs each lifetime as a task in `nursery`, which outlives every link."""

    def __init__(
        self,
        agents: Mapping[str, Agent],
        spool: Spool,
        uplink: Uplink,
        inputs: SessionInputs,
        options: RunnerOptions,
        nursery: trio.Nursery,
    ) -> None:
        self._agents = agents
        self._spool = spool
        self._uplink = uplink
        self._inputs = inputs
        self._options = options
        self._nursery = nursery
        self._launching: set[str] = set()
        # Maps each lifetime whose task is running to the id of its session.
        self.running: dict[Lifetime, str] = {}

    def check(self, agent: str) -> None:
        """Refuse now what would fail later, before anything is bound."""
        if agent not in self._agents:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"this runner has no agent {agent!r}; it has {', '.join(sorted(self._agents))}",
            )
        self._spool.check_writable()

    @contextmanager
    def slot(self, session_id: str) -> Iterator[None]:
        """Keep the session's place under `--max-sessions` while it has no running lifetime."""
        limit = self._options.max_sessions
        if (
            limit is not None
            and len({*self.running.values(), *self._launching} - {session_id}) >= limit
        ):
            raise CompassError(
                Code.RESOURCE_EXHAUSTED,
                f"this runner has its {limit} sessions; stop one, or raise --max-sessions",
            )
        self._launching.add(session_id)
        try:
            yield
        finally:
            self._launching.discard(session_id)

    async def launch(
        self,
        session: Session,
        transition: Transition,
        *,
        resume: bool,
        no_secrets: bool = False,
        for_turn: str | None = None,
    ) -> None:
        """Give the session a running agent. If this raises or is cancelled, no agent is left.

        The caller holds the container's lock and has made every check that could refuse, which
        is `bind-after-accept`: a bind moves the base, and would leave a hole in the transcript
        of a lifetime that is still running.

        A resume raises `TurnAlreadyTaken`, and launches nothing, if its history has `for_turn`.
        """
        if resume:
            await self._drain(session.id, transition)
        with _waiting_for("the reply to enroll", transition):
            await self._uplink.wait_enrolled()
        if resume:
            await self._uplink.bind(session.container.name, session.id)

        def new_log(on_lost: Callable[[str], None] | None = None) -> LifetimeLog:
            log = self._spool.new_log(session.id, session.container.name, session.agent, on_lost)
            log.add({"type": "lifetime_start", "agent": session.agent, "resumed": resume})
            return log

        history = History(session.agent)
        try:
            env, config_version = await self._prepare(
                session, transition, history, resume, no_secrets, for_turn
            )
        except Exception as error:
            refusal = as_refusal(error, "preparing the container")
            if resume:
                log = new_log()
                log.end(_end_reason(error), refusal.message)
                log.begin()
            raise error if isinstance(error, TurnAlreadyTaken) else refusal from None

        agent, grace = self._agent_for(session), self._options.stop_grace
        lifetime = Lifetime(agent, session.container, new_log, session.masker, env, grace, history)
        for phrase in session.refused_in_set_up:
            lifetime.refusals.add(phrase)
        session.refused_in_set_up = ()
        self.running[lifetime] = session.id
        self._nursery.start_soon(self._run, lifetime)
        try:
            with _waiting_for("its agent", transition):
                await lifetime.launched()
            await self._inputs.guard_secrets(session)  # The agent has added its own keys.
        except BaseException as error:
            await lifetime.stop(_end_reason(error))
            # A cancelled launch writes nothing, since its command will be sent again.
            if resume and isinstance(error, Exception):
                lifetime.log.begin()
            raise
        lifetime.log.begin()
        session.lifetime, session.config_version = lifetime, config_version
        session.refresh_owed = False

    def _agent_for(self, session: Session) -> Agent:
        if not session.gateway:
            return self._agents[session.agent]
        from .gateway.agent import GatewayAgent  # Most runners never need it.

        return GatewayAgent(session, self._agents, self._uplink, self._options.relay_timeout)

    async def _drain(self, session_id: str, transition: Transition) -> None:
        """`drain-before-bind`: an old entry stored after the bind would get the new base."""
        if session_id not in self._spool.logs:
            return
        stopped = "stopped while its last entries were being stored"
        with trio.move_on_after(DRAIN_TIMEOUT), transition.abort.allowed(stopped, patience=0):
            await self._spool.drained(session_id)
            return
        raise CompassError(
            Code.UNAVAILABLE, "the server has not yet stored the session's last entries; retry"
        )

    async def _prepare(
        self,
        session: Session,
        transition: Transition,
        history: History,
        resume: bool,
        no_secrets: bool,
        for_turn: str | None,
    ) -> tuple[dict[str, str], int]:
        """Put the agent's files in place. Returns its environment and the config's version."""
        session.runner_env["COMPASS_SESSION"] = session.id
        if session.gateway:
            await self._inputs.note_base_commit(session)
        if resume:
            with _waiting_for("its history", transition):
                await self._inputs.put_history(session, history, for_turn)
        with _waiting_for("the config", transition):
            config_version = await self._inputs.put_config(session)
        with _waiting_for("its secrets", transition):
            secrets = Secrets(0, {}) if no_secrets else await self._inputs.fetch_secrets(session)
            return await self._inputs.put_secrets(session, secrets), config_version

    async def _run(self, lifetime: Lifetime) -> None:
        try:
            await lifetime.run()
        finally:
            del self.running[lifetime]


@contextmanager
def _waiting_for(what: str, transition: Transition) -> Iterator[None]:
    """End the block with an error if the transition is aborted or passes its deadline.

    A cancellation from outside would not do, as that looks like a lost link and ends no lifetime.
    """
    stopped = f"stopped while it waited for {what}"
    with trio.move_on_at(transition.deadline) as scope, transition.abort.allowed(stopped):
        yield
    if scope.cancelled_caught:
        raise CompassError(Code.INTERNAL, f"it waited too long for {what}; reload the session")


def _end_reason(error: BaseException) -> str:
    return "stopped" if isinstance(error, Aborted) else "error"
