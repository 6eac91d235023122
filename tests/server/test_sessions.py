import trio

from compass_runner.protocol.api import NewSession, TurnEnd
from compass_runner.store import sessions
from compass_runner.store.sessions import id_for
from compass_runner.store.tokens import Identity

from ..store.support import refused, row
from .support import wire_entry


async def accept_resume(runner, session):
    start = await runner.expect("start")
    assert start["start"]["resume_session_id"] == session
    await runner.call("bind_lifetime", container_name="c", session_id=session)
    await runner.answer(start, session_id=session)


async def accept_prompt(runner):
    prompt = await runner.expect("prompt")
    await runner.answer(prompt, turn_id=prompt["request_id"])
    return prompt["request_id"]


async def test_a_session_has_its_row_before_start_is_answered_and_loses_it_if_refused(
    world, autojump_clock
):
    runner = await world.runner()
    started = await world.begin(world.client.start, "c")
    start = await runner.expect("start")
    assert (await row(world.store, start["start"]["session_id"])).held
    await runner.refuse(start, "ALREADY_RUNNING")
    with refused("ALREADY_RUNNING"):
        await started()
    assert await world.client.status() == []


async def test_a_repeated_start_does_not_run_again_on_a_restarted_runner(world, autojump_clock):
    runner, client = await world.runner(), world.link(Identity())
    first = await world.begin(client.call, "start", container_name="c")
    start = await runner.expect("start")
    await runner.answer(start, session_id=start["start"]["session_id"])
    reply = await first()
    await runner.commit(reply["start"]["session_id"], wire_entry(1))
    restarted = await world.runner(boot="b2")
    assert await client.call("start", container_name="c") == reply
    # Like a second server, this way in has no record of the first reply.
    again = await world.server.runners.start_session(Identity(), NewSession("c"), "c")
    assert again == reply["start"]["session_id"]
    assert await restarted.hears_nothing()


async def test_a_start_that_a_reconcile_overtook_is_held(world, autojump_clock):
    await world.runner()
    session = id_for("default", "id")
    await world.store.write(sessions.create, Identity(), session, NewSession("c"))
    runner = await world.runner(spooled=[])
    started = await world.begin(world.server.api.start, Identity(), NewSession("c"), "id")
    await runner.answer(await runner.expect("start"), session_id=session)
    await started()
    assert (await row(world.store, session)).held


async def test_bind_after_accept_a_refused_resume_changes_nothing(world, autojump_clock):
    runner = await world.runner(containers=["c", "d"])
    session = await world.session(runner)
    await runner.commit(session, wire_entry(1))
    before = await row(world.store, session)
    resumed = await world.begin(world.client.resume, session, container="d")
    await runner.refuse(await runner.expect("start"), "ALREADY_RUNNING")
    with refused("ALREADY_RUNNING"):
        await resumed()
    assert await row(world.store, session) == before


async def test_not_found_leads_to_one_provision_and_one_bind(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner, stopped=True)
    resumed = await world.begin(world.client.resume, session)
    await runner.refuse(await runner.expect("start"), "NOT_FOUND")
    await runner.answer(await runner.expect("provision"), container_name="c")
    assert (await row(world.store, session)).base == 0
    await accept_resume(runner, session)
    await resumed()
    assert (await row(world.store, session)).base == 1
    assert await runner.hears_nothing()


async def test_a_second_not_found_is_final(world, autojump_clock):
    runner = await world.runner()
    resumed = await world.begin(world.client.resume, await world.session(runner, stopped=True))
    await runner.refuse(await runner.expect("start"), "NOT_FOUND")
    await runner.answer(await runner.expect("provision"), container_name="c")
    await runner.refuse(await runner.expect("start"), "NOT_FOUND")
    with refused("NOT_FOUND"):
        await resumed()


async def test_a_resume_elsewhere_waits_for_the_last_entry(world, autojump_clock):
    old, new = await world.runner(), await world.runner("r2", containers=["d"])
    session = await world.session(old)
    await world.begin(world.client.resume, session, container="d")
    await old.refuse(await old.expect("status"), "NOT_FOUND")
    assert await new.hears_nothing()
    await old.commit(session, wire_entry(1, "lifetime_end"))
    assert (await new.expect("start"))["start"]["resume_session_id"] == session


async def test_two_wakes_at_once_make_one_lifetime(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner, stopped=True)
    prompted = [await world.begin(world.client.prompt, session, text) for text in "ab"]
    await accept_resume(runner, session)
    assert {await accept_prompt(runner) for _ in "ab"} == {await each() for each in prompted}
    assert await runner.hears_nothing()


async def test_a_prompt_just_behind_a_stop_wakes_the_session_under_a_new_id(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    prompted = await world.begin(world.client.prompt, session, "hi")
    await runner.refuse(first := await runner.expect("prompt"), "NOT_FOUND")
    await accept_resume(runner, session)
    assert await accept_prompt(runner) == await prompted() != first["request_id"]


async def test_a_turn_lost_with_its_runner_ends_and_is_not_run_again(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    prompted = await world.begin(world.client.prompt, session, "hi", request_id="id")
    turn = await accept_prompt(runner)
    await prompted()
    restarted = await world.runner(boot="b2")
    assert (await world.client.wait(session, turn)).stop_reason == "error"
    assert await world.client.prompt(session, "hi", request_id="id") == turn
    assert await restarted.hears_nothing()


async def test_a_repeated_reload_of_a_stopped_session_makes_one_lifetime(world, autojump_clock):
    runner, client = await world.runner(), world.link(Identity())
    session = await world.session(runner, stopped=True)
    first = await world.begin(client.call, "reload", session_id=session)
    await accept_resume(runner, session)
    assert await first() == await client.call("reload", session_id=session)
    assert await runner.hears_nothing()


async def test_a_repeated_removal_of_a_secret_gets_the_first_reply(world, autojump_clock):
    client = world.link(Identity())
    await world.client.set_secret("KEY", "value")
    replies = [await client.call("remove_secret", name="KEY") for _ in "12"]
    assert [each.get("error") for each in replies] == [None, None]


async def test_wait_outlasts_a_long_poll_and_ends_at_once(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    await runner.commit(session, wire_entry(1, "prompt", turn_id="t"))
    ended = await world.begin(world.client.wait, session, "t")
    await trio.sleep(25.1)
    now = trio.current_time()
    await runner.commit(
        session, wire_entry(2, "turn_end", turn_id="t", stop_reason="end_turn", exit_code=3)
    )
    assert await ended() == TurnEnd("end_turn", 3)
    assert trio.current_time() == now


async def test_status_does_not_wait_long_for_a_silent_runner(world, autojump_clock):
    await world.session(await world.runner())
    assert [each.state for each in await world.client.status()] == ["UNREACHABLE"]
    assert trio.current_time() <= 2


async def test_provision_with_no_runner_says_how_to_get_one(world, autojump_clock):
    await world.runner(tenant="b")
    with refused("UNAVAILABLE", "compass-runner connect"):
        await world.client.provision("a")
