"""Keeps a container's proxy open while something runs there, and collects what it refuses."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from ..engines.interface import Container, LimitsHosts

MAX_REFUSALS = 10
_MORE = f"connecting to more hosts than these {MAX_REFUSALS} (each needs --allow-host)"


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


def open_network(container: Container, refusals: Refusals) -> AbstractAsyncContextManager[None]:
    """Let the container reach its allowed hosts during the block."""
    if isinstance(container, LimitsHosts):
        return container.open_proxy(refusals.add)
    return nullcontext()
