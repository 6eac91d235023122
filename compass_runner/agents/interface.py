"""What the runner needs from an agent, and what it gives one.

An `Agent` is launched once for each lifetime of a session, and gives a `Conversation`, which takes
that lifetime's turns. These are protocols, so there is nothing to inherit from::

    class Echo:
        @asynccontextmanager
        async def launch(self, context):
            yield EchoConversation(context.recorder)

    class EchoConversation:
        def __init__(self, recorder):
            self.recorder = recorder

        async def take_turn(self, turn):
            await self.recorder.room()
            self.recorder.record("message", turn_id=turn.id, text=turn.text)
            return Outcome()

An agent's code runs on the runner's Trio event loop, so it must not block.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from attrs import Factory, field, frozen

from ..engines.interface import Container
from .history import History

#: The variable of `AgentContext.env` that names the model to run, if one was chosen. An agent that
#: cannot run that model should raise `CompassError` from `launch`, and not run another.
MODEL_VARIABLE = "COMPASS_MODEL"
#: If the session has a gateway, these variables have the URL of that MCP server and its token.
GATEWAY_URL_VARIABLE, GATEWAY_TOKEN_VARIABLE = "COMPASS_GATEWAY_URL", "COMPASS_GATEWAY_TOKEN"
GATEWAY_NAME = "compass"


@frozen
class Turn:
    """One prompt. Give its `id` as the `turn_id` of each entry that belongs to it."""

    id: str
    #: The prompt as it was sent, with no secret masked.
    text: str
    #: Fields for the `turn_end` entry, like `Outcome.extra`. What the agent puts here is recorded
    #: even if the turn is cancelled or crashes.
    extra: dict[str, object] = field(factory=dict, eq=False)


@frozen
class Outcome:
    """How a turn ended, as the fields of its `turn_end` entry. `Outcome()` means success.

    Raises `TypeError` if a field has the wrong type.
    """

    #: `end_turn` if the agent finished, and otherwise `error` or a reason of the agent's own.
    stop_reason: str = "end_turn"
    #: The exit code of the turn's process, if it had one. Any but 0 fails a plan's step.
    exit_code: int | None = None
    #: What went wrong, for a person to read.
    message: str | None = None
    #: Further fields, as JSON values. Plans read these:
    #:
    #: - `usage` maps names, such as `cost`, to numbers, and `currency` is that of the cost.
    #: - `denied` lists what the agent was not permitted to do.
    #: - `cause` says why the provider refused a failed turn. With `auth` (a missing or refused key)
    #:   or `billing` (no credit), the plan pauses. With `quota` (a rate or usage limit) or `outage`
    #:   (the provider is overloaded, failing or unreachable), the step waits.
    #: - `retry_after` is the seconds from now until the time at which the provider said to try
    #:   again. Leave it out if the provider gave none.
    extra: Mapping[str, object] = Factory(dict)

    def __attrs_post_init__(self) -> None:
        for name, expected, described in _OUTCOME_FIELDS:
            if not isinstance(value := getattr(self, name), expected):
                raise TypeError(f"Outcome.{name} must be {described}, not {type(value).__name__}")


_OUTCOME_FIELDS: list[tuple[str, tuple[type, ...], str]] = [
    ("stop_reason", (str,), "a str"),
    ("exit_code", (int, type(None)), "an int or None"),
    ("message", (str, type(None)), "a str or None"),
    ("extra", (Mapping,), "a mapping"),
]


class TextSink(Protocol):
    """One stream of text, which may arrive in pieces of any size."""

    def write(self, text: str) -> None:
        """Record a piece. An end that could be the beginning of a secret is held back."""

    def close(self) -> None:
        """Record what was held back. Call this before the turn ends, also if it is cancelled."""


class Recorder(Protocol):
    """Adds entries to the session's transcript, with its secrets masked.

    Recording never waits, so what was read from an agent cannot be lost to a cancellation. The
    back-pressure comes first: `await room()`, then read, then record.
    """

    async def room(self) -> None:
        """Wait while the spool is full."""

    def record(self, type: str, *, checkpoint: bool = False, **fields: object) -> None:
        """Add one entry, whose fields are JSON values.

        Clients show the `text` of a `message` or `output` entry, and servers store any other type
        as it is. With `checkpoint`, the history of later lifetimes begins at this entry.

        Raises `TypeError` or `ValueError` for a value that is not JSON, and `ValueError` for the
        types that only the runner records: `lifetime_start`, `prompt`, `turn_end`, `lifetime_end`.
        """

    def text(self, type: str, **fields: object) -> TextSink:
        """Open a stream that becomes entries with these fields and a `text`.

        Use it for text that is long or comes in pieces, as it masks a secret that spans two.
        """

    def hide(self, values: Iterable[str]) -> None:
        """Mask these secrets too, from now on."""

    def mask(self, text: str) -> str:
        """Return the text masked. Do this before shortening it, as half a secret is not found."""


class AgentContext(Protocol):
    """What an agent is given for one lifetime."""

    @property
    def container(self) -> Container:
        """The session's container, which has its `workspace` and can `spawn` processes there."""

    @property
    def recorder(self) -> Recorder:
        """Where to report what the agent says and does. It works until `launch` has been left."""

    @property
    def env(self) -> Mapping[str, str]:
        """The variables for each process. Read it anew each time, since secrets rotate."""

    @property
    def grace(self) -> float:
        """The seconds between asking a process to end and killing it."""

    @property
    def history(self) -> History:
        """What earlier lifetimes said. It is empty unless the session was resumed or reloaded."""

    @property
    def stopping(self) -> bool:
        """Whether the runner is ending this lifetime, in which case an exit is not a crash."""


class Conversation(Protocol):
    """A launched agent, which is given one turn at a time."""

    async def take_turn(self, turn: Turn) -> Outcome:
        """Do what the turn asks, record the answer, and return how it ended.

        A `cancel` or `stop` cancels this call. It should then end the turn's work within the grace,
        record its last output, and let `trio.Cancelled` through.

        If it raises `CompassError` or `OSError`, or returns something that is not an `Outcome`, the
        turn ends with `error` and the session continues. Any other exception also makes the session
        `ERRORED`.
        """


class Agent(Protocol):
    """One object serves all sessions at once, so keep their state in the `Conversation`."""

    def launch(self, context: AgentContext) -> AbstractAsyncContextManager[Conversation]:
        """Start the agent for one lifetime, and give its conversation once it is ready.

        An exception before that fails the `start` or `reload`, with its own code and message if it
        is a `CompassError`. A later one, from a task of the agent's, makes the session `ERRORED`.

        When a session stops, the runner cancels the turn, ends the container's processes, and
        then leaves this block normally, so that the agent can record what they last wrote. Cancel
        your own tasks then. The block itself is cancelled if it outlasts the grace by ten seconds,
        if a `stop` aborts the launch, or if the runner is cancelled.
        """
