"""What the runner needs from an agent, and what it gives one."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from attrs import Factory, field, frozen

from ..engines.interface import Container
from .history import History


@frozen
class Turn:
    id: str
    text: str
    # Like `Outcome.extra`, for what must reach `turn_end` after a cancel or a crash too.
    extra: dict[str, object] = field(factory=dict, eq=False)


@frozen
class Outcome:
    """How a turn ended: the fields of its `turn_end` entry."""

    stop_reason: str = "end_turn"
    exit_code: int | None = None
    message: str | None = None
    # Further fields: `usage`, `denied`, and `cause`, which is `auth` or `quota`.
    extra: Mapping[str, object] = Factory(dict)


class TextSink(Protocol):
    """One stream of text, which may arrive in pieces of any size."""

    def write(self, text: str) -> None: ...

    def close(self) -> None:
        """Record the end of the text, which was held back in case it began a secret."""


class Recorder(Protocol):
    """The way into the transcript. Secrets are masked on the way.

    Recording never waits, so what was read from an agent cannot be lost to a cancellation. The
    back-pressure comes first: `await room()`, then read, then record.
    """

    async def room(self) -> None:
        """Wait while the spool is full."""

    def record(self, type: str, *, checkpoint: bool = False, **fields: object) -> None:
        """Add one entry."""

    def text(self, type: str, **fields: object) -> TextSink:
        """A stream that becomes entries with these fields and a `text`."""

    def hide(self, values: Iterable[str]) -> None:
        """Mask these secrets too, from now on."""

    def mask(self, text: str) -> str:
        """For text that is to be shortened, since half a secret would not be recognized."""


class AgentContext(Protocol):
    """Where an agent lives for one lifetime."""

    @property
    def container(self) -> Container: ...

    @property
    def recorder(self) -> Recorder: ...

    @property
    def env(self) -> Mapping[str, str]:
        """For each process it spawns. Read it anew each time, since secrets rotate."""

    @property
    def grace(self) -> float:
        """Seconds between asking a process to end and killing it."""

    @property
    def history(self) -> History:
        """What earlier lifetimes said. Empty unless the session was resumed or reloaded."""

    @property
    def stopping(self) -> bool:
        """Whether the runner is ending this lifetime, so that an exit is no crash."""


class Conversation(Protocol):
    async def take_turn(self, turn: Turn) -> Outcome:
        """Do what the turn asks. Turns come one at a time.

        If cancelled, end the turn's work within the grace and record its last output. A turn that
        cannot begin raises `CompassError` or `OSError` and the session lives on; any other
        exception makes the session `ERRORED`.
        """


class Agent(Protocol):
    def launch(self, context: AgentContext) -> AbstractAsyncContextManager[Conversation]:
        """Start the agent, for one lifetime. An exception from its tasks ends that lifetime.

        When a session stops, the runner cancels the turn, ends the container's processes, and
        then leaves this block normally, so that the agent can record what they last wrote.
        """
