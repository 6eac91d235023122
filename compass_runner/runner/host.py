"""Containers and sessions, and what each command does to them.

`one-transition`: whatever changes a container holds its lock. A command that names a session
resolves it to a container, takes that lock, and looks again.

`arrival-order`: no method here has a checkpoint before it joins the queue of that lock.

`no-head-of-line`: before it joins the queue, a `stop` or `remove` requests the abort of commands
ahead of it that could be stuck, as `aborts` describes.

`handler.CommandTarget` says what each method leaves behind if it is cancelled.
"""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from .. import tracing
from ..core import ContainerLocks
from ..engines.interface import Container
from ..git.workspaces import Workspaces
from ..protocol import commands
from ..protocol.activity import Activity
from ..protocol.artifacts import SaveArtifacts
from ..protocol.commands import State
from ..protocol.diffs import DiffPage, ReadDiff
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import Done
from ..protocol.peers import PatchChunk, ReadPatch
from ..protocol.workspaces import ReserveBranch, WorkspaceCommand
from . import inspecting
from .aborts import AbortTable
from .artifacts import Artifacts
from .errors import NoSuchContainer, NoSuchSession, TurnAlreadyTaken
from .inputs import SessionInputs
from .launcher import Launcher
from .lifetime import Lifetime
from .prompts import WaitingPrompts, wait_until_written
from .provisioner import Admission, Provisioner
from .reporting import Waits
from .rotation import SecretRotator
from .sessions import Session, SessionTable, Transition
from .spool.backlog import Receipt
from .spool.segments import Header
from .spool.spool import Spool

logger = logging.getLogger(__name__)


class Host:
    """Holds a runner's containers and sessions, and has a method for each command.

    It takes over the `containers` of an earlier runner. The sessions that `died` are `ERRORED`.
    """

    def __init__(
        self,
        provisioner: Provisioner,
        launcher: Launcher,
        inputs: SessionInputs,
        workspaces: Workspaces,
        artifacts: Artifacts,
        spool: Spool,
        nursery: trio.Nursery,
        containers: Iterable[Container],
        died: Iterable[Header],
    ) -> None:
        self._nursery = nursery
        self._provisioner = provisioner
        self._launcher = launcher
        self._inputs = inputs
        self._workspaces = workspaces
        self._artifacts = artifacts
        self._spool = spool
        self._prompts = WaitingPrompts()
        self._signal_config, self.config_signals = trio.open_memory_channel[None](1)
        self._git_commands = AbortTable()
        self.containers = {container.name: container for container in containers}
        self.sessions = SessionTable()
        self.lock_waits = Waits("lock")
        self.locks = ContainerLocks(time_wait=self.lock_waits.timing)
        self._rotator = SecretRotator(self.sessions, self.locks, inputs, self._hold_session)
        self.draining = False
        for header in died:
            if container := self.containers.get(header.container_name):
                self.sessions.add(Session(header.session_id, container, header.agent))
                self._inputs.with_secrets.add(container.name)

    async def provision(self, command: commands.Provision) -> commands.Provisioned:
        """Build the container, unless it exists."""
        name = command.container_name
        with self._provisioner.admit(name) as admission:
            async with self.locks.hold(name):
                await self._provision_locked(command, admission)
        return commands.Provisioned(name, self._provisioner.take_setup_output(name))

    async def _provision_locked(
        self, command: commands.Provision | commands.Begin, admission: Admission
    ) -> None:
        if (name := command.container_name) not in self.containers:
            self._check_open()
            self.containers[name] = await self._provisioner.build(command, admission)

    async def start(self, command: commands.Start) -> commands.Started:
        """Begin a lifetime of a new or resumed session, and return once its agent is ready."""
        name, session_id = command.container_name, command.session
        self._check_not_elsewhere(session_id, name)
        with self.sessions.expect(session_id, name, begins=True) as transition:
            async with self.locks.hold(name):
                session = await self._start_locked(command, transition)
                await _wait_until_recoverable(session)
        self._refresh_if_behind(session)
        return commands.Started(session_id)

    def _check_not_elsewhere(self, session_id: str, name: str, *, can_wait: bool = False) -> None:
        if self.sessions.will_be_live(session_id) and self.sessions.home(session_id) != name:
            if can_wait and (old := self.sessions.get(session_id)) and old.stops_when_idle:
                raise _not_stopped_yet(session_id)
            raise _already_running(session_id, self.sessions.home(session_id))

    async def _start_locked(
        self,
        command: commands.Start,
        transition: Transition,
        begin: commands.Begin | None = None,
        turn_id: str | None = None,
    ) -> Session:
        name, session_id = command.container_name, command.session
        for earlier in transition.earlier:  # It is still leaving another container.
            await earlier.done.wait()
        if (container := self.containers.get(name)) is None:
            raise NoSuchContainer(name)
        for old in (self.sessions.in_container(name), self.sessions.get(session_id)):
            if old is not None and old.live:
                if begin is not None and begin.resume and old.stops_when_idle:
                    raise _not_stopped_yet(old.id)
                raise _already_running(old.id, old.container.name)
            if old is not None and old.lifetime is not None:
                await old.lifetime.stop("error")  # It may not have ended yet.
        self._check_open()
        self._launcher.check(command.agent)
        session = Session(session_id, container, command.agent, command.env, command.gateway)
        session.refused_in_set_up = self._provisioner.setup_refusals.pop(name, ())
        session.stops_when_idle, session.awaited_turn = begin is not None, turn_id
        resume, no_secrets = command.resume_session_id is not None, bool(begin and begin.no_secrets)
        if begin is not None and begin.inputs is not None:
            await self._inputs.put_step_inputs(session, begin.inputs)
        try:
            with self._launcher.slot(session_id):
                await self._launcher.launch(
                    session, transition, resume=resume, no_secrets=no_secrets, for_turn=turn_id
                )
        except BaseException:
            await self._inputs.delete_secrets(container)
            raise
        if (old := self.sessions.get(session_id)) and old.container is not container:
            self._nursery.start_soon(self._delete_old_secrets, old.container)
        self.sessions.add(session)
        return session

    async def prompt(self, command: commands.Prompt, turn_id: str) -> commands.Prompted:
        """Queue a turn, and return once its prompt is on disk."""
        with self._prompts.register(command.session_id, turn_id):
            async with self._hold_session(command.session_id) as session:
                _, receipt = self._prompt_locked(command, turn_id, session)
        await wait_until_written(receipt)
        return commands.Prompted(turn_id)

    def _prompt_locked(
        self, command: commands.Prompt, turn_id: str, session: Session | None
    ) -> tuple[Lifetime, Receipt]:
        if self.sessions.get(command.session_id) is None:
            raise NoSuchSession(command.session_id)
        if session is None or (lifetime := session.lifetime) is None or not session.live:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"session {command.session_id} is ERRORED; resume it"
            )
        self._check_open()
        cancelled = self._prompts.is_cancelled(turn_id)
        return lifetime, lifetime.submit(turn_id, command, cancelled=cancelled)

    async def begin(self, command: commands.Begin, turn_id: str) -> commands.Begun:
        """Provision, start and prompt in one hold of the lock, and return the first failure."""
        name, session_id = command.container_name, command.session_id
        new, resumed = (None, session_id) if command.resume else (session_id, None)
        start = commands.Start(
            name, new, resumed, command.agent, command.env, gateway=command.gateway
        )
        self._check_not_elsewhere(session_id, name, can_wait=command.resume)
        part = commands.Part.PROVISION
        try:
            with (
                ExitStack() as provisioning,
                self._prompts.register(session_id, turn_id),
                self.sessions.expect(session_id, name, begins=True) as transition,
            ):
                admission = provisioning.enter_context(self._provisioner.admit(name))
                async with self.locks.hold(name):
                    if command.workspace is not None:
                        provision = commands.Provision(name, command.workspace)
                        with (
                            tracing.request(provision, None),
                            transition.abort.allowed("stopped while it was made", patience=0),
                        ):
                            await self._provision_locked(command, admission)
                    provisioning.close()
                    part = commands.Part.START
                    session = self.sessions.in_container(name)
                    if session is None or not _has_started(session, command, turn_id):
                        with tracing.request(start, None):
                            session = await self._start_locked(start, transition, command, turn_id)
                    # With no checkpoint in between, `lifetime_start` and `prompt` share a sync.
                    part = commands.Part.PROMPT
                    prompt = commands.Prompt(session_id, command.text)
                    lifetime, receipt = self._prompt_locked(prompt, turn_id, session)
                    lifetime.log.expect_one_turn()
            with tracing.request(prompt, None):
                await wait_until_written(receipt)
        except TurnAlreadyTaken:
            if (dead := self.sessions.get(session_id)) and not dead.live:
                self._nursery.start_soon(self._stop_when_idle, dead)
        except Exception as error:
            refusal = as_refusal(error, part)
            failure = commands.Failure(part, refusal.code, refusal.message)
            # After a transient failure, the repeat's answer is the one that is read.
            output = None if refusal.code.transient else self._provisioner.take_setup_output(name)
            return commands.Begun(failure, output)
        else:
            session.awaited_turn = None
            self._nursery.start_soon(self._end_begun, session, lifetime, turn_id, command.timeout)
        return commands.Begun(None, self._provisioner.take_setup_output(name))

    async def _end_begun(
        self, session: Session, lifetime: Lifetime, turn_id: str, seconds: float | None
    ) -> None:
        if seconds is not None:
            await lifetime.enforce_timeout(turn_id, seconds)
        await self._stop_when_idle(session)

    async def _stop_when_idle(self, session: Session) -> None:
        """Stop the session once it has no turn, unless it has been stopped or resumed by then.

        Prompts are accepted under the lock, so that is where it must be found idle. One that is
        ahead in the lock's queue then runs, and one that is behind is refused.
        """
        name = session.container.name
        while self.sessions.get(session.id) is session:
            if session.lifetime is not None:
                await session.lifetime.idle()
            with ExitStack() as leaving:
                if not self.sessions.expects(session.id):  # Those say where it is going.
                    leaving.enter_context(self.sessions.expect(session.id, name, begins=False))
                async with self.locks.hold(name):
                    if self.sessions.get(session.id) is session and session.state != State.WORKING:
                        try:
                            await self._stop_locked(session)
                        except CompassError as error:
                            logger.warning("session %s is not stopped: %s", session.id, error)
                        return

    def cancel(self, command: commands.Cancel) -> Done:
        """Cancel every turn that has arrived, including those that still wait for the lock."""
        session = self.sessions.get(command.session_id)
        # A session that is still starting has a status, and is not in the table yet.
        if session is None and self.sessions.status(command.session_id) is None:
            raise NoSuchSession(command.session_id)
        self._prompts.cancel(command.session_id)
        if session is not None and session.lifetime is not None:
            session.lifetime.cancel_turns()
        return Done()

    async def stop(self, command: commands.Stop) -> Done:
        """End the session's processes and forget it. An unknown session counts as stopped."""
        if (name := self.sessions.home(command.session_id)) is not None:
            # At shutdown a slow start must not fail, or its step would. The lost link ends it.
            abort = not self.draining
            with self.sessions.expect(command.session_id, name, begins=False, abort=abort):
                async with self._hold_session(command.session_id) as session:
                    if session is not None:
                        await self._stop_locked(session)
                    elif stranded := self.sessions.get(command.session_id):
                        await self._stop_stranded(stranded)
        return Done()

    async def reload(self, command: commands.Reload) -> commands.Started:
        """Stop the agent and resume it in place. If the resume fails, the session is `ERRORED`."""
        if (name := self.sessions.home(command.session_id)) is None:
            raise NoSuchSession(command.session_id)
        with self.sessions.expect(command.session_id, name, begins=True) as transition:
            async with self._hold_session(command.session_id) as session:
                if self.sessions.get(command.session_id) is None:
                    raise NoSuchSession(command.session_id)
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
                await _wait_until_recoverable(session)
            finally:
                session.launching = False

    async def remove(self, command: commands.Remove) -> Done:
        """Stop the container's session, and delete it. An unknown one counts as removed."""
        name = command.container_name
        self._provisioner.abort(name, force=command.force)
        if command.force:
            # A `stop` or a plain `remove` waits for these. They may be saving the only copy of
            # some work, and a push that is cut short can still land after it was reported failed.
            self._git_commands.request(name)
        with ExitStack() as leaving:
            for session_id in self.sessions.bound_for(name):
                leaving.enter_context(
                    self.sessions.expect(session_id, name, begins=False, abort=True)
                )
            async with self.locks.hold(name):
                if session := self.sessions.in_container(name):
                    await self._stop_locked(session)
                if container := self.containers.get(name):
                    try:
                        await self._provisioner.teardowns.destroy(container)
                    finally:  # One that is half deleted must not pass for provisioned.
                        del self.containers[name]
                        self._inputs.with_secrets.discard(name)
                        self._provisioner.take_setup_output(name)
                        self._provisioner.setup_refusals.pop(name, None)
                else:
                    await self._provisioner.teardowns.finish(name)
        return Done()

    async def use_git(self, command: WorkspaceCommand) -> object:
        """Run a git command. Each git process in it has a deadline of its own."""
        if isinstance(command, ReserveBranch):
            return await self._workspaces.reserve(command)
        async with self._hold_workspace(command.container_name, command.kind) as container:
            return await self._workspaces.act(container, command)

    async def read_diff(self, command: ReadDiff) -> DiffPage:
        return await self._workspaces.read_diff(command)

    async def read_patch(self, command: ReadPatch) -> PatchChunk:
        async with self._hold_workspace(command.container_name, command.kind) as container:
            return await self._workspaces.read_patch(container, command.offset)

    def inspect(self, running: inspecting.Running) -> Activity:
        return inspecting.activity(running, self.locks, self.lock_waits, self._provisioner)

    async def save_artifacts(self, command: SaveArtifacts) -> Done:
        async with self._hold_workspace(command.container_name, command.kind) as container:
            return await self._artifacts.save(container, command.paths)

    @asynccontextmanager
    async def _hold_workspace(self, name: str, kind: str) -> AsyncIterator[Container]:
        """Hold a container's lock for work on its files, which a forced `remove` may abort."""
        with self._git_commands.register(name) as abort:
            async with self.locks.hold(name):
                if (container := self.containers.get(name)) is None:
                    raise NoSuchContainer(name)
                with abort.allowed(f"a forced remove cut the {kind} short"):
                    yield container

    def status(self, command: commands.Status) -> commands.Statuses:
        if command.session_id is None:
            return commands.Statuses(self.sessions.statuses())
        if (status := self.sessions.status(command.session_id)) is None:
            raise NoSuchSession(command.session_id)
        return commands.Statuses((status,))

    async def rotate_secrets(self, signal: commands.SecretsVersion) -> None:
        await self._rotator.rotate(signal)

    def unfinished_rotations(self) -> list[commands.SecretsVersion]:
        """Return the signals whose rotations the last link cut short."""
        lifetimes = (session.lifetime for session in self.sessions)
        return [each.rotation for each in lifetimes if each and each.rotation]

    def config_changed(self) -> None:
        self._inputs.config_stale = True
        self._wake_config_worker()

    def _refresh_if_behind(self, session: Session) -> None:
        # A pass that ran while the session was launching has skipped it.
        if session.config_version != self._inputs.config_version:
            self._wake_config_worker()

    def _wake_config_worker(self) -> None:
        with suppress(trio.WouldBlock):  # A pass is due already, and will see the newest version.
            self._signal_config.send_nowait(None)

    @asynccontextmanager
    async def _hold_session(self, session_id: str) -> AsyncIterator[Session | None]:
        """Hold the lock of the session's home, and give the session if it is there by then.

        A failed resume may have left it `ERRORED` in its old container. It is tempting to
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
        self._nursery.start_soon(self._delete_old_secrets, session.container)

    async def _delete_old_secrets(self, container: Container) -> None:
        """Delete the secrets of a session that has left, unless another has started there."""
        name = container.name
        async with self.locks.hold(name):
            if self.containers.get(name) is container and not self.sessions.in_container(name):
                await self._inputs.delete_secrets(container)

    async def _stop_locked(self, session: Session) -> None:
        if session.lifetime is not None:
            await session.lifetime.stop("shutdown" if self.draining else "stopped")
        self.sessions.forget(session)
        await self._inputs.delete_secrets(session.container)

    def _check_open(self) -> None:
        if self.draining:
            raise CompassError(Code.UNAVAILABLE, "the runner is shutting down")
        self._spool.check_writable()


async def _wait_until_recoverable(session: Session) -> None:
    """Wait for the session to be on disk, so that a runner that is killed now will recover it."""
    assert session.lifetime is not None
    with trio.move_on_after(5, shield=True):
        await session.lifetime.log.synced()


def _has_started(session: Session, begin: commands.Begin, turn_id: str) -> bool:
    """Return whether an earlier try of `begin` has started the session that is in its container."""
    is_ours = not begin.resume or (session.live and session.awaited_turn == turn_id)
    return session.id == begin.session_id and is_ours


def _not_stopped_yet(session_id: str) -> CompassError:
    return CompassError(Code.UNAVAILABLE, f"session {session_id} has yet to stop; retry")


def _already_running(session_id: str, name: str | None) -> CompassError:
    return CompassError(Code.ALREADY_RUNNING, f"session {session_id} is live in {name}")
