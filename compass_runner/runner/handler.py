"""The runner's handler for the dispatcher: it passes each command, once, to the host."""

import hashlib
import logging
from functools import partial
from typing import Protocol

from .. import tracing
from ..core import IdReused, Ledger
from ..protocol import codec, commands
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import Done, Signal
from ..protocol.frames import Asked
from ..protocol.workspaces import WorkspaceCommand

logger = logging.getLogger(__name__)

_ONLY_A_NAME = (commands.Cancel, commands.Stop, commands.Reload, commands.Remove)


class CommandTarget(Protocol):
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


class CommandHandler:
    """Outlives every link, since a command is repeated on the link after the one that broke."""

    def __init__(self, host: CommandTarget, ledger: Ledger[object]) -> None:
        self._host = host
        self._ledger = ledger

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
        if isinstance(asked.body, commands.Status):  # A recorded status would be a stale one.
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
            logger.warning("session %s keeps its old secrets: %s", signal.session_id, refusal)


def _fingerprint(asked: Asked) -> object:
    """Return a small value that is equal for equal commands, and keeps no prompt or secret."""
    if isinstance(asked.body, _ONLY_A_NAME):
        return asked.body
    text = asked.body.kind + codec.canonical(asked.body)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _final(outcome: object) -> bool:
    return not (isinstance(outcome, CompassError) and outcome.code.transient)
