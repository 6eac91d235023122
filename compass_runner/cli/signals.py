"""Handles Ctrl-C, TERM and HUP. The first lets a command clean up; a second stops it at once."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from .._nursery import open_service_nursery
from .failures import Interrupted

T = TypeVar("T")


class ShutdownSignals:
    """Turns signals into cancellations. `first` is the first signal, or None until one comes."""

    def __init__(self) -> None:
        self.first: int | None = None
        self._command_scope = trio.CancelScope()
        self._first_scope: trio.CancelScope | None = None

    @contextmanager
    def until_first(self) -> Iterator[None]:
        """Let the first signal cancel only this block, so that the code after it can clean up.

        Before the block there is nothing to clean up, and any signal cancels the whole command.
        """
        with trio.CancelScope() as self._first_scope:
            yield

    def cancel_at_first(self, scope: trio.CancelScope) -> None:
        """From now on, let the first signal cancel `scope`, which the caller has entered."""
        self._first_scope = scope

    async def _listen(self, receiver: AsyncIterator[int]) -> None:
        self.first = await anext(receiver)
        (self._first_scope or self._command_scope).cancel()
        # A closing terminal sends HUP twice, once itself and once through the shell.
        while await anext(receiver) == signal.SIGHUP:
            pass
        self._command_scope.cancel()


def run_command(command: Callable[[ShutdownSignals], Awaitable[T]]) -> T:
    """Run `command` under Trio, and return its result.

    Raises `Interrupted` if a signal cancels it.
    """

    async def supervise() -> T:
        signals = ShutdownSignals()
        wanted = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            wanted.append(signal.SIGHUP)
        with trio.open_signal_receiver(*wanted) as receiver:
            async with open_service_nursery() as nursery:
                nursery.start_soon(signals._listen, receiver)
                with signals._command_scope:
                    return await command(signals)
        raise Interrupted

    return trio.run(supervise)


def run_service(service: Callable[[ShutdownSignals], Awaitable[None]]) -> None:
    """Run a command that normally ends by a signal, so that this is not an error."""
    with suppress(Interrupted):
        run_command(service)
