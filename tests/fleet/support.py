"""Real servers and runners on one store, joined by memory links, for a virtual clock."""

import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path

import pytest
import trio
from sqlalchemy import select

from compass_runner._nursery import open_service_nursery
from compass_runner.client import client_over
from compass_runner.link.errors import LinkError
from compass_runner.peers.calls import PeerCalls
from compass_runner.peers.keeper import open_keeper
from compass_runner.plans.api import PlanApi
from compass_runner.plans.attempt import Attempts
from compass_runner.plans.remover import Remover
from compass_runner.plans.supervisor import open_supervisor
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.plans import PlanOptions
from compass_runner.runner.options import RunnerOptions
from compass_runner.server import transactions
from compass_runner.server.scope import FLEET, Scope
from compass_runner.server.server import open_server
from compass_runner.store.database import Database
from compass_runner.store.store import open_store
from compass_runner.store.tokens import Identity
from compass_runner.testing.gates import Gate
from compass_runner.testing.harness import RunnerHarness

from ..link.lossy import lossy_pair
from ..model.cluster import Witness
from ..store.support import inline

LOST_AFTER = 10


async def until(condition, seconds=60):
    """On the virtual clock. `condition` may be async."""
    with trio.fail_after(seconds):
        while True:
            found = condition()
            if found := await found if hasattr(found, "__await__") else found:
                return found
            await trio.sleep(0.25)


async def refusal(awaitable):
    with pytest.raises(CompassError) as caught:
        await awaitable
    return caught.value


class StoreView:
    """One server's way to the shared store, which can fail or hang."""

    def __init__(self, store):
        self._store = store
        self.changes, self.run_blocking = store.changes, store.run_blocking
        self.failing = ()
        self.hung_until = 0
        # If this is a list, each query is added to it, with its kind.
        self.queries = None

    async def _query(self, kind, *args, **kwargs):
        if self.queries is not None:
            self.queries.append((kind, args[0]))
        if self.hung_until:
            await trio.sleep_until(self.hung_until)
        if kind.removesuffix("_later") in self.failing:
            await trio.lowlevel.checkpoint()
            raise CompassError(Code.UNAVAILABLE, "the database is away")
        return await getattr(self._store, kind)(*args, **kwargs)

    async def read(self, *args):
        return await self._query("read", *args)

    async def write(self, *args, **kwargs):
        return await self._query("write", *args, **kwargs)

    async def write_later(self, *args, **kwargs):
        return await self._query("write_later", *args, **kwargs)


class Node:
    """A server with its supervisor and a client. With a scope, it is a `run`'s."""

    def __init__(self, store, leads, scope, max_parallel):
        self.store = StoreView(store)
        self.leads = leads
        self._scope, self._max_parallel = scope, max_parallel
        self._life = trio.CancelScope()
        self.alive = True

    async def live(self, task_status):
        scope = Scope.of_run(self._scope) if self._scope else FLEET
        with self._life:
            async with AsyncExitStack() as stack:
                enter = stack.enter_async_context
                self.server = server = await enter(
                    open_server(
                        self.store,
                        lost_after=LOST_AFTER,
                        scope=scope,
                        plans=PlanApi(self.store, self._scope).handle,
                        peers=lambda runners: PeerCalls(self.store, runners, scope).answer,
                    )
                )
                await enter(
                    open_keeper(self.store, server.runners, self._scope, lambda: self.leads)
                )
                await enter(
                    open_supervisor(
                        self.store,
                        Attempts(self.store, server.runners),
                        max_parallel=self._max_parallel,
                        scope=self._scope,
                        place=transactions.place_new,
                        remover=Remover(self.store, server.runners),
                        leads=lambda: self.leads,
                    )
                )
                self._links = await enter(open_service_nursery())
                self.client = await enter(client_over(self._dial))
                task_status.started()
                await trio.sleep_forever()

    @property
    def router(self):
        """For tests of the relay, which queue commands and look at routes directly."""
        return self.server.runners._router

    def kill(self):
        self.alive, self.store.failing = False, ("read", "write")
        self._life.cancel()

    def accept(self, runner=None):
        ours, theirs = lossy_pair()
        serve = self.server.links.serve_runner if runner else self.server.links.serve_client

        async def served():
            try:
                with suppress(LinkError):
                    await serve(Identity(runner_id=runner), theirs)
            finally:
                theirs.cut()

        self._links.start_soon(served)
        return ours

    @asynccontextmanager
    async def _dial(self):
        yield self.accept()

    async def session(self, container, **where):
        await self.client.provision(container, **where)
        return await self.client.start(container)

    async def say(self, session, text):
        return await self.client.wait(session, await self.client.prompt(session, text))

    async def entries(self, session):
        entries = [each async for each in self.client.transcript(session)]
        assert [each.seq for each in entries] == list(range(1, len(entries) + 1))
        return [each.data for each in entries]

    async def where(self, session):
        [info] = await self.client.status(session)
        return info.runner_id

    async def states(self):
        return {each.runner_id: each.state for each in await self.client.runners()}

    async def submit(self, *prompts, markdown=None, **options):
        options = PlanOptions(**{"agent": "shell", **options})
        submit = self.client.submit_plan("p", prompts=prompts, markdown=markdown, options=options)
        return (await submit).plan_id

    async def told(self, plan, kind):
        return [each.message async for each in self.client.plan_events(plan) if each.kind == kind]

    async def finish(self, plan):
        """The runner of each step's last attempt, once all are done."""
        with trio.fail_after(120):
            async for _ in self.client.plan_events(plan, follow=True):
                pass
        steps = await self.client.plan_steps(plan)
        assert {each.state for each in steps} == {"done"}
        return [await self.where(each.session_id) for each in steps]


class Machine(RunnerHarness):
    """A runner that keeps dialling `node`."""

    node = link = None

    async def boot(self):
        await super().boot()
        self.start_soon(self._stay_linked)

    async def _stay_linked(self):
        while True:
            if self.node is not None and self.node.alive:
                self.link = self.node.accept(self._options.runner_id)
                with suppress(LinkError, CompassError):
                    await self.runner.serve(self.link)
                self.link.cut()
            await trio.sleep(0.5)

    def hold(self, operation):
        self.gates.gates.append(gate := Gate(operation, None))
        return gate

    def unplug(self):
        self.node = None
        if self.link is not None:
            self.link.cut()

    async def move(self, node):
        self.unplug()
        self.node = node
        await trio.sleep(0.01)
        await until(partial(node.server.runners.is_linked, self._options.runner_id))


class Fleet:
    def __init__(self, store, nursery, folder):
        self.store, self.nursery, self._folder = store, nursery, folder
        self.witness = Witness()

    async def server(self, *, leads=False, scope="", max_parallel=4):
        node = Node(self.store, leads, scope, max_parallel)
        await self.nursery.start(node.live)
        return node

    async def runner(self, name, node, agents=(), **options):
        options = RunnerOptions(runner_id=name, **options)
        machine = Machine(self.nursery, options, self._folder / name)
        machine.agents = dict.fromkeys(("shell", *agents), self.witness)
        await machine.boot()
        await machine.move(node)
        return machine

    async def rows(self, table):
        return await self.store.read(lambda db: db.execute(select(table)).all())


@cache
def _empty_database():
    with tempfile.TemporaryDirectory() as folder:
        Database(path := Path(folder, "compass.db")).close()
        return path.read_bytes()


@asynccontextmanager
async def open_fleet(folder, **options):
    """Two servers, of which the first leads."""
    (database := folder / "compass.db").write_bytes(_empty_database())
    async with (
        open_store(database, run_blocking=inline) as store,
        open_service_nursery() as nursery,
    ):
        await store.read(lambda db: db.exec_driver_sql("PRAGMA synchronous = OFF").close())
        fleet = Fleet(store, nursery, folder)
        yield fleet, await fleet.server(leads=True, **options), await fleet.server(**options)
        assert not fleet.witness.doubled
