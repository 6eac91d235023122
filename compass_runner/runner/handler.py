"""The runner's handler for the dispatcher: it passes each command, once, to the host."""

import logging
from functools import partial
from typing import Protocol

import trio
from attrs import evolve

from .. import tracing
from ..core import IdReused, Ledger
from ..protocol import commands
from ..protocol.activity import Activity, Inspect
from ..protocol.artifacts import SaveArtifacts
from ..protocol.diffs import DiffPage, ReadDiff
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import Done, Request, Signal
from ..protocol.frames import Asked, digest
from ..protocol.peers import PatchChunk, ReadPatch
from ..protocol.workspaces import WorkspaceCommand
from .inspecting import Running

logger = logging.getLogger(__name__)

_ONLY_A_NAME = (commands.Cancel, commands.Stop, commands.Reload, commands.Remove)
# These only read, so a recorded result would be a stale one.
_READS = (commands.Status, Inspect, ReadDiff, ReadPatch)


class CommandTarget(Protocol):
    """What commands act on. The handler and the ledger rely on two promises.

    First, a method joins its lock's queue, or has its effect, before its first checkpoint.

    Second, a method that is cancelled either finishes under a shield and returns, so that its
    result is recorded, or raises `Cancelled` and is safe to repeat. If no other command has come
    in between, the repeat ends as one uninterrupted run would have. Until then, this is all that
    `Cancelled` leaves behind:

    `provision`, `prompt`, `read_diff`, `read_patch`
        Nothing. A half-built container is rolled back, and a queued turn is never taken back.
    `start`
        No session, agent, secret or transcript entry. The server may have seen a bind, history and
        config files may be in the container, and its background processes may have been ended.
    `begin`
        What `provision` or `start` leaves. If the provision had finished, the container stays.
    `reload`
        Either nothing, or its first half: the old lifetime has ended, with its turns, and the
        session is `ERRORED`. The second half needs the server, so it cannot finish without a link.
    `stop`, `remove`
        Only the aborts that they requested of earlier commands. A teardown always finishes.
    `use_git`
        Any part of its work. The repeat reads the branch to see what is left to do.
    `save_artifacts`
        A part of an upload on the server, which the repeat's own upload replaces.
    `rotate_secrets`
        A mark that holds the session's turns back. The runner repeats it on the next link.
    """

    async def provision(self, command: commands.Provision) -> commands.Provisioned: ...
    async def start(self, command: commands.Start) -> commands.Started: ...
    async def prompt(self, command: commands.Prompt, turn_id: str) -> commands.Prompted: ...
    async def begin(self, command: commands.Begin, turn_id: str) -> commands.Begun: ...
    async def stop(self, command: commands.Stop) -> Done: ...
    async def reload(self, command: commands.Reload) -> commands.Started: ...
    async def remove(self, command: commands.Remove) -> Done: ...
    async def rotate_secrets(self, signal: commands.SecretsVersion) -> None: ...
    async def use_git(self, command: WorkspaceCommand) -> object: ...
    async def save_artifacts(self, command: SaveArtifacts) -> Done: ...
    async def read_diff(self, command: ReadDiff) -> DiffPage: ...
    async def read_patch(self, command: ReadPatch) -> PatchChunk: ...

    # These take no lock and do no I/O, so they are not async.
    def cancel(self, command: commands.Cancel) -> Done: ...
    def status(self, command: commands.Status) -> commands.Statuses: ...
    def inspect(self, running: Running) -> Activity: ...
    def config_changed(self) -> None: ...


class CommandHandler:
    """It outlives every link, since a command is repeated on the link after the one that broke."""

    def __init__(self, host: CommandTarget, ledger: Ledger[object]) -> None:
        self._host = host
        self._ledger = ledger
        self._running: dict[trio.lowlevel.Task, tuple[Request[object], float]] = {}

    async def handle(self, arrival: Asked | Signal) -> object:
        """Return a command's result or error. No checkpoint comes before the call to the host."""
        if isinstance(arrival, Asked):
            with tracing.request(arrival.body, arrival.arrived):
                return await self._answer(arrival)
        if isinstance(arrival, commands.ConfigVersion):
            self._host.config_changed()
        elif isinstance(arrival, commands.SecretsVersion):
            await self._rotate_secrets(arrival)
        return None

    async def _answer(self, asked: Asked) -> object:
        if isinstance(asked.body, _READS):
            return await self._execute(asked)
        execute = partial(self._execute, asked)
        try:
            return await self._ledger.once(asked.id, _fingerprint(asked), execute, record_if=_final)
        except IdReused:
            return CompassError(
                Code.INVALID_ARGUMENT, "this request_id was used for another command"
            )

    async def _execute(self, asked: Asked) -> object:
        """Return the command's error as a result, so that the ledger records that too."""
        if isinstance(asked.body, Inspect):
            return self._host.inspect(self._running)
        self._running[task := trio.lowlevel.current_task()] = asked.body, trio.current_time()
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
                case commands.Begin():
                    return await self._host.begin(command, asked.id)
                case commands.Provision():
                    return await self._host.provision(command)
                case commands.Start():
                    return await self._host.start(command)
                case commands.Reload():
                    return await self._host.reload(command)
                case commands.Remove():
                    return await self._host.remove(command)
                case SaveArtifacts():
                    return await self._host.save_artifacts(command)
                case ReadDiff():
                    return await self._host.read_diff(command)
                case ReadPatch():
                    return await self._host.read_patch(command)
                case _ if isinstance(command, WorkspaceCommand):
                    return await self._host.use_git(command)
                case _:
                    return CompassError(Code.UNIMPLEMENTED, f"no handler for {command.kind}")
        except Exception as error:  # `Cancelled` is not an `Exception`.
            return as_refusal(error, asked.body.kind)
        finally:
            del self._running[task]

    async def _rotate_secrets(self, signal: commands.SecretsVersion) -> None:
        try:
            await self._host.rotate_secrets(signal)
        except Exception as error:  # A signal has no result to carry it.
            refusal = as_refusal(error, signal.kind)
            logger.warning("session %s keeps its old secrets: %s", signal.session_id, refusal)


def _fingerprint(asked: Asked) -> object:
    """Return a small value that is equal for equal commands, and keeps no prompt or secret."""
    body = asked.body
    bare_provision = isinstance(body, commands.Provision) and not (body.workspace or body.setup)
    if bare_provision or isinstance(body, _ONLY_A_NAME):
        return body
    if isinstance(body, commands.Begin):
        # A repeat may differ in these, as it may come from a supervisor that knows more by now.
        workspace = body.workspace and evolve(body.workspace, holds=())
        return digest(evolve(body, no_secrets=False, workspace=workspace))
    return digest(body)


def _final(outcome: object) -> bool:
    if isinstance(outcome, commands.Begun):
        outcome = outcome.failure
    return not (isinstance(outcome, CompassError | commands.Failure) and outcome.code.transient)
