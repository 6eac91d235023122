"""The receive loop: one child task for each command, and no waiting on any of them.

The rules kept on this page:

`no-head-of-line`
    The loop only spawns. There is no pool, since k slow commands would fill a pool of k.
`arrival-order`
    Commands enter the host in the order in which they arrived.
`execute-once`
    A repeated request id joins the running command, or gets its recorded result.
`contained-failure`
    An exception in a command becomes that command's result.
`single-writer`
    No task here touches the socket: `link.reply` queues a result for the one writer.
`no-leaks`, `cause-first`
    Every task is a child of the link's nursery. However the loop ends, the children are cancelled
    and joined; and if a send failed, that cause is raised, even after an end of stream.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from .. import tracing
from ..link.errors import Overloaded
from ..link.link import Link
from ..protocol import commands
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import Done, Signal
from ..protocol.frames import Asked
from ..protocol.limits import MAX_UNANSWERED
from ..protocol.workspaces import WorkspaceCommand
from .ledger import Ledger

log = logging.getLogger(__name__)


class Host(Protocol):
    """What commands act on. The dispatcher relies on two promises.

    A method takes its place in line, or has its effect, before its first checkpoint. And once it
    has had its effect it returns, even if cancelled: `Cancelled` means that nothing happened.
    """

    async def provision(self, command: commands.Provision) -> commands.Provisioned: ...
    async def start(self, command: commands.Start) -> commands.Started: ...
    async def prompt(self, command: commands.Prompt, turn_id: str) -> commands.Prompted: ...
    async def stop(self, command: commands.Stop) -> Done: ...
    async def reload(self, command: commands.Reload) -> commands.Started: ...
    async def remove(self, command: commands.Remove) -> Done: ...
    async def rotate_secrets(self, signal: commands.SecretsVersion) -> None: ...

    # This may be cancelled after its effect, but to repeat it then changes nothing.
    async def use_git(self, command: WorkspaceCommand) -> object: ...

    # These take no lock and do no I/O, so they are not async.
    def cancel(self, command: commands.Cancel) -> Done: ...
    def status(self, command: commands.Status) -> commands.Statuses: ...
    def config_changed(self) -> None: ...


class Dispatcher:
    """Serves one link. The host and the ledger are passed in because they outlive it."""

    def __init__(self, link: Link, host: Host, ledger: Ledger) -> None:
        self._link = link
        self._host = host
        self._ledger = ledger
        self._arrived: deque[tuple[Asked | Signal, float | None]] = deque()
        self._unfinished = 0

    async def run(self, companion: Callable[[], Awaitable[None]]) -> None:
        """Serve until the link ends, with `companion` (enroll, upload, refresh) alongside.

        Returns after a clean close. Otherwise raises the `LinkError` that came first.
        """
        async with self._link.running() as nursery:
            nursery.start_soon(companion)
            async for arrivals in self._link:
                for arrival in arrivals:
                    self._dispatch(arrival, nursery)

    def _dispatch(self, arrival: Asked | Signal, nursery: trio.Nursery) -> None:
        # Not async, so it cannot wait: that is all there is to `no-head-of-line`.
        if isinstance(arrival, commands.ConfigVersion):
            self._host.config_changed()
        elif self._unfinished >= 2 * MAX_UNANSWERED:
            self._link.fail(Overloaded(f"the server has {self._unfinished} commands unanswered"))
        else:
            self._unfinished += 1
            self._arrived.append((arrival, tracing.now()))
            nursery.start_soon(self._serve_oldest)

    async def _serve_oldest(self) -> None:
        # The tempting way is to pass each task its own command. But Trio starts the tasks of one
        # tick in any order, and a `stop` would overtake its `start`. So whichever task runs first
        # takes the oldest command, and reaches the host with no checkpoint on the way.
        arrival, arrived = self._arrived.popleft()
        try:
            # On a dying link the commands ahead may have been undone, and all will be sent again.
            await trio.lowlevel.checkpoint_if_cancelled()
            if isinstance(arrival, Asked):
                with tracing.request(arrival.body, arrived):
                    self._link.reply(arrival, await self._answer(arrival))
            elif isinstance(arrival, commands.SecretsVersion):
                await self._rotate_secrets(arrival)
        finally:
            self._unfinished -= 1

    async def _answer(self, asked: Asked) -> object:
        if isinstance(asked.body, commands.Status):  # A recorded status would be a stale one.
            return await self._execute(asked)
        return await self._ledger.once(asked, self._execute)

    async def _execute(self, asked: Asked) -> object:
        """The command's result or its error. Only `Cancelled` gets out."""
        try:
            match command := asked.body:
                case commands.Status():
                    return self._host.status(command)
                case commands.Stop():
                    return await self._host.stop(command)
                case commands.Cancel():
                    return self._host.cancel(command)
                case commands.Prompt():
                    return await self._host.prompt(command, asked.id)
                case commands.Provision():
                    return await self._host.provision(command)
                case commands.Start():
                    return await self._host.start(command)
                case commands.Reload():
                    return await self._host.reload(command)
                case commands.Remove():
                    return await self._host.remove(command)
                case _ if isinstance(command, WorkspaceCommand):
                    return await self._host.use_git(command)
                case _:
                    return CompassError(Code.UNIMPLEMENTED, f"no handler for {command.kind}")
        except Exception as error:  # `Cancelled` is not an `Exception`.
            return as_refusal(error, asked.body.kind)

    async def _rotate_secrets(self, signal: commands.SecretsVersion) -> None:
        try:
            await self._host.rotate_secrets(signal)
        except Exception as error:  # A signal has no result to carry it.
            refusal = as_refusal(error, signal.kind)
            log.warning("session %s keeps its old secrets: %s", signal.session_id, refusal)
