"""The receive loop, which runs every command in a task of its own.

    Dispatcher.run
    └─ cancel scope with a cause     the first failure cancels everything below
       └─ nursery                    `run` returns only after all of these have ended
          ├─ receive loop            reads commands and starts tasks, and never waits for one
          ├─ one task per command    calls the handler, and sends its result into a channel
          ├─ writer                  receives from that channel, and writes to the connection
          └─ background tasks        whatever else should last as long as the connection

It makes these guarantees. A comment with the same name marks the code for each.

`no-head-of-line`
    A slow command delays no other. There is no pool, since k slow commands would fill a pool of k.
`arrival-order`
    Commands enter the handler in the order in which they arrived.
`contained-failure`
    An exception in a command becomes that command's result, and cancels no other task.
`single-writer`
    Only the writer sends, so no command waits for the peer and no two sends overlap.
`cause-first`
    If the connection fails, `run` raises the first failure, even if a clean end of stream follows.
`no-leaks`
    However the loop ends, every task is cancelled and has finished before `run` returns.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Generic, Protocol, Self, TypeVar

import trio

Command = TypeVar("Command")
Result = TypeVar("Result")
Received = TypeVar("Received", covariant=True)
Sent = TypeVar("Sent", contravariant=True)


class Connection(Protocol[Received, Sent]):
    """What a dispatcher reads commands from and writes results to.

    One task calls `receive` and another calls `send`. Any exception from either, apart from the
    `trio.EndOfChannel` of `receive`, ends the dispatcher and is raised by `Dispatcher.run`.
    Whoever opened the connection closes it, after `run` has ended.
    """

    async def receive(self) -> Sequence[Received]:
        """Wait for the next commands. Raises `trio.EndOfChannel` after a clean close."""

    async def send(self, results: Sequence[Sent], /) -> None:
        """Send these results in order. It should raise if the peer stops reading for too long."""


class BacklogExceeded(Exception):
    """The peer has too many commands running, or has left too many results unread."""


class CauseScope:
    """A cancel scope that remembers why it was cancelled, and raises that when its block ends.

    A plain `trio.CancelScope` ends its block quietly, so a failure would look like a clean finish.
    Any other exception that leaves the block, such as an outer scope's `Cancelled`, propagates
    instead of the cause.
    """

    def __init__(self) -> None:
        self._scope = trio.CancelScope()
        self._cause: Exception | None = None

    def cancel(self, cause: Exception) -> None:
        """Cancel the block. The first cause is kept, as later ones are usually its effects."""
        if self._cause is None:
            self._cause = cause
        self._scope.cancel(str(cause))

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        caught = self._scope.__exit__(kind, error, traceback)
        if self._cause is not None and (caught or error is None):
            context = self._cause.__context__
            try:
                raise self._cause
            finally:
                self._cause.__context__ = context  # Or `raise` would make it our own `Cancelled`.


class Dispatcher(Generic[Command, Result]):
    """Serves one connection. Call `run` only once.

    A peer that has more than `max_commands` running loses the connection. Pausing the receive loop
    instead would also hold back the command that could end the others, such as a `stop`.
    """

    def __init__(
        self, connection: Connection[Command, Result], *, max_commands: int = 32768
    ) -> None:
        self._connection = connection
        self._max_commands = max_commands
        self._scope = CauseScope()
        # Every running command may finish at once, while as many earlier results are still unsent.
        self._send_result, self._results = trio.open_memory_channel[Result](2 * max_commands)
        # Commands whose tasks have been started and have not run yet, oldest first.
        self._arrived: deque[Command] = deque()
        self._running = 0

    async def run(
        self,
        handle: Callable[[Command], Awaitable[Result | None]],
        *,
        on_error: Callable[[Command, Exception], Result | None],
        background: Iterable[Callable[[], Awaitable[object]]] = (),
    ) -> None:
        """Answer each command with `await handle(command)`, until the connection ends.

        If `handle` raises, the answer is `on_error(command, error)`. An answer of `None` is not
        sent. Each `background` function runs in a task beside the commands.

        Returns after a clean close. Otherwise it raises the first cause: an exception from the
        connection, a `BacklogExceeded`, or what was passed to `fail`. Either way, and also when it
        is cancelled, commands that are still running are cancelled and unsent results are dropped,
        so a peer learns that a command has run only from its result. A bug in `on_error` or in a
        background task comes out in an `ExceptionGroup`.
        """
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write_results)
                for task in background:
                    nursery.start_soon(task)
                while (commands := await self._receive()) is not None:
                    for command in commands:
                        # `no-head-of-line`: this inner loop has no `await`, so it cannot wait.
                        if self._admit(command):
                            nursery.start_soon(self._run_oldest, handle, on_error)
                # `no-leaks`: the peer has gone, so cancel the tasks. The nursery waits for them.
                nursery.cancel_scope.cancel()

    def post(self, result: Result) -> None:
        """Queue a result, or a message that answers no command, for the writer.

        It never waits, so it is safe while holding a lock. After `run` has ended, nothing is sent.
        """
        try:
            self._send_result.send_nowait(result)
        except trio.WouldBlock:
            self.fail(BacklogExceeded("the peer is not reading what it is sent"))

    def fail(self, cause: Exception) -> None:
        """Cancel every task, and make `run` raise `cause` unless there was an earlier one."""
        self._scope.cancel(cause)

    async def _receive(self) -> Sequence[Command] | None:
        """Return the next commands, or `None` if the connection has ended."""
        try:
            return await self._connection.receive()
        except trio.EndOfChannel:
            return None
        except Exception as error:
            self.fail(error)
            return None

    def _admit(self, command: Command) -> bool:
        """Queue a command for the next task that runs. Returns false if there are too many."""
        if self._running >= self._max_commands:
            self.fail(BacklogExceeded(f"the peer has {self._running} commands unanswered"))
            return False
        self._running += 1
        self._arrived.append(command)
        return True

    async def _run_oldest(
        self,
        handle: Callable[[Command], Awaitable[Result | None]],
        on_error: Callable[[Command, Exception], Result | None],
    ) -> None:
        """Run one command. This is the body of each command's task."""
        # `arrival-order`: Trio runs new tasks in any order, so if each were passed its own command,
        # a `stop` could overtake its `start`. Instead, whichever task runs first takes the oldest
        # command, and no other task can run until the handler's first checkpoint.
        command = self._arrived.popleft()
        try:
            # Once we are cancelled, earlier commands may have been undone, so a later one must not
            # begin. This raises if so, and otherwise continues without letting another task run.
            await trio.lowlevel.checkpoint_if_cancelled()
            result = await handle(command)
        except* Exception as errors:
            # `contained-failure`. `trio.Cancelled` is not an `Exception`, so it propagates, even
            # if a nursery in the handler has put it in one group with an error.
            result = on_error(command, errors if errors.exceptions[1:] else errors.exceptions[0])
        finally:
            self._running -= 1
        if result is not None:
            self.post(result)

    async def _write_results(self) -> None:
        """`single-writer`: send each result, together with any that are waiting behind it."""
        async for result in self._results:
            batch = [result]
            with suppress(trio.WouldBlock):
                while True:
                    batch.append(self._results.receive_nowait())
            try:
                await self._connection.send(batch)
            except Exception as error:
                # `cause-first`: a broken send is usually followed by an end of stream. Without the
                # cause, `run` would take that for a clean close and return with a result lost.
                self.fail(error)
                return
