"""A server and a runner in this process, with a client."""

import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio
from attrs import evolve, frozen
from sqlalchemy import Connection

from .agents.interface import Agent
from .agents.shell import ShellAgent
from .client import Client, open_client
from .embedding import open_in_folder, open_link
from .engines.process import ProcessEngine
from .hosting import Hosted, ServerOptions, host_server
from .link.dial import dial
from .link.memory import dial_in_memory
from .link.redial import Dial
from .peers.keeper import wait_until_removed
from .plans.api import PlanApi
from .protocol.errors import Code, CompassError
from .protocol.frames import RUNNER_PATH
from .protocol.plans import Continuation, ReadContinuation
from .runner.arguments import EngineFactory
from .runner.folder import claim_folder
from .runner.options import RunnerOptions
from .runner.runner import Runner
from .server.scope import FLEET, Scope
from .store import plans
from .store.prepared import Row
from .store.store import open_store
from .store.tokens import DEFAULT, Identity


@frozen
class Local:
    """The parts that `open_local` has started."""

    client: Client
    hosted: Hosted
    runner: Runner
    runner_id: str


@asynccontextmanager
async def open_local(
    state_dir: Path,
    options: RunnerOptions | None = None,
    engine: EngineFactory = ProcessEngine,
    agents: Mapping[str, Agent] | None = None,
    *,
    max_parallel: int = 4,
    origin: str | None = None,
    plan: str | None = None,
    in_memory: bool = False,
) -> AsyncIterator[Local]:
    """Run a server, a runner and a client for the block.

    `engine` makes the engine from the folder that its containers are to be in. The runner dials
    the server's port like any other, unless `in_memory` joins them by a channel, which carries the
    same frames for less.

    Several calls may share a state folder, and so its database. Each takes the first free runner
    id, and with it whatever a killed process left behind. With `origin`, or a `plan`'s id, it first
    tries the id that last ran that plan, in order to continue the steps that were interrupted.

    Leaving the block normally stops every session and stores all its entries, however long that
    takes. A cancellation kills the agents at once. Everything else works until the block has ended,
    and then ends in this order: the client, the runner, the server and the store.
    """
    async with AsyncExitStack() as stack:
        settings = ServerOptions(state_dir=state_dir, max_parallel=max_parallel)
        preferred = await _last_scope(settings.database, origin, plan) if origin or plan else None
        folder = await _claim_any(stack, state_dir, preferred)
        async with open_local_in(
            folder, settings, options, engine, agents, in_memory=in_memory
        ) as local:
            yield local


@asynccontextmanager
async def open_local_in(
    folder: Path,
    settings: ServerOptions,
    options: RunnerOptions | None,
    engine: EngineFactory,
    agents: Mapping[str, Agent] | None,
    *,
    in_memory: bool = False,
    wait_for_space: bool = True,
) -> AsyncIterator[Local]:
    """Run a server, a runner and a client in a runner's folder that the caller has locked.

    It ends as `open_local` does. Without `wait_for_space`, a full disk does not delay that.
    """
    runner_id = folder.name
    async with (
        host_server(evolve(settings, scope=Scope.of_run(runner_id))) as hosted,
        open_in_folder(
            folder,
            evolve(options or RunnerOptions(), runner_id=runner_id),
            engine,
            agents or {"shell": ShellAgent()},
            how_to_store="the next `compass-runner run` or `prune` stores them",
        ) as runner,
    ):
        identity = Identity(runner_id=runner_id)
        dial_server: Dial = (
            partial(dial_in_memory, partial(hosted.server.links.serve_runner, identity))
            if in_memory
            else partial(dial, hosted.url, RUNNER_PATH, hosted.endpoints.invite(identity))
        )
        async with (
            open_link(runner, dial_server, 60),
            open_client(hosted.url, hosted.endpoints.invite(Identity())) as client,
        ):
            yield Local(client, hosted, runner, runner_id)
            await runner.finish(wait_for_space=wait_for_space)
            with suppress(CompassError):  # The next `run` or `prune` removes them.
                await wait_until_removed(hosted.store, runner_id)


async def read_continuation(
    state_dir: Path, request: ReadContinuation
) -> tuple[Continuation, bool]:
    """Answer from the state folder, with no server. Also return whether a `run` had the plan.

    Raises `NOT_FOUND` if there is no such plan, and does not make a database for that.
    """
    database = ServerOptions(state_dir=state_dir).database
    if not await trio.Path(database).exists():
        raise CompassError(Code.NOT_FOUND, f"nothing has run in {state_dir}")
    async with open_store(database) as store:
        found = await PlanApi(store).handle(Identity(), request, "")
        assert isinstance(found, Continuation)
        return found, (await store.read(plans.get, found.plan.plan_id)).scope != FLEET.name


async def _last_scope(database: str | Path, origin: str | None, plan_id: str | None) -> str | None:
    def find(db: Connection) -> Row | None:
        if plan_id is None:
            return plans.newest(db, DEFAULT, [origin or ""])
        return plans.get(db, plan_id) if plans.exists(db, plan_id) else None

    async with open_store(database) as store:
        plan = await store.read(find)
    return plan.scope if plan else None


async def _claim_any(stack: AsyncExitStack, state_dir: Path, preferred: str | None) -> Path:
    numbered = (f"run-{number}" for number in itertools.count(1))
    for runner_id in itertools.chain([preferred] if preferred else [], numbered):
        try:
            return await stack.enter_async_context(claim_folder(state_dir, runner_id))
        except CompassError as error:
            if error.code != Code.ALREADY_RUNNING:
                raise
    raise AssertionError("unreachable")
