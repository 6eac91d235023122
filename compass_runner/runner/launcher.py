"""Begins a lifetime: drain, bind, history, config and secrets, and only then the agent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import trio

from ..agents.history import History
from ..agents.interface import Agent
from ..protocol.calls import BindLifetime
from ..protocol.errors import Code, CompassError, as_refusal
from .inputs import SessionInputs
from .lifetime import Lifetime
from .options import RunnerOptions
from .sessions import Session, Transition
from .spool.spool import LifetimeLog, Spool
from .uplink import Uplink

DRAIN_TIMEOUT = 60


class Launcher:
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
        # Each with its session's id.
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

    async def launch(self, session: Session, transition: Transition, *, resume: bool) -> None:
        """Give the session a running agent, or raise and leave none.

        The caller holds the container's lock and has made every check that could refuse, which
        is `bind-after-accept`: a bind moves the base, and would leave a hole in the transcript
        of a lifetime that is still running.
        """
        if resume:
            await self._drain(session.id, transition)
            bind = BindLifetime(session.container.name, session.id)
            await self._uplink.call(bind, "bind the session")
        log = self._spool.new_log(session.id, session.container.name, session.agent)
        lifetime, config_version = await self._prepare(session, log, resume, transition)
        self.running[lifetime] = session.id
        self._nursery.start_soon(self._run, lifetime)
        try:
            with _in_time(transition):
                await lifetime.launched()
        except BaseException as error:
            await lifetime.stop("error")
            if resume and isinstance(error, Exception):
                log.begin()  # The bind took a hold, which only a `lifetime_end` gives back.
            raise
        log.begin()
        session.lifetime, session.config_version = lifetime, config_version
        session.refresh_owed = False
        # So that a runner killed right after answering still knows the session when it is back.
        with trio.move_on_after(5, shield=True):
            await log.synced()

    async def _drain(self, session_id: str, transition: Transition) -> None:
        """`drain-before-bind`: an old entry stored after the bind would get the new base."""
        if session_id not in self._spool.logs:
            return
        with trio.move_on_after(DRAIN_TIMEOUT), transition.drain:
            await self._spool.drained(session_id)
            return
        if transition.drain.cancelled_caught:
            raise CompassError(Code.ABORTED, "stopped while its last entries were being stored")
        raise CompassError(
            Code.UNAVAILABLE, "the server has not yet stored the session's last entries; retry"
        )

    async def _prepare(
        self, session: Session, log: LifetimeLog, resume: bool, transition: Transition
    ) -> tuple[Lifetime, int]:
        log.add({"type": "lifetime_start", "agent": session.agent, "resumed": resume})
        session.given["COMPASS_SESSION"] = session.id
        history = History(session.agent)
        try:
            with _in_time(transition):
                if resume:
                    await self._inputs.put_history(session, history)
                config_version = await self._inputs.put_config(session)
                env = await self._inputs.put_secrets(session)
        except Exception as error:
            refusal = as_refusal(error, "preparing the container")
            if resume:
                log.end("error", refusal.message)
                log.begin()
            raise refusal from None
        agent, grace = self._agents[session.agent], self._options.stop_grace
        lifetime = Lifetime(agent, session.container, log, session.masker, env, grace, history)
        return lifetime, config_version

    async def _run(self, lifetime: Lifetime) -> None:
        try:
            await lifetime.run()
        finally:
            del self.running[lifetime]


@contextmanager
def _in_time(transition: Transition) -> Iterator[None]:
    # An error, not a cancel from outside: that passes for a lost link and ends no lifetime.
    with trio.move_on_at(transition.deadline) as scope:
        yield
    if scope.cancelled_caught:
        raise CompassError(Code.INTERNAL, "the agent was not ready in time; reload the session")
