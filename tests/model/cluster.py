"""The real server, store and two runners on memory links, with faults to arm between them."""

import json
import logging
import random
import shutil
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import outcome
import trio
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from compass_runner._nursery import open_service_nursery
from compass_runner.agents.shell import ShellAgent
from compass_runner.client import client_over
from compass_runner.link.errors import LinkError
from compass_runner.link.memory import memory_pair
from compass_runner.protocol.errors import CompassError
from compass_runner.runner.options import RunnerOptions
from compass_runner.server.server import open_server
from compass_runner.store import placement, transcripts
from compass_runner.store.store import open_store
from compass_runner.store.tokens import Identity
from compass_runner.testing.harness import RunnerHarness

from ..store.support import inline

RUNNERS = ("r1", "r2")
WRITES = {placement.bind: "bind_lifetime", transcripts.commit: "commit_transcript"}
# An integer is a number of scheduler ticks, which stops amid a request; a float is seconds.
PAUSES = st.sampled_from([0.01, 0.3, 1.5]) | st.integers(0, 60)
SEEDS = st.integers(0, 2**16)


async def pause_for(pause):
    for delay in [0] * pause if isinstance(pause, int) else [pause]:
        await trio.sleep(delay)


@contextmanager
def no_errors_logged():
    """Fail if the block logs an error, which is how a bug in a background task shows."""
    handler, errors = logging.Handler(logging.ERROR), []
    handler.emit = lambda record: errors.append(handler.format(record))
    logging.getLogger("compass_runner").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("compass_runner").removeHandler(handler)
    assert not errors


class Witness:
    """The shell agent, noting what really ran. Both runners share one."""

    def __init__(self):
        self.live = Counter()
        self.doubled = set()
        self.runs = Counter()

    @asynccontextmanager
    async def launch(self, context):
        session = context.env["COMPASS_SESSION"]
        if self.live[session]:
            self.doubled.add(session)
        self.live[session] += 1
        try:
            async with ShellAgent().launch(context) as shell:
                yield SimpleNamespace(take_turn=partial(self._take_turn, shell))
        finally:
            self.live[session] -= 1

    async def _take_turn(self, shell, turn):
        self.runs[turn.text] += 1
        return await shell.take_turn(turn)


class Cluster:
    def __init__(self, server, store, nursery, folder):
        self.server = server
        self.store = store
        self.witness = Witness()
        self.harnesses = {}
        #: How often each fault has struck, and each kind of write has been asked for.
        self.seen = Counter()
        self._nursery = nursery
        self._links = {}
        self._down_for = {}
        self._to_lose = {}
        self._to_delay = {}
        self._write, self.store.write = self.store.write, self._write_or_delay
        for name in RUNNERS:
            harness = RunnerHarness(nursery, RunnerOptions(runner_id=name), folder / name)
            harness.agents["shell"] = self.witness
            self.harnesses[name] = harness

    def cut(self, peer, seconds=0.1):
        self._down_for[peer] = seconds
        self._links[peer].cut()

    def lose_reply(self, kind, seconds=0.1):
        """The next reply of this kind on a runner's link, from either side, goes down with it."""
        self._to_lose["runner", kind] = seconds

    def lose_clients_reply(self, kind):
        self._to_lose["client", kind] = 0

    def land_late(self, kind, seconds):
        """The next such write loses its link, and reaches the database this much later."""
        self._to_delay[kind] = seconds

    def disarm(self):
        self._to_lose.clear()
        self._to_delay.clear()

    async def boot(self, runner):
        await self.harnesses[runner].boot()
        self.harnesses[runner].start_soon(partial(self._stay_linked, runner))

    async def restart(self, runner):
        """Kill the runner, and start another on what it left."""
        await wait_all_tasks_blocked()
        self.cut(runner)
        await self.harnesses[runner].kill()
        await self.boot(runner)
        self.seen["restart"] += 1

    async def _stay_linked(self, runner):
        while True:
            ours, theirs = memory_pair()
            self._links[runner] = ours
            ours.send = partial(self._send_or_lose, runner, "request_id", ours.send)
            theirs.send = partial(self._send_or_lose, runner, "call_id", theirs.send)
            identity = Identity(runner_id=runner)
            self._nursery.start_soon(_serve, self.server.links.serve_runner, identity, theirs)
            with suppress(LinkError):
                await self.harnesses[runner].runner.serve(ours)
            ours.cut()
            await trio.sleep(self._down_for.pop(runner, 0.1))

    async def _send_or_lose(self, peer, id_key, send, messages):
        side = "client" if peer == "client" else "runner"
        for message in map(json.loads, messages):
            for frame in message if isinstance(message, list) else [message]:
                for kind in frame:
                    if id_key in frame and (side, kind) in self._to_lose:
                        self.seen[f"{side} link lost {kind}"] += 1
                        self.cut(peer, self._to_lose.pop((side, kind)))
        await send(messages)

    async def _write_or_delay(self, query, *args):
        kind = WRITES.get(query)
        self.seen[kind or "other write"] += 1
        if kind in self._to_delay:
            self.seen[f"late {kind}"] += 1
            self._nursery.start_soon(self._land, self._to_delay.pop(kind), query, args)
            self.cut(args[0].runner_id)
            await trio.sleep_forever()
        return await self._write(query, *args)

    async def _land(self, seconds, query, args):
        await trio.sleep(seconds)
        with suppress(CompassError):
            await self._write(query, *args)

    @asynccontextmanager
    async def dial(self):
        ours, theirs = memory_pair()
        self._links["client"] = ours
        theirs.send = partial(self._send_or_lose, "client", "request_id", theirs.send)
        self._nursery.start_soon(_serve, self.server.links.serve_client, Identity(), theirs)
        yield ours

    async def uploaded(self):
        """Wait until both runners are linked and have nothing left to send."""
        for _ in range(600):
            await trio.sleep(0.1)
            if all(
                self.server.runners.is_linked(name)
                and not harness.runner.statistics().unsent_entries
                for name, harness in self.harnesses.items()
            ):
                return
        raise AssertionError("a runner never finished uploading")


def uneven(seed, longest=0):
    """Return a `run_blocking` whose calls take unequal times, as calls in threads do.

    Each takes some scheduler ticks, and now and then up to `longest` seconds. The time may pass
    before or after the work.
    """
    dice = random.Random(seed)

    async def pause():
        for _ in range(dice.choice([0, 0, 1, 2, 7])):
            await trio.lowlevel.cancel_shielded_checkpoint()
        if longest and dice.random() < 0.1:
            with trio.CancelScope(shield=True):  # A thread cannot be cancelled either.
                await trio.sleep(dice.uniform(0, longest))

    async def run_blocking(work):
        await trio.lowlevel.checkpoint()
        await pause()
        result = outcome.capture(work)
        await pause()
        return result.unwrap()

    return run_blocking


async def pipeline(client, *requests):
    """Send requests in this order without waiting, and return each one's result or error."""
    outcomes = []
    for pending in [client._calls.submit(each) for each in requests]:
        try:
            outcomes.append(await pending.result())
        except CompassError as error:
            outcomes.append(error)
    return outcomes


async def _serve(serve, identity, transport):
    with suppress(LinkError):
        await serve(identity, transport)


@asynccontextmanager
async def open_cluster(empty_database, run_blocking=inline):
    """Containers `a` and `b` are on `r1`, and `c` and `d` on `r2`."""
    with tempfile.TemporaryDirectory(prefix="compass-model-") as folder:
        async with (
            open_store(Path(shutil.copy(empty_database, folder)), run_blocking) as store,
            open_server(store) as server,
            open_service_nursery() as nursery,
        ):
            # With no threads the pool has one connection, and here nothing cuts the power.
            await store.read(lambda db: db.exec_driver_sql("PRAGMA synchronous = OFF").close())
            cluster = Cluster(server, store, nursery, Path(folder))
            for runner in RUNNERS:
                await cluster.boot(runner)
            async with client_over(cluster.dial) as cluster.client:
                for container, runner in zip("abcd", sorted(RUNNERS * 2), strict=True):
                    await cluster.client.provision(container, runner=runner)
                yield cluster
