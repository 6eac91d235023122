"""The dispatch invariants, on the real dispatcher and host. Each test is named for its rule."""

import pytest
import trio

from compass_runner import Code, CompassError
from compass_runner.link.errors import ConnectionLost, SendFailed
from compass_runner.testing import open_rig, run_seeded

from .looking import at_once, codes, resume, states, stop_reasons, types


async def test_no_head_of_line_stop_passes_a_slow_provision(rig):
    await rig.session("quick", "s")
    gate = rig.gate("create", "slow")
    provision = rig.send("provision", container_name="slow")
    await gate.reached()
    with at_once():
        assert await rig.send("stop", session_id="s") == {}
    assert not provision.done
    gate.open()
    assert await provision == {"container_name": "slow"}


async def test_no_head_of_line_status_and_cancel_take_no_lock(rig):
    await rig.session("c", "s")
    gate = rig.gate("end_processes")
    stop = rig.send("stop", session_id="s")
    await gate.reached()
    with at_once():
        assert await states(rig) == {"s": "READY"}
        await rig.send("cancel", session_id="s")
    gate.open()
    await stop


async def test_execute_once_a_retry_joins_the_running_command(rig):
    await rig.send("provision", container_name="c")
    gate = rig.gate("fetch_secrets")
    first = rig.send("start", request_id="x", container_name="c", session_id="s")
    await gate.reached()
    again = rig.send("start", request_id="x", container_name="c", session_id="s")
    third = rig.send("start", request_id="x", container_name="c", session_id="s")
    await rig.settle()
    gate.open()
    assert await first == await again == await third == {"session_id": "s"}
    assert rig.count("fetch_secrets") == 1


async def test_execute_once_across_links(rig):
    await rig.session("c", "s")
    await rig.settle()
    rig.break_send()
    prompt = rig.send("prompt", session_id="s", text="echo hi")
    await rig.link_ended()
    assert not prompt.done
    await rig.reconnect()
    assert await prompt == {"turn_id": prompt.request_id}
    await rig.settle()
    assert rig.count("spawn") == 1


async def test_execute_once_records_errors_but_not_transient_ones(rig):
    gate = rig.gate("create")
    for name, code, later in ("a", Code.INTERNAL, "INTERNAL"), ("b", Code.UNAVAILABLE, "OK"):
        gate.fail(CompassError(code, "no"))
        assert await rig.send("provision", request_id=name, container_name=name).code() == code
        gate.open()
        assert await rig.send("provision", request_id=name, container_name=name).code() == later


async def test_execute_once_a_command_cancelled_before_its_effect_runs_again(rig):
    gate = rig.gate("create")
    provision = rig.send("provision", container_name="c")
    await gate.reached()
    await rig.reconnect()
    gate.open()
    await provision
    assert rig.count("create") == 2


async def test_execute_once_refuses_an_id_with_another_body(rig):
    await rig.send("provision", request_id="x", container_name="a")
    other = rig.send("provision", request_id="x", container_name="b")
    assert await other.code() == "INVALID_ARGUMENT"


async def test_execute_once_does_not_record_status(rig):
    assert await rig.send("status", request_id="x") == {"statuses": []}
    await rig.session("c", "s")
    assert len((await rig.send("status", request_id="x"))["statuses"]) == 1


async def test_cause_first_a_broken_send_then_end_of_stream_raises(rig):
    rig.break_send()
    rig.send("status")
    assert isinstance(await rig.link_ended(), SendFailed)


async def test_cause_first_a_clean_close_does_not_raise_and_a_cut_does(rig):
    await rig.close()
    assert await rig.link_ended() is None
    await rig.reconnect()
    await rig.cut()
    assert isinstance(await rig.link_ended(), ConnectionLost)


async def test_no_leaks_the_loop_returns_only_after_its_commands_have_ended(rig):
    gate = rig.gate("create")
    rig.send("provision", container_name="c")
    await gate.reached()
    await rig.close()
    assert (gate.parked, rig.statistics().commands_running) == (0, 0)


@pytest.mark.parametrize("phase", ["create", "spawn", "commit"])
async def test_no_leaks_a_cancelled_provision_is_rolled_back(autojump_clock, phase):
    async with open_rig(setup="true", max_provisions=1) as rig:
        gate = rig.gate(phase)
        for name in "aab":
            rig.send("provision", container_name=name)
        await gate.reached()
        await rig.close()
        assert gate.parked == 0
        rig.assert_nothing_leaked()


@pytest.mark.parametrize("phase", ["fetch_secrets", "launch"])
async def test_no_leaks_a_cancelled_start_leaves_no_agent_and_no_entry(rig, phase):
    rig.agent("bot", lambda turn: turn.say("hi"))
    await rig.send("provision", container_name="c")
    gate = rig.gate(phase)
    start = rig.send("start", container_name="c", session_id="s", agent="bot")
    await gate.reached()
    await rig.cut()
    rig.assert_nothing_leaked()
    gate.open()
    await rig.reconnect()
    await start
    await rig.settle()
    assert types(rig, "s") == ["lifetime_start"]


async def test_no_leaks_a_teardown_that_has_begun_finishes(rig):
    await rig.session("c", "s")
    gate = rig.gate("destroy")
    gate.open(delay=3)
    remove = rig.send("remove", container_name="c")
    await gate.reached()
    await rig.cut()
    assert rig.statistics().containers == 0
    await rig.reconnect()
    await remove
    assert rig.count("destroy") == 1


async def test_no_leaks_every_shield_has_a_deadline(rig):
    await rig.send("provision", container_name="c")
    gate = rig.gate("destroy")
    gate.open(delay=3000)
    rig.send("remove", container_name="c")
    await gate.reached()
    await rig.cut()
    assert [each.phase for each in rig.events if each.operation == "destroy"] == ["begin", "abort"]


async def test_a_lost_link_does_not_end_a_turn(rig):
    await rig.session("c", "s")
    await rig.send("prompt", session_id="s", text="sleep 5; echo done")
    await rig.cut()
    await trio.sleep(10)
    await rig.reconnect()
    await rig.settle()
    assert stop_reasons(rig, "s") == ["end_turn"]


async def test_one_transition_for_a_container_and_none_across_containers(rig):
    gate = rig.gate("create")
    replies = [rig.send("provision", container_name=name) for name in "aab"]
    await rig.settle()
    assert (rig.count("create", "a"), rig.count("create", "b")) == (1, 1)
    gate.open()
    assert await codes(*replies) == ["OK"] * 3
    assert rig.count("create") == 2


async def test_one_transition_two_starts_cannot_both_pass(rig):
    await rig.send("provision", container_name="c")
    with rig.batch():
        starts = [rig.send("start", container_name="c", session_id=each) for each in ("s", "t")]
    assert await codes(*starts) == ["OK", "ALREADY_RUNNING"]


async def test_one_transition_a_lock_outlives_its_container_while_awaited(rig):
    await rig.send("provision", container_name="c")
    gate = rig.gate("create")
    with rig.batch():
        rig.send("remove", container_name="c")
        rig.send("provision", container_name="c")
    await gate.reached()
    late = rig.send("provision", container_name="c")
    await rig.settle()
    assert gate.parked == 1
    gate.open()
    await late


@pytest.mark.parametrize("seed", range(8))
def test_arrival_order_within_one_message(seed):
    async def scenario():
        async with open_rig() as rig:
            with rig.batch():
                replies = [
                    rig.send("provision", container_name="c"),
                    rig.send("start", container_name="c", session_id="s"),
                    rig.send("prompt", session_id="s", text="sleep 9"),
                    rig.send("stop", session_id="s"),
                    rig.send("start", container_name="c", session_id="t"),
                ]
            assert await codes(*replies) == ["OK"] * 5
            assert await states(rig) == {"t": "READY"}
            await rig.settle()
            assert stop_reasons(rig, "s") == ["cancelled"]

    run_seeded(scenario, seed)


async def test_arrival_order_two_resumes_on_two_containers(rig):
    for name in "ab":
        await rig.send("provision", container_name=name)
    with rig.batch():
        resumes = [resume(rig, name, "s") for name in "ab"]
    assert await codes(*resumes) == ["OK", "ALREADY_RUNNING"]
    assert rig.count("bind_lifetime") == 1


async def test_arrival_order_sessions_can_swap_containers_in_one_message(rig):
    await rig.session("a", "s")
    await rig.session("b", "t")
    with rig.batch():
        replies = [rig.send("stop", session_id="s"), rig.send("stop", session_id="t")]
        replies += [resume(rig, "b", "s"), resume(rig, "a", "t")]
    assert await codes(*replies) == ["OK"] * 4


async def test_arrival_order_cancel_covers_earlier_prompts_and_no_later_one(rig):
    gate = rig.gate("create")
    with rig.batch():
        rig.send("provision", container_name="c")
        rig.send("start", container_name="c", session_id="s")
        rig.send("prompt", session_id="s", text="echo early")
        cancel = rig.send("cancel", session_id="s")
        late = rig.send("prompt", session_id="s", text="echo late")
    await cancel
    await rig.reconnect()  # The prompts are sent again, and the cancel is not.
    gate.open()
    await late
    await rig.settle()
    assert stop_reasons(rig, "s") == ["cancelled", "end_turn"]
    assert rig.count("spawn") == 1


async def test_provision_cap_holds_and_nothing_else_waits_for_it(rig):
    await rig.session("live", "s")
    gate = rig.gate("create")
    provisions = [rig.send("provision", container_name=f"c{n}") for n in range(20)]
    await rig.settle()
    assert gate.parked == 8
    with at_once():
        await rig.send("provision", container_name="live")
        await rig.send("stop", session_id="s")
    gate.open()
    assert await codes(*provisions) == ["OK"] * 20


async def test_provision_cap_is_taken_after_the_lock(rig):
    rig.gate("create", "a")
    for _ in range(20):
        rig.send("provision", container_name="a")
    with at_once():
        await rig.send("provision", container_name="b")


async def test_provision_cap_remove_aborts_provisions_that_wait(rig):
    rig.gate("create")
    provisions = [rig.send("provision", container_name=f"c{n}") for n in [*range(9), 8]]
    await rig.settle()
    with at_once():
        await rig.send("remove", container_name="c8")
    assert await codes(*provisions[8:]) == ["ABORTED"] * 2


async def test_provision_cap_bounds_the_queue_for_provisions_only(rig):
    rig.gate("create")
    with rig.batch():
        provisions = [rig.send("provision", container_name=f"c{n}") for n in range(8 + 4096 + 1)]
    assert await provisions[-1].code() == "RESOURCE_EXHAUSTED"
    assert await rig.send("stop", session_id="s").code() == "OK"
    assert sum(each.done for each in provisions) == 1


async def test_contained_failure_an_exception_becomes_the_result(rig):
    rig.gate("create", "bad").fail(ZeroDivisionError("oops"))
    with pytest.raises(CompassError, match=r"INTERNAL.*oops"):
        await rig.send("provision", container_name="bad")
    await rig.send("provision", container_name="good")


async def test_contained_failure_bad_frames_spare_the_rest_of_a_batch(rig):
    with rig.batch():
        rig.send_frame({"request_id": 7, "stop": {}})
        rig.send_frame("nonsense")
        replies = [rig.send("dance"), rig.send("stop", session_id=3), rig.send("status")]
    assert await codes(*replies) == ["UNIMPLEMENTED", "INVALID_ARGUMENT", "OK"]
