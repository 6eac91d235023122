"""Where each session is, and where it will be once every command that has arrived has run.

Locks belong to containers, but `prompt`, `stop` and `reload` name only a session. A server may send
them right behind a `start` that has not run yet, or behind a resume that moves the session to
another container. To keep `arrival-order`, each must join the queue of the right lock on arrival.

So the table has two parts. One holds the sessions that exist, and changes only when a command takes
effect. The other holds each session's transitions: the commands that will begin or end a lifetime,
and have arrived but not finished. `expect` adds one before the command's first checkpoint. The last
transition says where the session is going, which is its `home`, and whether it will be live there.

A transition can fail, so these answers are only predictions, and a command looks again once it has
the lock. Two locks do not order their holders, so a `start` also waits for the session's `earlier`
transitions in other containers. It waits only for commands that arrived before it, so there is no
cycle.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio
from attrs import Factory, define, field

from ..agents.masking import Masker
from ..engines.interface import Container
from ..protocol.commands import SessionStatus, State
from .aborts import Abort
from .lifetime import Lifetime


@define(eq=False)
class Session:
    """What the runner knows of one session. A reload keeps it, and replaces its lifetime."""

    id: str
    container: Container
    agent: str
    env: dict[str, str] = field(factory=dict, repr=False)
    # The groups of tools that its gateway has. With none, it has no gateway.
    gateway: tuple[str, ...] = ()
    # The commit that its peers begin at, if it has a gateway and a clone.
    base_commit: str | None = None
    # The hosts that its container's set-up was refused, until its first turn reports them.
    refused_in_set_up: Sequence[str] = ()
    masker: Masker = Factory(Masker)
    # It is `None` after a failed reload, or if the last one died with an earlier runner.
    lifetime: Lifetime | None = None
    launching: bool = False
    # The variables that the runner sets, which secrets and `env` do not override.
    runner_env: dict[str, str] = Factory(dict)
    config_version: int = 0
    secrets_version: int = 0
    # Whether a config refresh has stopped it and not yet restarted it.
    refresh_owed: bool = False
    # Whether a `begin` has started it, and the id of that command until its turn is on disk.
    stops_when_idle: bool = False
    awaited_turn: str | None = None

    @property
    def state(self) -> State:
        if self.launching:
            return State.STARTING
        return State.ERRORED if self.lifetime is None else self.lifetime.state

    @property
    def live(self) -> bool:
        return self.state != State.ERRORED


@define(eq=False)
class Transition:
    """A command that begins or ends a lifetime, from its arrival until it has finished."""

    container_name: str
    begins: bool
    # The session's unfinished transitions in other containers.
    earlier: tuple["Transition", ...]
    done: trio.Event = Factory(trio.Event)
    # A later `stop` or `remove` requests this.
    abort: Abort = Factory(Abort)
    # The time by which its agent must be ready.
    deadline: float = math.inf


class SessionTable:
    """The sessions of one runner, and their transitions. Only `settled` ever waits."""

    def __init__(self) -> None:
        self._by_id: dict[str, Session] = {}
        self._by_container: dict[str, Session] = {}
        self._expected: dict[str, list[Transition]] = {}
        self._expected_in: dict[str, Counter[str]] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._by_id.values()))

    def get(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def in_container(self, name: str) -> Session | None:
        return self._by_container.get(name)

    def add(self, session: Session) -> None:
        """Add a session, in place of any `ERRORED` ones that have its id or its container."""
        for old in (self.get(session.id), self.in_container(session.container.name)):
            if old is not None:
                self.forget(old)
        self._by_id[session.id] = self._by_container[session.container.name] = session

    def forget(self, session: Session) -> None:
        if self.get(session.id) is session:
            del self._by_id[session.id], self._by_container[session.container.name]

    def home(self, session_id: str) -> str | None:
        """Return the container whose lock a command for this session must take."""
        if queue := self._expected.get(session_id):
            return queue[-1].container_name
        session = self.get(session_id)
        return session.container.name if session else None

    def bound_for(self, name: str) -> list[str]:
        """Return the sessions whose home is this container."""
        ids = set(self._expected_in.get(name, ()))
        if session := self.in_container(name):
            ids.add(session.id)
        return [each for each in ids if self.home(each) == name]

    def will_be_live(self, session_id: str) -> bool:
        """Return whether the session will be live if all of its transitions succeed."""
        if queue := self._expected.get(session_id):
            return queue[-1].begins
        session = self.get(session_id)
        return session is not None and session.live

    def expects(self, session_id: str) -> bool:
        return session_id in self._expected

    async def settled(self, session_id: str) -> None:
        """Wait until the session has no transition."""
        while queue := self._expected.get(session_id):
            await queue[-1].done.wait()

    @contextmanager
    def expect(
        self, session_id: str, name: str, *, begins: bool, abort: bool = False
    ) -> Iterator[Transition]:
        """Announce a transition for the block, so that later commands know where to queue.

        With `abort`, it requests the abort of all those before it.
        """
        queue = self._expected.setdefault(session_id, [])
        # Those in the same container are ahead in its lock's queue anyway.
        elsewhere = tuple(each for each in queue if each.container_name != name)
        transition = Transition(name, begins, elsewhere)
        if abort:
            for each in queue:
                each.abort.request()
        queue.append(transition)
        here = self._expected_in.setdefault(name, Counter())
        here[session_id] += 1
        try:
            yield transition
        finally:
            transition.done.set()
            queue.remove(transition)
            if not queue:
                del self._expected[session_id]
            here[session_id] -= 1
            if not here[session_id]:
                del here[session_id]
            if not here:
                del self._expected_in[name]

    def status(self, session_id: str) -> SessionStatus | None:
        """Return the session's status. It is `STARTING` from the arrival of its `start`."""
        session = self.get(session_id)
        if session is None or not session.live:
            for each in self._expected.get(session_id, ()):
                if each.begins:
                    return SessionStatus(session_id, each.container_name, State.STARTING)
        return SessionStatus(session_id, session.container.name, session.state) if session else None

    def statuses(self) -> tuple[SessionStatus, ...]:
        return tuple(filter(None, map(self.status, self._by_id | self._expected)))
