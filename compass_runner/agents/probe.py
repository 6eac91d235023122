"""Find out whether an agent can start, by starting it in a container that is then deleted."""

import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

import trio
from attrs import Factory, frozen

from ..engines.interface import Container, Engine
from ..protocol.errors import Code, CompassError, as_refusal
from .command import NotInstalled
from .history import History
from .interface import Agent, Recorder, TextSink
from .masking import Masker
from .network import Refusals, open_network

_READY_SECONDS, _CLEAN_UP = 90, 30


class _NullRecorder:
    """A recorder, and its own text sink, that drops everything but can still mask."""

    def __init__(self) -> None:
        self._masker = Masker()

    async def room(self) -> None:
        await trio.lowlevel.checkpoint()

    def record(self, type: str, *, checkpoint: bool = False, **fields: object) -> None:
        pass

    def text(self, type: str, **fields: object) -> TextSink:
        return self

    def write(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass

    def hide(self, values: Iterable[str]) -> None:
        self._masker.learn(values)

    def mask(self, text: str) -> str:
        return self._masker.mask(text)


@frozen
class _ProbeContext:
    """The `AgentContext` of an agent that is launched only to check it."""

    container: Container
    recorder: Recorder
    env: Mapping[str, str]
    grace: float = 0
    history: History = Factory(History)
    stopping: bool = True


@asynccontextmanager
async def scratch_container(engine: Engine) -> AsyncIterator[Container]:
    """Give a container that is deleted when the block ends, even if it is cancelled.

    It is never committed, so after a crash `Engine.recover` deletes it.
    """
    container = await engine.create(f"probe-{secrets.token_hex(6)}")
    try:
        yield container
    finally:
        with trio.move_on_after(_CLEAN_UP, shield=True):
            await container.destroy()


async def probe(engine: Engine, agent: Agent, env: Mapping[str, str]) -> CompassError | None:
    """Return why the agent cannot start, or `None`. It gets no prompt, so nothing is spent."""
    result = await _start_once(engine, agent, env)
    return result if isinstance(result, CompassError) else None


async def _start_once(engine: Engine, agent: Agent, env: Mapping[str, str]) -> CompassError | str:
    recorder, refusals = _NullRecorder(), Refusals()
    try:
        with trio.move_on_after(_READY_SECONDS):
            async with (
                scratch_container(engine) as container,
                open_network(container, refusals),
                agent.launch(_ProbeContext(container, recorder, env)) as conversation,
            ):
                return str(getattr(conversation, "version", ""))
    except NotInstalled as missing:
        return missing
    except Exception as error:
        refusal = as_refusal(error, "starting it")
        return CompassError(refusal.code, recorder.mask(refusals.added_to(refusal.message)))
    fix = "run its command yourself to see what it waits for"
    return CompassError(
        Code.FAILED_PRECONDITION,
        recorder.mask(refusals.added_to(f"it was not ready in {_READY_SECONDS} s; {fix}")),
    )


async def probe_all(
    engine: Engine, agents: Mapping[str, Agent], env: Mapping[str, str]
) -> dict[str, CompassError | str]:
    """Probe all the agents at once. Return by name why each cannot start, or else its version.

    The version is empty if the agent gives none.
    """
    found: dict[str, CompassError | str] = dict.fromkeys(agents, "")

    async def one(name: str) -> None:
        found[name] = await _start_once(engine, agents[name], env)

    async with trio.open_nursery() as nursery:
        for name in agents:
            nursery.start_soon(one, name)
    return found
