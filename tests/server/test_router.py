import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.link.errors import ConnectionLost, Replaced
from compass_runner.protocol.commands import Provision, Provisioned

from ..store.support import enroll, refused


async def provision(world, name, request_id=None):
    return await world.begin(world.server.runners.call, "r1", Provision(name), request_id)


async def test_results_are_matched_in_any_order(world, autojump_clock):
    runner = await world.runner()
    results = [await provision(world, name) for name in "abc"]
    for frame in reversed([await runner.expect("provision") for _ in "abc"]):
        await runner.answer(frame, **frame["provision"])
    assert [(await result()).container_name for result in results] == list("abc")


async def test_a_retry_joins_the_first_call(world, autojump_clock):
    runner = await world.runner()
    first, retry = await provision(world, "a", "id"), await provision(world, "a", "id")
    await runner.answer(await runner.expect("provision"), container_name="a")
    assert await first() == await retry() == Provisioned("a")
    assert await runner.hears_nothing()


async def test_an_id_cannot_stand_for_two_commands(world, autojump_clock):
    await world.runner()
    await provision(world, "a", "id")
    with refused("INVALID_ARGUMENT"):
        await world.server.runners.call("r1", Provision("b"), "id")


async def test_a_callers_timeout_leaves_the_command_running(world, autojump_clock):
    runner = await world.runner()
    with trio.move_on_after(1):
        await world.server.runners.call("r1", Provision("a"), "id")
    frame = await runner.expect("provision")
    retry = await provision(world, "a", "id")
    assert await runner.hears_nothing()
    await runner.answer(frame, container_name="a")
    assert await retry() == Provisioned("a")


async def test_unanswered_commands_are_resent_in_their_first_order(world, autojump_clock):
    old = await world.runner()
    for name in "zyxw":
        await provision(world, name)
    sent = [await old.expect("provision") for _ in "zyxw"]
    await old.answer(sent.pop(1), container_name="y")
    await wait_all_tasks_blocked()
    old.transport.cut()
    new = await world.runner()
    assert new.enrolled["reattached"]
    assert new.unread == [], "the reply to enroll comes before any command"
    assert [await new.expect("provision") for _ in sent] == sent


async def test_commands_fail_and_are_not_resent_to_a_restarted_runner(world, autojump_clock):
    old = await world.runner()
    result = await provision(world, "a")
    old.transport.cut()
    new = await world.runner(boot="b2")
    with refused("UNAVAILABLE", "restarted"):
        await result()
    assert await new.hears_nothing()


async def test_commands_wait_a_minute_for_a_runner_that_has_gone(world, autojump_clock):
    (await world.runner()).transport.cut()
    with refused("UNAVAILABLE", "not connected|is lost"):
        await world.server.runners.call("r1", Provision("a"))
    assert 60 <= trio.current_time() <= 62


async def test_the_new_link_wins_and_the_old_ones_close_changes_nothing(world, autojump_clock):
    old = await world.runner()
    old.transport.black_hole()
    new = await world.runner()
    await trio.sleep(70)
    result = await provision(world, "a")
    frame = await new.expect("provision")
    await trio.sleep(2)
    await new.answer(frame, container_name="a")
    assert await result() == Provisioned("a")


@pytest.mark.parametrize(("boot", "told"), [("b1", ConnectionLost), ("twin", Replaced)])
async def test_only_a_twin_is_told_not_to_come_back(world, autojump_clock, boot, told):
    old = await world.runner()
    await world.runner(boot=boot)
    with pytest.raises(told):
        await old.receive()


async def test_a_link_is_closed_if_a_later_enroll_landed_but_never_attached(world, autojump_clock):
    runner = await world.runner()
    await enroll(world.store)
    with pytest.raises(ConnectionLost, match="another link has enrolled"):
        await runner.receive()
