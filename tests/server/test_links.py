"""Links that begin, end and are evicted at the same moment, under many schedules."""

import json
import shutil
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from compass_runner._nursery import open_service_nursery
from compass_runner.link.errors import LinkError
from compass_runner.protocol.commands import Provision
from compass_runner.protocol.errors import CompassError
from compass_runner.server.server import open_server
from compass_runner.store import presence, tokens
from compass_runner.store.store import open_store
from compass_runner.store.tokens import Identity
from compass_runner.testing import run_seeded

from ..model.cluster import PAUSES, SEEDS, no_errors_logged, pause_for, uneven
from ..store.support import inline
from .support import World

LOST_AFTER = 10


@asynccontextmanager
async def open_scratch_store(empty_database, run_blocking=inline):
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(Path(shutil.copy(empty_database, folder)), run_blocking) as store:
            await store.read(lambda db: db.exec_driver_sql("PRAGMA synchronous = OFF").close())
            yield store


@asynccontextmanager
async def open_world(store):
    async with (
        open_server(store, lost_after=LOST_AFTER) as server,
        open_service_nursery() as nursery,
    ):
        yield World(server, store, nursery)


def enroll_frame(boot="b1"):
    has = {"features": [], "containers": [], "sessions": []}
    return {"call_id": "e", "enroll": {"runner_id": "r1", "boot_id": boot, **has}}


@pytest.mark.parametrize("seed", range(4))
def test_a_runner_may_enroll_in_the_tick_in_which_its_old_link_ends(empty_database, seed):
    async def scenario():
        async with open_scratch_store(empty_database) as store, open_world(store) as world:
            for ticks in [*range(12)] * 2:
                old, new = await world.runner(), world.link(Identity(runner_id="r1"))
                await new.send(enroll_frame())
                await pause_for(ticks)
                old.transport.cut()
                assert "enroll" in await new.receive()
                called = await world.begin(world.server.runners.call, "r1", Provision("c"))
                await new.answer(await new.expect("provision"), container_name="c")
                await called()

    run_seeded(scenario, seed)


class Player:
    """Plays one runner's links to two servers. Every link answers each command that it gets."""

    def __init__(self, worlds):
        self.worlds = worlds
        self.links = []
        self.boot = 0
        self.unanswered = 0

    async def enroll(self, at, restarted):
        self.boot += restarted
        world, token = self.worlds[at], f"token-{len(self.links)}"
        await world.store.write(tokens.create, token, Identity(runner_id="r1"))
        identity = await world.server.api.identify(token)
        link = world.link(identity)
        link.token_id, link.enroll_replies, link.open = identity.token_id, [], True
        self.links.append(link)
        world.nursery.start_soon(self._serve, link, f"boot-{self.boot}")
        return link

    async def _serve(self, link, boot):
        with suppress(LinkError, trio.EndOfChannel):
            await link.send(enroll_frame(boot))
            while True:
                frame = json.loads(await link.transport.receive())
                if "call_id" in frame:
                    link.enroll_replies.append(frame)
                else:
                    assert link.enroll_replies, "a command came before the reply to enroll"
                    await link.answer(frame, **frame["provision"])
        link.open = False

    async def end(self, age, how):
        link = self.links[-1 - age % len(self.links)]
        if how == "revoke":
            with suppress(CompassError):
                await self.worlds[0].store.write(tokens.revoke, link.token_id)
        elif how == "close":
            await link.transport.close()
        else:
            getattr(link.transport, how)()

    async def call(self, at):
        async def call():
            try:
                await self.worlds[at].server.runners.call("r1", Provision("c"))
            except CompassError as error:
                assert error.code == "UNAVAILABLE"
            self.unanswered -= 1

        self.unanswered += 1
        self.worlds[at].nursery.start_soon(call)


SERVER = st.sampled_from([0, 0, 1])
ENDINGS = st.sampled_from(["cut", "close", "break_send", "revoke"])
ACTIONS = st.one_of(
    st.tuples(st.just("enroll"), SERVER, st.booleans()),
    st.tuples(st.just("end"), st.integers(0, 2), ENDINGS),
    st.tuples(st.just("call"), SERVER),
)
HISTORY = {
    "steps": st.lists(st.tuples(ACTIONS, PAUSES), min_size=3, max_size=12),
    "slowest": st.sampled_from([0, 0.05, 0.8]),
    "seed": SEEDS,
}


async def play(player, steps):
    await player.enroll(0, False)
    for (action, *arguments), pause in steps:
        await getattr(player, action)(*arguments)
        await pause_for(pause)


async def check_links(empty_database, steps, slowest, seed):
    async with (
        open_scratch_store(empty_database, uneven(seed, slowest)) as store,
        open_world(store) as first,
        open_world(store) as second,
    ):
        await play(player := Player([first, second]), steps)
        await trio.sleep(5)
        assert sum(link.open for link in player.links) <= 1, "an old link was left open"
        linked = [each.server.runners.is_linked("r1") for each in player.worlds]
        assert sum(linked) == sum(link.open for link in player.links)
        listed = (await first.server.api.list_runners(Identity())).runners
        assert any(each.state == "connected" for each in listed) == any(linked)

        last = await player.enroll(0, False)
        await trio.sleep(5)
        for world in player.worlds:
            with trio.fail_after(10):
                await world.server.runners.call("r1", Provision("c"))
        assert last.open
        assert not player.unanswered
        for link in player.links:
            assert len(link.enroll_replies) <= 1
            assert all("enroll" in each for each in link.enroll_replies)


async def check_shutdown(empty_database, steps, slowest, seed):
    async with open_scratch_store(empty_database, uneven(seed, slowest / 8)) as store:
        tasks = count_tasks()
        with trio.CancelScope() as scope:
            async with open_world(store) as first, open_world(store) as second:
                await play(Player([first, second]), steps)
                scope.cancel()
                began = trio.current_time()
                await trio.sleep_forever()
        assert trio.current_time() - began < 2
        assert count_tasks() == tasks
        runners, beats = await store.read(presence.survey)
        assert not beats, "a server that has shut down is still listed"
        assert not any(each.server_id for each in runners)


def count_tasks():
    return trio.lowlevel.current_statistics().tasks_living


@pytest.mark.parametrize("check", [check_links, check_shutdown])
@given(**HISTORY)
@settings(max_examples=5)
def test_any_history_of_links(empty_database, check, steps, slowest, seed):
    with no_errors_logged():
        run_seeded(partial(check, empty_database, steps, slowest, seed), seed)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_links, check_shutdown])
@given(**HISTORY)
@settings(max_examples=60)
def test_many_more_histories_of_links(empty_database, check, steps, slowest, seed):
    with no_errors_logged():
        run_seeded(partial(check, empty_database, steps, slowest, seed), seed)
