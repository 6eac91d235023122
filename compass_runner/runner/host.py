"""Containers and sessions, and what each command does to them.

`one-transition`: whatever changes a container holds its lock. A command that names a session
resolves it to a container, takes that lock, and looks again.

`arrival-order`: no method here has a checkpoint before it joins its container's line.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from ..core import ContainerLocks
from ..engines.interface import Container
from ..git.workspaces import Workspaces
from ..protocol import commands
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..protocol.limits import MAX_QUEUED_TURNS, MAX_UNANSWERED
from ..protocol.workspaces import ReserveBranch, WorkspaceCommand
from .inputs import SessionInputs
from .launcher import Launcher
from .provisioner import DESTROY_TIMEOUT, Provisioner
from .reporting import Waits
from .sessions import Session, SessionTable, Transition
from .spool.segments import Header
from .spool.spool import Spool

_SYNC_TIMEOUT = 30
_ROTATION_PAUSES = (1, 4, 15, 60)


class Host:
    def __init__(
        self,
        provisioner: Provisioner,
        launcher: Launcher,
        inputs: SessionInputs,
        workspaces: Workspaces,
        spool: Spool,
        nursery: trio.Nursery,
    ) -> None:
        self._nursery = nursery
        self._provisioner = provisioner
        self._launcher = launcher
        self._inputs = inputs
        self._workspaces = workspaces
        self._spool = spool
        # Prompts that wait for a lock, by session; and those of them that a `cancel` has covered.
        # The marks outlive a link, since such a prompt is sent again and its `cancel` is not.
        self._waiting_turns: dict[str, set[str]] = {}
        self._cancelled_turns: OrderedDict[str, None] = OrderedDict()
        self._ring_config, self.config_signals = trio.open_memory_channel[None](1)
        self.containers: dict[str, Container] = {}
        self.sessions = SessionTable()
        self.lock_waits = Waits()
        self.locks = ContainerLocks(time_wait=self.lock_waits.timing)
        self.draining = False

    def recover(self, containers: Iterable[Container], died: Iterable[Header]) -> None:
        """Take over from an earlier runner. The sessions that died with it are `ERRORED`."""
        self.containers = {container.name: container for container in containers}
        for header in died:
            if container := self.containers.get(header.container_name):
                self.sessions.add(Session(header.session_id, container, header.agent))
                self._inputs.with_secrets.add(container.name)

    async def provision(self, command: commands.Provision) -> commands.Provisioned:
        name = command.container_name
        with self._provisioner.admit(name) as ticket:
            async with self.locks.hold(name):
                if name not in self.containers:
                    self._check_open()
                    self.containers[name] = await self._provisioner.build(command, ticket)
        return commands.Provisioned(name)

    async def start(self, command: commands.Start) -> commands.Started:
        name, session_id = command.container_name, command.session
        if self.sessions.will_be_live(session_id) and self.sessions.home(session_id) != name:
            raise _already_running(session_id, self.sessions.home(session_id))
        with self.sessions.expect(session_id, name, begins=True) as transition:
            async with self.locks.hold(name):
                for earlier in transition.earlier:  # It is on its way out of another container.
                    await earlier.done.wait()
                if (container := self.containers.get(name)) is None:
                    raise CompassError(Code.NOT_FOUND, f"no container {name}; provision it first")
                for old in (self.sessions.in_container(name), self.sessions.get(session_id)):
                    if old is not None and old.live:
                        raise _already_running(old.id, old.container.name)
                    if old is not None and old.lifetime is not None:
                        await old.lifetime.stop("error")  # It may still be going down.
                self._check_open()
                self._launcher.check(command.agent)
                session = Session(session_id, container, command.agent, command.env)
                resume = command.resume_session_id is not None
                try:
                    with self._launcher.slot(session_id):
                        await self._launcher.launch(session, transition, resume=resume)
                except BaseException:
                    await self._inputs.take_secrets_back(container)
                    raise
                if (old := self.sessions.get(session_id)) and old.container is not container:
                    self._nursery.start_soon(self._tidy, old.container)
                self.sessions.add(session)
        self._refresh_if_behind(session)
        return commands.Started(session_id)

    async def prompt(self, command: commands.Prompt, turn_id: str) -> commands.Prompted:
        session_id = command.session_id
        if len(self._waiting_turns.get(session_id, ())) >= 4 * MAX_QUEUED_TURNS:
            raise CompassError(Code.RESOURCE_EXHAUSTED, "too many prompts are waiting; retry later")
        self._waiting_turns.setdefault(session_id, set()).add(turn_id)
        try:
            async with self._hold_session(session_id) as session:
                if self.sessions.get(session_id) is None:
                    raise _no_session(session_id)
                if session is None or session.lifetime is None or not session.live:
                    raise CompassError(
                        Code.FAILED_PRECONDITION, f"session {session_id} is ERRORED; resume it"
                    )
                self._check_open()
                cancelled = turn_id in self._cancelled_turns
                receipt = session.lifetime.submit(turn_id, command, cancelled=cancelled)
        finally:
            self._waiting_turns[session_id].remove(turn_id)
            if not self._waiting_turns[session_id]:
                del self._waiting_turns[session_id]
        # The turn is queued, so from here a cancellation must not keep it out of the ledger.
        with trio.move_on_after(_SYNC_TIMEOUT, shield=True):
            await receipt.settled.wait()
            if receipt.refusal is not None:
                raise CompassError(receipt.refusal.code, receipt.refusal.message)
            return commands.Prompted(turn_id)
        raise CompassError(
            Code.INTERNAL, "the runner's disk is stuck; the turn runs if it recovers"
        )

    def cancel(self, command: commands.Cancel) -> Done:
        session = self.sessions.get(command.session_id)
        if session is None and self.sessions.status(command.session_id) is None:  # Nor starting.
            raise _no_session(command.session_id)
        for turn_id in self._waiting_turns.get(command.session_id, ()):
            self._cancelled_turns[turn_id] = None
            if len(self._cancelled_turns) > 2 * MAX_UNANSWERED:
                self._cancelled_turns.popitem(last=False)
        if session is not None and session.lifetime is not None:
            session.lifetime.cancel_turns()
        return Done()

    async def stop(self, command: commands.Stop) -> Done:
        if (name := self.sessions.home(command.session_id)) is not None:
            with self.sessions.expect(command.session_id, name, begins=False):
                async with self._hold_session(command.session_id) as session:
                    if session is not None:
                        await self._stop_locked(session)
                    elif stranded := self.sessions.get(command.session_id):
                        await self._stop_stranded(stranded)
        return Done()

    async def reload(self, command: commands.Reload) -> commands.Started:
        if (name := self.sessions.home(command.session_id)) is None:
            raise _no_session(command.session_id)
        with self.sessions.expect(command.session_id, name, begins=True) as transition:
            async with self._hold_session(command.session_id) as session:
                if self.sessions.get(command.session_id) is None:
                    raise _no_session(command.session_id)
                if session is None:
                    raise CompassError(Code.UNAVAILABLE, f"its move to {name} has failed; retry")
                await self.reload_locked(session, transition)
        self._refresh_if_behind(session)
        return commands.Started(session.id)

    async def reload_locked(self, session: Session, transition: Transition) -> None:
        """`no-self-deadlock`: reload without taking the lock, for callers that hold it already."""
        self._check_open()
        self._launcher.check(session.agent)
        with self._launcher.slot(session.id):
            session.launching = True
            try:
                if session.lifetime is not None:
                    await session.lifetime.stop("reload")
                session.lifetime = None
                await self._launcher.launch(session, transition, resume=True)
            finally:
                session.launching = False

    async def remove(self, command: commands.Remove) -> Done:
        name = command.container_name
        self._provisioner.abort_waiting(name)
        if command.force:
            self._provisioner.abort_running(name)
        with ExitStack() as leaving:
            for session_id in self.sessions.bound_for(name):
                leaving.enter_context(self.sessions.expect(session_id, name, begins=False))
            async with self.locks.hold(name):
                if session := self.sessions.in_container(name):
                    await self._stop_locked(session)
                if container := self.containers.get(name):
                    with trio.move_on_after(DESTROY_TIMEOUT, shield=True) as teardown:
                        await container.destroy()
                        await self._workspaces.forget(name)
                    if teardown.cancelled_caught:
                        raise CompassError(Code.INTERNAL, f"{name} is not yet deleted; try again")
                    del self.containers[name]
                    self._inputs.with_secrets.discard(name)
        return Done()

    async def use_git(self, command: WorkspaceCommand) -> object:
        if isinstance(command, ReserveBranch):
            return await self._workspaces.reserve(command)
        async with self.locks.hold(command.container_name):
            if (container := self.containers.get(command.container_name)) is None:
                raise CompassError(Code.NOT_FOUND, f"no container {command.container_name}")
            return await self._workspaces.act(container, command)

    def status(self, command: commands.Status) -> commands.Statuses:
        if command.session_id is None:
            return commands.Statuses(self.sessions.statuses())
        if (status := self.sessions.status(command.session_id)) is None:
            raise _no_session(command.session_id)
        return commands.Statuses((status,))

    async def rotate_secrets(self, signal: commands.SecretsVersion) -> None:
        # The signal is not sent again on this link, so a passing fault must not lose it.
        for pause in _ROTATION_PAUSES:
            with suppress(CompassError, OSError):
                await self._rotate_once(signal)
                return
            await trio.sleep(pause)
        await self._rotate_once(signal)

    async def _rotate_once(self, signal: commands.SecretsVersion) -> None:
        async with self._hold_session(signal.session_id) as session:
            if session and session.lifetime and session.secrets_version != signal.version:
                session.lifetime.env = await self._inputs.put_secrets(session)

    def config_changed(self) -> None:
        self._inputs.config_stale = True
        self._wake_config_worker()

    def _refresh_if_behind(self, session: Session) -> None:
        # A pass that ran while it was launching will have passed it by.
        if session.config_version != self._inputs.config_version:
            self._wake_config_worker()

    def _wake_config_worker(self) -> None:
        with suppress(trio.WouldBlock):  # A pass is due already, and will see the newest version.
            self._ring_config.send_nowait(None)

    @asynccontextmanager
    async def _hold_session(self, session_id: str) -> AsyncIterator[Session | None]:
        """Hold the lock of the session's home, and give the session if it is there by then.

        A failed resume may have left it `ERRORED` in its old container. The tempting way is to
        follow it there, but a later `start` may hold that lock while it waits for us.
        """
        if (name := self.sessions.home(session_id)) is None:
            yield None
            return
        async with self.locks.hold(name):
            session = self.sessions.get(session_id)
            yield session if session and session.container.name == name else None

    async def _stop_stranded(self, session: Session) -> None:
        """Stop an `ERRORED` session in another container, with no wait for that one's lock."""
        if session.lifetime is not None:
            await session.lifetime.stop("stopped")
        self.sessions.forget(session)
        self._nursery.start_soon(self._tidy, session.container)

    async def _tidy(self, container: Container) -> None:
        """Take back the secrets of a session that has left, unless another has moved in."""
        name = container.name
        async with self.locks.hold(name):
            if self.containers.get(name) is container and not self.sessions.in_container(name):
                await self._inputs.take_secrets_back(container)

    async def _stop_locked(self, session: Session) -> None:
        if session.lifetime is not None:
            await session.lifetime.stop("shutdown" if self.draining else "stopped")
        self.sessions.forget(session)
        await self._inputs.take_secrets_back(session.container)

    def _check_open(self) -> None:
        if self.draining:
            raise CompassError(Code.UNAVAILABLE, "the runner is shutting down")
        self._spool.check_writable()


def _no_session(session_id: str) -> CompassError:
    return CompassError(Code.NOT_FOUND, f"no live session {session_id}")


def _already_running(session_id: str, name: str | None) -> CompassError:
    return CompassError(Code.ALREADY_RUNNING, f"session {session_id} is live in {name}")
