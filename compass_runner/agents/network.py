"""Keeps a container's proxy open while something runs there, and collects what it refuses."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol, runtime_checkable

from ..engines.interface import Container, LimitsHosts

MAX_REFUSALS = 10
_MORE = f"connecting to more hosts than these {MAX_REFUSALS} (each needs --allow-host)"


@runtime_checkable
class HasProviders(Protocol):
    """An agent may implement this too. Otherwise it reaches only the hosts that are listed."""

    def provider_urls(self, session_env: Mapping[str, str]) -> Sequence[str]:
        """Return the URLs of its models. A session's variables must not be able to add any."""


class Refusals:
    """The first few different refusals since the last `take`. `on_new` is told of each."""

    def __init__(self, on_new: Callable[[str], None] = lambda _: None) -> None:
        self._on_new = on_new
        self._phrases: list[str] = []

    def add(self, phrase: str) -> None:
        if phrase not in self._phrases and _MORE not in self._phrases:
            self._phrases.append(phrase if len(self._phrases) < MAX_REFUSALS else _MORE)
            self._on_new(self._phrases[-1])

    def take(self) -> list[str]:
        taken, self._phrases = self._phrases, []
        return taken

    def added_to(self, message: str) -> str:
        """Return the message of a failure, with the refusals that may have caused it."""
        if not self._phrases:
            return message
        return f"{message}\nThe proxy refused {'; '.join(self._phrases)}"


def open_network(
    container: Container,
    refusals: Refusals,
    agent: object = None,
    env: Mapping[str, str] | None = None,
) -> AbstractAsyncContextManager[None]:
    """Let the container reach its allowed hosts during the block, and the providers of `agent`."""
    if not isinstance(container, LimitsHosts):
        return nullcontext()
    providers = agent.provider_urls(env or {}) if isinstance(agent, HasProviders) else ()
    return container.open_proxy(providers, refusals.add)
