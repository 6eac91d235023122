"""Narrow windows: a link that dies as a command arrives, and a move that fails."""

import pytest
import trio

from compass_runner.testing import open_rig, run_seeded

from .looking import at_once, codes, resume, states


@pytest.mark.parametrize("ticks", range(12))
def test_arrival_order_a_stop_on_a_dying_link_does_not_overtake_its_start(ticks):
    async def scenario():
        async with open_rig() as rig:
            await rig.send("provision", container_name="c")
            gate = rig.gate("fetch_secrets")
            start = rig.send("start", container_name="c", session_id="s")
            await gate.reached()
            await rig.settle()
            rig.break_send()
            rig.send("status")
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            stop = rig.send("stop", session_id="s")
            await rig.link_ended()
            gate.open()
            await rig.reconnect()
            assert await codes(start, stop) == ["OK", "OK"]
            assert await states(rig) == {}

    for seed in range(4):
        run_seeded(scenario, seed)


async def errored_in(rig, container, session_id):
    await rig.session(container, session_id)
    await rig.restart()
    assert await states(rig) == {session_id: "ERRORED"}


async def test_arrival_order_a_stop_behind_a_failed_move_does_not_deadlock(rig):
    await errored_in(rig, "a", "s")
    with rig.batch():
        replies = [resume(rig, "b", "s"), rig.send("stop", session_id="s"), resume(rig, "a", "s")]
    with at_once():
        assert await codes(*replies) == ["NOT_FOUND", "OK", "OK"]
    assert await states(rig) == {"s": "READY"}


async def test_commands_behind_a_failed_move_find_the_session_errored(rig):
    await errored_in(rig, "a", "s")
    with rig.batch():
        replies = [resume(rig, "b", "s"), rig.send("prompt", session_id="s", text="true")]
        replies += [rig.send(kind, session_id="s") for kind in ("reload", "stop")]
    assert await codes(*replies) == ["NOT_FOUND", "FAILED_PRECONDITION", "UNAVAILABLE", "OK"]
    assert await states(rig) == {}


async def test_execute_once_refuses_an_id_with_another_environment(rig):
    await rig.send("provision", container_name="c")
    body = {"request_id": "x", "container_name": "c", "session_id": "s"}
    await rig.send("start", **body, env={"A": "1", "B": "2"})
    assert await rig.send("start", **body, env={"B": "2", "A": "1"}).code() == "OK"
    assert await rig.send("start", **body, env={"A": "3"}).code() == "INVALID_ARGUMENT"
