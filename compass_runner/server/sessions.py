"""What clients do to sessions.

The store says where a session is placed and whether a runner holds it. Only that runner knows
whether it is live, so a method sends its command where the store says, and handles a refusal: a
prompt wakes a session that has stopped, and a resume provisions a container that has gone. A runner
records a refusal under the command's id, so each second try has an id derived from the first.

The server sends `start`, and never moves a session itself. Only the runner's bind does that.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from attrs import evolve
from sqlalchemy import Connection

from ..link.calls import new_id
from ..protocol import api, commands
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done, R, Request
from ..protocol.peers import PEER_CONTAINER, PEER_TOOLS
from ..protocol.plans import STEP_CONTAINER
from ..store import events, peers, placement, runners, sessions, turns
from ..store.prepared import Row
from ..store.runners import RunnerRecord
from ..store.scheduling import Needs
from ..store.sessions import derived_id
from ..store.store import Store
from ..store.tokens import Identity
from . import joining, transactions
from .containers import Containers
from .ordering import RequestTicket
from .router import SESSION_ENDED, Router

_WAIT_FOR_RELEASE = 30


class Sessions:
    """Its methods must not be cancelled halfway, so their callers run them as shared calls."""

    def __init__(self, store: Store, router: Router, containers: Containers) -> None:
        self._store = store
        self._router = router
        self._containers = containers

    async def start(
        self, who: Identity, new: api.NewSession, ticket: RequestTicket
    ) -> commands.Started:
        """Write a new session's row, and have its runner start it. A refusal deletes the row."""
        session_id = sessions.id_for(who.tenant, ticket.request_id)
        enrolls = self._router.enrolls
        session = await self._store.write(sessions.create, who, session_id, new)
        # This is a retry. A restarted runner would not know that, and would run it again.
        if session.last_seq:
            return commands.Started(session_id)
        start = commands.Start(new.container_name, session_id, agent=new.agent, env=new.env)
        async with self._dropping_if_refused(session_id):
            start = await self._with_gateway(start, session, session.runner_id)
            started = await self._send(ticket, session.runner_id, start, ticket.request_id)
        if not (session.held and self._router.linked_since(session.runner_id, enrolls)):
            await self._hold_new(session.runner_id, session_id)
        return started

    async def begin(
        self, who: Identity, begin: commands.Begin, turn_id: str, placed_on: RunnerRecord | None
    ) -> commands.Begun:
        """Have a runner provision a container, start a session and prompt it, in one command.

        If the session's row has just been written, `placed_on` is its runner as it was then.
        """
        if begin.resume:
            return await self._begin_resumed(who, begin, turn_id)
        session_id = begin.session_id
        if placed_on is not None:
            runner_id, epoch = placed_on.id, placed_on.epoch
        else:
            new = api.NewSession(begin.container_name, begin.agent, begin.env)
            session = await self._store.write(_create_in_container, who, session_id, new)
            if session.last_seq and not session.held:  # As in `start`, it must not run again.
                return SESSION_ENDED
            runner_id, epoch = session.runner_id, None
        async with self._dropping_if_refused(session_id):
            begun = await self._router.call(runner_id, begin, turn_id)
        if begun.failure is not None and begun.failure.part != commands.Part.PROMPT:
            await self._store.write(sessions.drop_unstarted, session_id)
        elif epoch is None or not self._router.linked_at(runner_id, epoch):
            # This holds for `SESSION_ENDED` too, whose entries are still to come.
            await self._hold_new(runner_id, session_id)
        return begun

    async def _begin_resumed(
        self, who: Identity, begin: commands.Begin, turn_id: str
    ) -> commands.Begun:
        """Send a `begin` that resumes. Its bind moves and holds the row, which is never dropped."""
        session, known = await self._store.read(_look_up, who, begin.session_id, (turn_id,))
        begun = commands.Begun()
        if known is None:
            name = begin.container_name
            container = await self._store.read(placement.find_container, who.tenant, name)
            if container is None:
                raise CompassError(Code.NOT_FOUND, f"no container {name}")
            if session.held and container.runner_id != session.runner_id:
                await self._wait_until_released(session)
            begun = await self._router.call(container.runner_id, begin, turn_id)
        if begun.failure is None and (session.agent, session.env) != (begin.agent, begin.env):
            await self._store.write(sessions.set_agent, session.id, begin.agent, begin.env)
        return begun

    @asynccontextmanager
    async def _dropping_if_refused(self, session_id: str) -> AsyncIterator[None]:
        try:
            yield
        except CompassError as error:
            if error.code != Code.UNAVAILABLE:  # Then it may have started, and enroll will tell.
                await self._store.write(sessions.drop_unstarted, session_id)
            raise

    async def _hold_new(self, runner_id: str, session_id: str) -> None:
        """Undo what an enroll does to a session that its runner has not heard of yet.

        We can rule an enroll out only if the runner has had the same link to this server since
        before the row was written.
        """
        with suppress(CompassError):  # It has started, whatever the store says.
            await self._store.write(sessions.hold_new, runner_id, session_id)

    async def resume(
        self, who: Identity, resume: api.Resume, ticket: RequestTicket
    ) -> commands.Started:
        """Begin a session's next lifetime. Raises `ALREADY_RUNNING` if it is live."""
        return await self._resume(who, resume, ticket, ticket.request_id)

    async def _resume(
        self, who: Identity, resume: api.Resume, ticket: RequestTicket, command_id: str
    ) -> commands.Started:
        session = await self._store.read(sessions.get, who.tenant, resume.session_id)
        await self._refuse_if_in_step(session)
        await self._refuse_if_peer(session)
        name = resume.container_name or session.container_name
        owner = Identity(session.tenant, session.account)
        needs = Needs(agent=session.agent, labels=tuple(session.labels))
        provision = partial(self._containers.ensure, owner, name, needs, ticket)
        container = await self._store.read(placement.find_container, who.tenant, name)
        if container is not None and container.account != session.account:
            raise CompassError(Code.PERMISSION_DENIED, f"container {name} is another account's")
        if container is not None and await self._store.read(
            runners.is_draining, who.tenant, container.runner_id
        ):
            await self._store.write(transactions.leave_if_draining, owner, name, needs)
            container = await self._store.read(placement.find_container, who.tenant, name)
        if session.held and (container is None or container.runner_id != session.runner_id):
            await self._wait_for_release(session)
        runner_id = container.runner_id if container else await provision(new_id())

        async def start_on(runner_id: str, command_id: str) -> commands.Started:
            start = commands.Start(name, None, session.id, session.agent, session.env)
            start = await self._with_gateway(start, session, runner_id)
            return await self._send(ticket, runner_id, start, command_id)

        try:
            return await start_on(runner_id, command_id)
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
        # The runner refused before it bound, so this one retry binds exactly once.
        return await start_on(await provision(new_id()), derived_id(command_id, "again"))

    async def _with_gateway(
        self, start: commands.Start, session: Row, runner_id: str
    ) -> commands.Start:
        """Ask for a gateway if the session may have peers. An older runner would ignore that."""
        if not session.max_peers:
            return start
        found = await self._store.read(runners.of_tenant, session.tenant, runner_id)
        if not any("gateway" in each.features for each in found):
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"runner {runner_id} lacks the `gateway` feature, which peers need; upgrade it",
            )
        return evolve(start, gateway=(PEER_TOOLS,))

    async def _refuse_if_peer(self, session: Row) -> None:
        """A peer is idle once its session has stopped, and its patch is read then."""
        if session.container_name.startswith(PEER_CONTAINER):
            peer = await self._store.read(peers.find, session.id)
            if peer is not None and peer.state != peers.Phase.REMOVED:
                if session.held:
                    await self._refuse_if_live(session)
                raise CompassError(
                    Code.FAILED_PRECONDITION,
                    f"session {session.id} is a peer of {peer.parent_id}, which alone can wake it;"
                    " prompt that session instead",
                )

    async def _refuse_if_in_step(self, session: Row) -> None:
        """Between its turns, a step's workspace is being merged or checked, and must not change."""
        if step := await self._store.read(sessions.step_in, session.tenant, session.container_name):
            if session.held:
                await self._refuse_if_live(session)
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"session {session.id} belongs to step {step.id}, which is not in a turn now. Once"
                " the step has ended or asks for approval, send it back with"
                f" `compass-runner plan revise {step.id} TEXT --plan {step.plan_id}`",
            )

    async def _send(
        self, ticket: RequestTicket, runner_id: str, command: Request[R], command_id: str
    ) -> R:
        """Send a command, or raise `ABORTED` if a later request has overtaken this one."""
        ticket.about_to_send(runner_id)
        return await self._router.call(runner_id, command, command_id)

    async def _wait_for_release(self, session: Row) -> None:
        """Wait until a stopped session's last entry is stored, which usually takes a moment."""
        await self._refuse_if_live(session)
        await self._wait_until_released(session)

    async def _refuse_if_live(self, session: Row) -> None:
        if await self._is_live(session):
            raise CompassError(
                Code.ALREADY_RUNNING, f"session {session.id} is live in {session.container_name}"
            )

    async def _wait_until_released(self, session: Row) -> None:
        with (
            trio.move_on_after(_WAIT_FOR_RELEASE),
            self._store.changes.watch(f"session:{session.id}") as watch,
        ):
            while (await self._store.read(sessions.get, session.tenant, session.id)).held:
                await watch.wait()
            return
        raise CompassError(
            Code.UNAVAILABLE, f"runner {session.runner_id} is still sending its transcript; retry"
        )

    async def _is_live(self, session: Row) -> bool:
        try:
            found = await self._router.call(session.runner_id, commands.Status(session.id))
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return False
        return any(status.state != commands.State.ERRORED for status in found.statuses)

    async def prompt(
        self, who: Identity, prompt: commands.Prompt, ticket: RequestTicket
    ) -> commands.Prompted:
        """Queue a turn, waking the session if it is not live. A retry never makes a second turn.

        The runner's ledger sees to that, unless the runner has restarted. But then the session
        must be woken, which stores all its old entries first, and the turn is found among them.
        """
        # A refusal is recorded under its id, so the try after a wake needs one of its own.
        ids = (ticket.request_id, derived_id(ticket.request_id, "woken"))
        session, known = await self._store.read(_look_up, who, prompt.session_id, ids)
        refusal = None
        for turn_id in ids:
            if known is None and (refusal is not None or not session.held):
                await self._wake(who, session.id, ticket)
                session, known = await self._store.read(_look_up, who, session.id, ids)
            if known is not None:
                return commands.Prompted(known)
            try:
                await self._send(ticket, session.runner_id, prompt, turn_id)
            except CompassError as error:
                if error.code not in (Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                    raise
                refusal = error
                continue
            ticket.finish()  # So that pipelined prompts share the commit of the next write.
            with suppress(CompassError):  # It is accepted, whatever the store says.
                await self._store.write(turns.note_accepted, who.tenant, session.id, turn_id)
                if session.container_name.startswith(STEP_CONTAINER):
                    await self._store.write(_note_steering, who, session.container_name)
            return commands.Prompted(turn_id)
        assert refusal is not None
        raise refusal

    async def _wake(self, who: Identity, session_id: str, ticket: RequestTicket) -> None:
        if (failure := ticket.wake_failure) is not None:
            raise CompassError(failure.code, failure.message)
        try:
            await self._resume(who, api.Resume(session_id), ticket, new_id())
        except CompassError as error:
            ticket.raise_if_aborted()
            session = await self._store.read(sessions.get, who.tenant, session_id)
            # Another server may have woken it, or another session may have its container.
            if error.code != Code.ALREADY_RUNNING or not await self._is_live(session):
                ticket.share_wake_failure(error)
                raise

    async def cancel(self, who: Identity, cancel: commands.Cancel, ticket: RequestTicket) -> Done:
        """End a session's running and queued turns. A stopped session has none."""
        session = await self._store.read(sessions.get, who.tenant, cancel.session_id)
        try:
            if session.held:
                await self._router.call(session.runner_id, cancel, ticket.request_id)
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
        return Done()

    async def stop(self, who: Identity, stop: commands.Stop, ticket: RequestTicket) -> Done:
        """Return once a session is stopped. An unknown session counts as stopped."""
        session = await self._store.read(placement.find_session, who.tenant, stop.session_id)
        if session is None:
            return Done()
        # A resume that we have overtaken may be on its way to a runner that has yet to bind.
        runner_ids = set(ticket.overtaken_at)
        # Even when it is not held, a resume may be under way, or the runner may list it `ERRORED`.
        if session.held or self._router.reachable(session.runner_id):
            runner_ids.add(session.runner_id)
        for runner_id in sorted(runner_ids):
            await self._router.call(runner_id, stop, ticket.request_id)
        if session.errored:
            with suppress(CompassError):  # It is stopped, whatever the store says.
                await self._store.write(sessions.clear_error, session.id)
        if session.max_peers:
            await joining.end_peers_for_client(self._store, session)
        return Done()

    async def reload(
        self, who: Identity, reload: commands.Reload, ticket: RequestTicket
    ) -> commands.Started:
        """Restart a live session's agent, or resume a session that is not live."""
        session = await self._store.read(sessions.get, who.tenant, reload.session_id)
        if session.held and await self._is_live(session):
            return await self._send(ticket, session.runner_id, reload, ticket.request_id)
        # A restarted runner no longer has the session's environment, and a resume brings it.
        command_id = derived_id(ticket.request_id, "resume")
        return await self._resume(who, api.Resume(session.id), ticket, command_id)


def _create_in_container(
    db: Connection, who: Identity, session_id: str, new: api.NewSession
) -> Row:
    """Write a session's row, but refuse even a retry once the container's runner is lost.

    That loss does not end a session which an earlier enroll had released before it began.
    """
    session = sessions.create(db, who, session_id, new)
    if not (session.last_seq or placement.find_container(db, who.tenant, new.container_name)):
        raise CompassError(Code.NOT_FOUND, f"no container {new.container_name}")
    return session


def _look_up(
    db: Connection, who: Identity, session_id: str, turn_ids: tuple[str, ...]
) -> tuple[Row, str | None]:
    return sessions.get(db, who.tenant, session_id), turns.first_known(db, session_id, turn_ids)


def _note_steering(db: Connection, who: Identity, container: str) -> None:
    """Store who has prompted a running step. The text is in the transcript, where it is masked."""
    if step := sessions.step_in(db, who.tenant, container):
        events.add(db, step.plan_id, events.event("step.steered", step.id, by=who.account))
