"""Where each session is, and where it will be once every command that has arrived has run."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from attrs import Factory, define, field

from ..agents.masking import Masker
from ..engines.interface import Container
from ..protocol.commands import SessionStatus, State
from .lifetime import Lifetime


@define(eq=False)
class Session:
    id: str
    container: Container
    agent: str
    env: dict[str, str] = field(factory=dict, repr=False)
    masker: Masker = Factory(Masker)
    # `None` after a failed reload, or if the last one died with an earlier runner.
    lifetime: Lifetime | None = None
    launching: bool = False
    # Our variables for the current lifetime, which secrets and `env` do not override.
    given: dict[str, str] = Factory(dict)
    config_version: int = 0
    secrets_version: int = 0
    # A config refresh has stopped it and not yet brought it back.
    refresh_owed: bool = False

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
    """A command, arrived and unfinished, that begins or ends a lifetime."""

    container_name: str
    begins: bool
    earlier: tuple["Transition", ...]
    done: trio.Event = Factory(trio.Event)
    # The scope of its wait for the last lifetime's entries, which a later `stop` cancels.
    drain: trio.CancelScope = Factory(trio.CancelScope)
    # By when its agent must be ready.
    deadline: float = math.inf


class SessionTable:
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
        """It takes the place of whichever `ERRORED` sessions had its id or its container."""
        for old in (self.get(session.id), self.in_container(session.container.name)):
            if old is not None:
                self.forget(old)
        self._by_id[session.id] = self._by_container[session.container.name] = session

    def forget(self, session: Session) -> None:
        if self.get(session.id) is session:
            del self._by_id[session.id], self._by_container[session.container.name]

    def home(self, session_id: str) -> str | None:
        """The container in whose line a command for this session belongs."""
        if line := self._expected.get(session_id):
            return line[-1].container_name
        session = self.get(session_id)
        return session.container.name if session else None

    def bound_for(self, name: str) -> list[str]:
        """The sessions whose home is this container."""
        ids = set(self._expected_in.get(name, ()))
        if session := self.in_container(name):
            ids.add(session.id)
        return [each for each in ids if self.home(each) == name]

    def will_be_live(self, session_id: str) -> bool:
        if line := self._expected.get(session_id):
            return line[-1].begins
        session = self.get(session_id)
        return session is not None and session.live

    def expects(self, session_id: str) -> bool:
        return session_id in self._expected

    async def settled(self, session_id: str) -> None:
        while line := self._expected.get(session_id):
            await line[-1].done.wait()

    @contextmanager
    def expect(self, session_id: str, name: str, *, begins: bool) -> Iterator[Transition]:
        """Reserve a session on arrival, so that the commands behind know where to queue."""
        line = self._expected.setdefault(session_id, [])
        # Those in our own container's line are ahead of us there anyway.
        elsewhere = tuple(each for each in line if each.container_name != name)
        transition = Transition(name, begins, elsewhere)
        if not begins:
            for each in line:
                each.drain.cancel()
        line.append(transition)
        here = self._expected_in.setdefault(name, Counter())
        here[session_id] += 1
        try:
            yield transition
        finally:
            transition.done.set()
            line.remove(transition)
            if not line:
                del self._expected[session_id]
            here[session_id] -= 1
            if not here[session_id]:
                del here[session_id]
            if not here:
                del self._expected_in[name]

    def status(self, session_id: str) -> SessionStatus | None:
        session = self.get(session_id)
        if session is None or not session.live:
            for each in self._expected.get(session_id, ()):
                if each.begins:
                    return SessionStatus(session_id, each.container_name, State.STARTING)
        return SessionStatus(session_id, session.container.name, session.state) if session else None

    def statuses(self) -> tuple[SessionStatus, ...]:
        return tuple(filter(None, map(self.status, self._by_id | self._expected)))
