"""Ctrl-C, TERM and HUP. The first lets a command wind down; the second stops it at once."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from .._nursery import open_service_nursery
from .failures import Interrupted

T = TypeVar("T")


class Signals:
    def __init__(self) -> None:
        self.first: int | None = None
        self._everything = trio.CancelScope()
        self._gentle: trio.CancelScope | None = None

    @contextmanager
    def until_first(self) -> Iterator[None]:
        """The first signal cancels only this block, so that the code after it can wind down.

        Before the block there is nothing to wind down, and any signal cancels the whole command.
        """
        with trio.CancelScope() as self._gentle:
            yield

    async def _listen(self, receiver: AsyncIterator[int]) -> None:
        self.first = await anext(receiver)
        (self._gentle or self._everything).cancel()
        # A closing terminal sends HUP twice, once itself and once through the shell.
        while await anext(receiver) == signal.SIGHUP:
            pass
        self._everything.cancel()


def run_command(command: Callable[[Signals], Awaitable[T]]) -> T:
    """Run a command under Trio. One that a signal cuts short has failed."""

    async def supervise() -> T:
        signals = Signals()
        wanted = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            wanted.append(signal.SIGHUP)
        with trio.open_signal_receiver(*wanted) as receiver:
            async with open_service_nursery() as nursery:
                nursery.start_soon(signals._listen, receiver)
                with signals._everything:
                    return await command(signals)
        raise Interrupted

    return trio.run(supervise)


def run_service(service: Callable[[Signals], Awaitable[None]]) -> None:
    """Run a command whose normal end is a signal."""
    with suppress(Interrupted):
        run_command(service)
