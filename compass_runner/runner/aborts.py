"""How a `stop` or `remove` gets past a command that is stuck with the container's lock held.

The later command cannot jump the lock's queue, because of `arrival-order`. Instead it requests an
abort as it arrives. The earlier command marks each wait at which it is safe to give up, and such a
wait then has only a few more seconds. So a command whose waits are short still finishes, and one
that is stuck fails with `ABORTED`, undoes its work and releases the lock.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .errors import Aborted

# Seconds for which one wait may hold up a `stop` or `remove`.
PATIENCE = 5


class Abort:
    """The way to abort one command. It may be requested before the command has begun to wait."""

    def __init__(self) -> None:
        self._requested = False
        # The scope of the wait that is under way, and its patience.
        self._wait: tuple[trio.CancelScope, float] | None = None

    def request(self) -> None:
        """Give the current wait, and each later one, a deadline."""
        self._requested = True
        if self._wait is not None:
            scope, patience = self._wait
            scope.deadline = min(scope.deadline, trio.current_time() + patience)

    @contextmanager
    def allowed(self, message: str, *, patience: float = PATIENCE) -> Iterator[None]:
        """Cancel the block and raise `Aborted`, if it lasts `patience` seconds past a request."""
        scope = trio.move_on_after(patience) if self._requested else trio.CancelScope()
        self._wait = scope, patience
        try:
            with scope:
                yield
        finally:
            self._wait = None
        if scope.cancelled_caught:
            raise Aborted(message)


class AbortTable:
    """The unfinished commands of one kind, by container."""

    def __init__(self) -> None:
        self._aborts: dict[str, set[Abort]] = {}

    @contextmanager
    def register(self, name: str) -> Iterator[Abort]:
        """Enter a command for the block. Do so on arrival, before waiting for the lock."""
        abort = Abort()
        self._aborts.setdefault(name, set()).add(abort)
        try:
            yield abort
        finally:
            self._aborts[name].remove(abort)
            if not self._aborts[name]:
                del self._aborts[name]

    def request(self, name: str) -> None:
        """Request the abort of each command that has arrived for this container so far."""
        for abort in self._aborts.get(name, ()):
            abort.request()
