"""`no-self-deadlock`, and what a new config bundle does to sessions."""

import pytest
import trio

from compass_runner.protocol.errors import Code, CompassError

from .looking import at_once, codes, output, states, stop_reasons, turn, types


async def config(rig, session_id):
    return await turn(rig, session_id, "cat $COMPASS_CONFIG_DIR/rules")


async def push(rig, text):
    rig.push_config({"rules": text.encode()})
    await rig.settle()


async def quiet(turn):
    pass


@pytest.mark.parametrize("end", [{"session_id": "s"}, {"container_name": "c"}])
async def test_no_self_deadlock_a_refresh_completes_and_so_does_the_next_command(rig, end):
    await rig.session("c", "s")
    with at_once():
        await push(rig, "new")
        assert await config(rig, "s") == "new"
        await rig.send("stop" if "session_id" in end else "remove", **end)
    assert rig.count("bind_lifetime") == 1


async def test_no_self_deadlock_the_lock_is_held_across_the_reload(rig):
    await rig.session("c", "s")
    gate = rig.gate("put", "c")
    await push(rig, "new")
    prompt = rig.send("prompt", session_id="s", text="true")
    await rig.settle()
    assert (gate.parked, prompt.done) == (1, False)
    gate.open()
    await prompt
    await rig.settle()
    assert types(rig, "s")[1:] == ["lifetime_end", "lifetime_start", "prompt", "turn_end"]


async def test_no_self_deadlock_a_burst_makes_one_more_pass(rig):
    await rig.session("c", "s")
    before, gate = rig.count("fetch_config"), rig.gate("fetch_config")
    for number in range(20):
        await push(rig, str(number))
    assert await states(rig) == {"s": "READY"}
    gate.open()
    await rig.settle()
    assert (rig.count("fetch_config") - before, rig.count("bind_lifetime")) == (2, 1)
    assert await config(rig, "s") == "19"


async def test_no_self_deadlock_a_turn_is_awaited_without_the_lock(rig):
    for name in "ab":
        await rig.session(name, name)
        await turn(rig, name, "sleep 1000")
    await push(rig, "new")
    with at_once():
        await rig.send("stop", session_id="a")
    await trio.sleep(1001)
    assert (rig.count("bind_lifetime", "a"), stop_reasons(rig, "b")) == (0, ["end_turn"])
    assert await config(rig, "b") == "new"


async def test_no_self_deadlock_a_stuck_refresh_holds_up_no_other(rig):
    for name in "abc":
        await rig.session(name, name)
    rig.gate("put", "a"), rig.gate("put", "c")
    for text in ("one", "two"):
        await push(rig, text)
        assert await config(rig, "b") == text


@pytest.mark.parametrize("phase", ["put", "launch"])
async def test_no_self_deadlock_a_refresh_has_a_deadline_and_ends_its_lifetime(rig, phase):
    rig.agent("quiet", quiet)
    await rig.session("c", "s", agent="quiet")
    rig.gate(phase, "c")
    await push(rig, "new")
    await trio.sleep(1000)
    assert await states(rig) == {"s": "ERRORED"}
    assert types(rig, "s") == ["lifetime_start", "lifetime_end"] * 2


async def test_no_self_deadlock_a_failed_reload_is_tried_again_after_enroll(rig):
    await rig.session("c", "s")
    gate = rig.gate("bind_lifetime")
    gate.fail(CompassError(Code.UNAVAILABLE, "the store is down"))
    await push(rig, "new")
    assert await states(rig) == {"s": "ERRORED"}
    gate.open()
    await rig.reconnect()
    assert await config(rig, "s") == "new"


async def test_no_self_deadlock_a_signal_missed_with_the_link_down_is_made_up(rig):
    await rig.session("c", "s")
    await rig.cut()
    await push(rig, "new")
    await rig.reconnect()
    assert await config(rig, "s") == "new"


async def test_a_version_pushed_during_a_failing_reload_gets_its_own_try(rig):
    rig.agent("quiet", quiet)
    await rig.session("c", "s", agent="quiet")
    gate = rig.gate("launch")
    await push(rig, "hangs the agent")
    await push(rig, "fixed")
    await gate.reached(2)
    gate.open()
    await rig.settle()
    assert await states(rig) == {"s": "READY"}


async def test_only_sessions_whose_version_moved_are_reloaded(rig):
    await rig.session("a", "old")
    await turn(rig, "old", "sleep 10")
    await push(rig, "new")
    await rig.session("b", "young")
    assert await config(rig, "young") == "new"
    await trio.sleep(11)
    rig.send_frame({"config_version": {"version": 1}})
    await rig.settle()
    await rig.reconnect()
    assert (rig.count("bind_lifetime", "old"), rig.count("bind_lifetime", "young")) == (1, 0)


async def test_a_crashed_session_is_not_revived(rig):
    await rig.session("c", "s")
    await rig.restart()
    await push(rig, "new")
    assert await states(rig) == {"s": "ERRORED"}


async def test_a_refused_refresh_does_not_revive_a_session_that_crashes_later(rig):
    async def crash(turn):
        raise RuntimeError("crash")

    rig.agent("crash", crash)
    await rig.session("c", "s", agent="crash")
    rig.fill_disk()
    assert await codes(rig.send("prompt", session_id="s", text="x")) == ["RESOURCE_EXHAUSTED"]
    await push(rig, "one")
    rig.fill_disk(False)
    await trio.sleep(1)
    await turn(rig, "s", "x")
    await push(rig, "two")
    assert await states(rig) == {"s": "ERRORED"}


async def test_a_session_that_was_starting_during_a_pass_catches_up(rig):
    gate = rig.gate("fetch_secrets")
    await rig.send("provision", container_name="c")
    start = rig.send("start", container_name="c", session_id="s")
    await gate.reached()
    await push(rig, "new")
    gate.open()
    await start
    await rig.settle()
    assert await config(rig, "s") == "new"


async def test_a_failed_fetch_is_tried_again(rig):
    await rig.session("c", "s")
    gate = rig.gate("fetch_config")
    gate.fail(CompassError(Code.UNAVAILABLE, "the store is down"))
    await push(rig, "new")
    gate.open()
    await trio.sleep(10)
    assert await config(rig, "s") == "new"


@pytest.mark.parametrize("phase", ["commit_transcript", "bind_lifetime", "fetch_secrets"])
async def test_arrival_order_a_refresh_cut_by_the_link_goes_before_the_repeats(rig, phase):
    await rig.session("c", "s")
    await rig.settle()
    gate = rig.gate(phase)
    await push(rig, "new")
    prompt = rig.send("prompt", session_id="s", text="cat $COMPASS_CONFIG_DIR/rules")
    await rig.settle()
    await rig.cut()
    gate.open()
    rig.gate("fetch_config").open(delay=1)
    await rig.reconnect()
    await prompt
    await rig.settle()
    assert output(rig, "s") == "new"
