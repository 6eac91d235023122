"""`arrival-order`, for the requests of clients.

A runner keeps the order of the commands that it gets. But a client's request reads the store before
it becomes a command, and may become several: a prompt to a stopped session is a `start` and then a
`prompt`. So each request gets a ticket on arrival, which joins the queue of the session and of the
container that the request names. The request runs once the earlier tickets in those queues have
finished. A session's requests are also ordered with those that name its container. The store says
which container that is, and is asked only if both kinds of request are waiting or running.

`cancel`, `stop` and `remove` are how a client ends something slow, so they wait only briefly. Then
they overtake. The commands that earlier requests have already sent are ahead of theirs at the
runner. Any other command that they would have undone must now never be sent, since it would take
effect after them, and so its request fails with `ABORTED`.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import attrgetter

import trio
from attrs import Factory, define

from ..protocol import api
from ..protocol.commands import Cancel, Prompt, Reload, Remove, Stop
from ..protocol.errors import Code, CompassError
from ..store import sessions
from ..store.store import Store

# For how many seconds a `cancel`, a `stop` or a `remove` waits for earlier requests.
OVERTAKE_AFTER = 0.5
# With more waiting sessions than this, it is cheaper to search the store by container.
_MAX_IDS_IN_QUERY = 100
# The requests that may overtake, each with those whose effect it would undo.
_UNDOES: dict[type, tuple[type, ...]] = {
    Cancel: (Prompt,),
    Stop: (Prompt, Reload, api.Resume),
    Remove: (Prompt, Reload, api.Resume, api.NewSession, api.NewContainer),
}


@define(eq=False)
class RequestTicket:
    """One request's place in the order of arrival. A ticket in no queue is never aborted."""

    request: api.SessionRequest
    request_id: str
    number: int = 0
    # The queues that it is in. That of its session comes first.
    queues: list[list["RequestTicket"]] = Factory(list)
    running: bool = False
    finished: trio.Event = Factory(trio.Event)
    waiting: trio.CancelScope = Factory(trio.CancelScope)
    # The kind of the later request that has overtaken and aborted this one.
    aborted_by: str | None = None
    # Why an earlier prompt could not wake the session, if that happened while this one waited.
    wake_failure: CompassError | None = None
    # The runner that its latest command was sent to.
    runner_id: str | None = None
    # The runners at which the requests that this one has aborted may still have a command.
    overtaken_at: set[str] = Factory(set)

    @property
    def session(self) -> str | None:
        """The session that the request names, if it names one."""
        return getattr(self.request, "session_id", None)

    @property
    def container(self) -> str | None:
        """The container that the request names, if it names one."""
        return getattr(self.request, "container_name", None)

    def finish(self) -> None:
        """Leave the queues, and let the next request run. Only the first call counts."""
        if not self.finished.is_set():
            self.finished.set()
            for queue in self.queues:
                del queue[_count_earlier(queue, self)]

    def share_wake_failure(self, error: CompassError) -> None:
        """Spare the prompts that wait right behind this one the same slow failure."""
        for queue in self.queues:
            for later in queue[_count_earlier(queue, self) + 1 :]:
                if not isinstance(later.request, Prompt):
                    break
                later.wake_failure = error

    def raise_if_aborted(self) -> None:
        """Raise `ABORTED` if a later request has aborted this one."""
        if self.aborted_by is not None:
            raise CompassError(
                Code.ABORTED,
                f"a later {self.aborted_by} ended this {self.request.kind} early;"
                " to run it after all, send it as a new request",
            )

    def about_to_send(self, runner_id: str) -> None:
        """Raise `ABORTED` if no more may be sent. No checkpoint may come before the send."""
        self.raise_if_aborted()
        self.runner_id = runner_id

    def overtake(self, earlier: "RequestTicket") -> None:
        """Abort an earlier request, if this one would have undone it."""
        if not isinstance(earlier.request, _UNDOES[type(self.request)]):
            return
        earlier.aborted_by = earlier.aborted_by or self.request.kind
        earlier.waiting.cancel()
        if earlier.runner_id is not None:
            self.overtaken_at.add(earlier.runner_id)


# The unfinished tickets that name one session or one container, oldest first.
_Queue = list[RequestTicket]


@define
class _TenantQueues:
    sessions: dict[str, _Queue] = Factory(dict)
    containers: dict[str, _Queue] = Factory(dict)


class RequestOrder:
    """The queues of every session and container that has an unfinished request."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tenants: defaultdict[str, _TenantQueues] = defaultdict(_TenantQueues)
        self._numbers = itertools.count()

    @asynccontextmanager
    async def admit(
        self, tenant: str, request: api.SessionRequest, request_id: str
    ) -> AsyncIterator[RequestTicket]:
        """Wait until the request may run, and keep later ones waiting until the block ends.

        The request takes its place before the first checkpoint. This raises `ABORTED` if a later
        request aborts it while it waits.
        """
        ticket = RequestTicket(request, request_id, next(self._numbers))
        queues = self._tenants[tenant]
        names = (queues.sessions, ticket.session), (queues.containers, ticket.container)
        for table, name in names:
            if name:
                ticket.queues.append(queue := table.setdefault(name, []))
                queue.append(ticket)
        try:
            if type(request) in _UNDOES:
                await self._wait_or_overtake(tenant, ticket)
            else:
                with ticket.waiting:
                    await self._wait(tenant, ticket)
                ticket.raise_if_aborted()
            ticket.running = True
            yield ticket
        finally:
            ticket.finish()
            for table, name in names:
                if name and table.get(name) == []:
                    del table[name]

    async def _wait(self, tenant: str, ticket: RequestTicket) -> None:
        await _wait_for_earlier(ticket.queues, ticket)
        # This comes second, because an earlier request may have moved the session.
        await _wait_for_earlier(await self._related(tenant, ticket), ticket)

    async def _wait_or_overtake(self, tenant: str, ticket: RequestTicket) -> None:
        while True:
            with trio.move_on_after(OVERTAKE_AFTER):
                await self._wait(tenant, ticket)
                return
            queues = ticket.queues + await self._related(tenant, ticket)
            ahead = [each for queue in queues for each in queue[: _count_earlier(queue, ticket)]]
            moves = [each for each in ahead if _moves_out(each, ticket.container)]
            # Removing a container cannot hurry a session that is moving out of it, and whether the
            # remove is to stop that session depends on how the move ends.
            move = next((each for each in moves if each.running), None)
            if move is None:
                break
            await move.finished.wait()
        # From its first move on, a session is in another container, so the remove undoes nothing.
        leaves_at = {each.session: each.number for each in reversed(moves)}
        for earlier in ahead:
            if earlier.number < leaves_at.get(earlier.session, ticket.number):
                ticket.overtake(earlier)

    async def _related(self, tenant: str, ticket: RequestTicket) -> list[_Queue]:
        """Return the queues of its session's container, and of the sessions in its container."""
        queues = self._tenants[tenant]

        def any_ahead(table: dict[str, _Queue]) -> bool:
            return any(queue and queue[0].number < ticket.number for queue in table.values())

        related = []
        if ticket.session and any_ahead(queues.containers):
            home = await self._store.read(sessions.container_of, tenant, ticket.session)
            related.append(queues.containers.get(home or ""))
        if ticket.container and any_ahead(queues.sessions):
            among = list(queues.sessions) if len(queues.sessions) <= _MAX_IDS_IN_QUERY else None
            inside = await self._store.read(sessions.placed_in, tenant, ticket.container, among)
            queue = queues.containers[ticket.container]
            moving_in = {each.session for each in queue[: _count_earlier(queue, ticket)]}
            related += [queues.sessions.get(name) for name in inside | moving_in if name]
        return [queue for queue in related if queue]


def _moves_out(ticket: RequestTicket, container: str | None) -> bool:
    return container is not None and ticket.container not in (None, container)


def _count_earlier(queue: _Queue, ticket: RequestTicket) -> int:
    return bisect.bisect_left(queue, ticket.number, key=attrgetter("number"))


async def _wait_for_earlier(queues: list[_Queue], ticket: RequestTicket) -> None:
    for queue in queues:
        # Waiting for the nearest one means that a ticket which finishes wakes one task, not all.
        while count := _count_earlier(queue, ticket):
            await queue[count - 1].finished.wait()
