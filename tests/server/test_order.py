"""`arrival-order`, from the client: requests that are sent without waiting keep their order."""

from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.protocol import api
from compass_runner.protocol.commands import Cancel, Prompt, Reload, Remove, Stop
from compass_runner.protocol.errors import CompassError
from compass_runner.server import ordering
from compass_runner.store import placement, turns
from compass_runner.testing import run_seeded

from ..model.cluster import open_cluster, pipeline, uneven
from ..store.support import refused, row
from .test_sessions import accept_prompt, accept_resume


@pytest.fixture
def on_schedules(empty_database):
    """Run a scenario with a session in container `a`, under several orders of tasks."""

    def run(scenario):
        async def main(seed):
            async with open_cluster(empty_database, uneven(seed)) as cluster:
                await scenario(cluster, await cluster.client.start("a"))

        for seed in range(3):
            run_seeded(partial(main, seed), seed)

    return run


def codes(outcomes):
    return [each.code if isinstance(each, CompassError) else None for each in outcomes]


@pytest.mark.parametrize("state", ["live", "stopped", "removed"])
def test_arrival_order_of_a_clients_prompts(on_schedules, state):
    async def scenario(cluster, session):
        first = {"live": [], "stopped": [Stop(session)], "removed": [Remove("a")]}[state]
        texts = [f"echo {n}" for n in range(8)]
        *_, last = await pipeline(cluster.client, *first, *(Prompt(session, t) for t in texts))
        await cluster.client.wait(session, last.turn_id)
        assert list(cluster.witness.runs) == texts

    on_schedules(scenario)


def test_arrival_order_a_clients_cancel_covers_earlier_prompts_and_no_later_one(on_schedules):
    async def scenario(cluster, session):
        slow, quick = Prompt(session, "sleep 9"), Prompt(session, "true")
        sent = Stop(session), slow, slow, Cancel(session), quick
        _, one, two, _, three = await pipeline(cluster.client, *sent)
        ends = [await cluster.client.wait(session, each.turn_id) for each in (one, two, three)]
        assert [each.stop_reason for each in ends] == ["cancelled", "cancelled", "end_turn"]

    on_schedules(scenario)


def test_arrival_order_of_a_clients_requests_for_a_container_and_its_session(on_schedules):
    async def scenario(cluster, session):
        outcomes = await pipeline(
            cluster.client,
            Reload(session),
            Stop(session),
            api.NewContainer("e", "r2"),
            api.Resume(session, "e"),
            Prompt(session, "true"),
            Remove("e"),
            api.NewContainer("e", "r1"),
            api.NewSession("e"),
            Remove("e", force=True),
        )
        assert codes(outcomes) == [None] * 9
        await cluster.uploaded()
        assert not +cluster.witness.live
        assert await cluster.store.read(placement.find_container, "default", "e") is None

    on_schedules(scenario)


async def test_arrival_order_holds_when_a_client_repeats_what_was_answered(world, autojump_clock):
    runner, client = await world.runner(), world.client_link()
    session = await world.session(runner, stopped=True)
    await client.call("cancel", session_id=session)
    prompted = await world.begin(world.client.prompt, session, "after the cancel")
    await accept_resume(runner, session)
    await accept_prompt(runner)
    await prompted()
    await world.begin(client.call, "cancel", session_id=session)
    assert await runner.hears_nothing()


@pytest.mark.parametrize("kind", ["cancel", "stop", "remove"])
async def test_a_slow_wake_is_overtaken_and_its_prompts_never_run(world, autojump_clock, kind):
    runner = await world.runner()
    session = await world.session(runner, stopped=True)
    prompted = [await world.begin(world.client.prompt, session, text) for text in "ab"]
    start = await runner.expect("start")
    await runner.call("bind_lifetime", container_name="c", session_id=session)
    ended = await world.begin(getattr(world.client, kind), "c" if kind == "remove" else session)
    later = await world.begin(world.client.prompt, session, "later")
    overtaking = await runner.expect(kind)
    assert trio.current_time() <= 0.5
    await runner.answer(start, session_id=session)
    await runner.answer(overtaking)
    await ended()
    for each in prompted:
        with refused("ABORTED", f"a later {kind}"):
            await each()
    prompt = await runner.expect("prompt")
    assert prompt["prompt"]["text"] == "later"
    await runner.answer(prompt, turn_id="t")
    await later()


async def test_a_cancel_is_answered_during_a_slow_reload(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    await world.begin(world.client.reload, session)
    await runner.expect("status")
    cancelled = await world.begin(world.client.cancel, session)
    await runner.answer(await runner.expect("cancel"))
    await cancelled()
    assert trio.current_time() <= 0.5


async def test_a_forced_remove_reaches_a_slow_provision_and_leaves_no_row(world, autojump_clock):
    runner = await world.runner()
    provisioned = await world.begin(world.client.provision, "new")
    started = await world.begin(world.client.start, "new")
    removed = await world.begin(world.client.remove, "new", force=True)
    provision, remove = await runner.expect("provision"), await runner.expect("remove")
    assert trio.current_time() <= 0.5
    # The provision ended just before the remove arrived, and its reply is handled second.
    await runner.answer(remove)
    await wait_all_tasks_blocked()
    await runner.answer(provision, container_name="new")
    await provisioned()
    await removed()
    with refused("ABORTED"):
        await started()
    assert await world.store.read(placement.find_container, "default", "new") is None


async def test_a_stop_keeps_a_waiting_move_from_starting_afterwards(world, autojump_clock):
    old, new = await world.runner(), await world.runner("r2", containers=["d"])
    session = await world.session(old)
    resumed = await world.begin(world.client.resume, session, container="d")
    await old.refuse(await old.expect("status"), "NOT_FOUND")
    stopped = await world.begin(world.client.stop, session)
    await old.answer(await old.expect("stop"))
    await stopped()
    await old.end_lifetime(session)
    assert await new.hears_nothing()
    with refused("ABORTED"):
        await resumed()
    assert not (await row(world.store, session)).held


async def test_a_stop_follows_a_move_to_a_runner_that_has_yet_to_bind(world, autojump_clock):
    old, new = await world.runner(), await world.runner("r2", containers=["d"])
    session = await world.session(old, stopped=True)
    await world.begin(world.client.resume, session, container="d")
    await new.expect("start")
    stopped = await world.begin(world.client.stop, session)
    for runner in (old, new):
        await runner.answer(await runner.expect("stop"))
    await stopped()


async def test_a_remove_does_not_overtake_a_move_out_of_its_container(world, autojump_clock):
    runner, _ = await world.runner(), await world.runner("r2", containers=["d"])
    session = await world.session(runner)
    resumed = await world.begin(world.client.resume, session, container="d")
    status = await runner.expect("status")
    removed = await world.begin(world.client.remove, "c")
    assert await runner.hears_nothing()
    live = {"session_id": session, "container_name": "c", "state": "READY"}
    await runner.answer(status, statuses=[live])
    with refused("ALREADY_RUNNING"):
        await resumed()
    await runner.answer(await runner.expect("remove"))
    await removed()


async def test_no_request_waits_for_another_sessions(world, autojump_clock):
    runner = await world.runner()
    slow, other = await world.session(runner, stopped=True), await world.session(runner)
    await world.begin(world.client.prompt, slow, "hi")
    await runner.expect("start")
    await world.begin(world.client.provision, "elsewhere")
    await runner.expect("provision")
    prompted = await world.begin(world.client.prompt, other, "hi")
    assert await accept_prompt(runner) == await prompted()
    assert trio.current_time() == 0


async def test_a_remove_aborts_nothing_of_a_session_that_is_about_to_move_out(
    world, autojump_clock
):
    runner = await world.runner(containers=["c", "d"])
    session = await world.session(runner)
    stopped = await world.begin(world.client.stop, session)
    resumed = await world.begin(world.client.resume, session, container="d")
    prompted = await world.begin(world.client.prompt, session, "in d")
    removed = await world.begin(world.client.remove, "c")
    slow_stop, remove = await runner.expect("stop"), await runner.expect("remove")
    await runner.answer(slow_stop)
    await runner.answer(remove)
    start = await runner.expect("start")
    assert start["start"]["container_name"] == "d"
    await runner.answer(start, session_id=session)
    assert await accept_prompt(runner) == await prompted()
    for each in stopped, resumed, removed:
        await each()


async def test_prompts_that_wait_behind_a_failed_wake_fail_with_it(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner, stopped=True)
    prompted = [await world.begin(world.client.prompt, session, text) for text in "abc"]
    await runner.refuse(await runner.expect("start"), "INTERNAL")
    assert await runner.hears_nothing()
    for each in prompted:
        with refused("INTERNAL"):
            await each()
    later = await world.begin(world.client.prompt, session, "later")
    await accept_resume(runner, session)
    assert await accept_prompt(runner) == await later()


async def test_a_prompt_does_not_wait_for_the_last_one_to_be_stored(
    world, autojump_clock, monkeypatch
):
    runner = await world.runner()
    session, write, stored = await world.session(runner), world.store.write, trio.Event()

    async def slow_write(query, *args):
        if query is turns.note_accepted:
            await stored.wait()
        return await write(query, *args)

    monkeypatch.setattr(world.store, "write", slow_write)
    prompted = [await world.begin(world.client.prompt, session, text) for text in "ab"]
    turn_ids = [await accept_prompt(runner) for _ in prompted]
    stored.set()
    assert [await each() for each in prompted] == turn_ids


async def test_many_waiting_sessions_are_still_ordered_with_their_container(
    world, autojump_clock, monkeypatch
):
    monkeypatch.setattr(ordering, "_MAX_IDS_IN_QUERY", 0)
    runner = await world.runner()
    session = await world.session(runner)
    await world.begin(world.client.stop, session)
    stop = await runner.expect("stop")
    await world.begin(world.client.start, "c")
    assert await runner.hears_nothing()
    await runner.answer(stop)
    await runner.expect("start")
