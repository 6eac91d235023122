"""What each command does to a session."""

import pytest
import trio

from compass_runner import CompassError
from compass_runner.testing import open_rig

from .looking import codes, of_type, output, resume, states, stop_reasons, turn, types


async def crash(turn):
    raise RuntimeError("the agent broke")


async def test_turns_run_one_after_another(rig):
    await rig.session("c", "s")
    await rig.send("prompt", session_id="s", text="sleep 2; echo 1; exit 3")
    await rig.send("prompt", session_id="s", text="echo 2")
    assert await states(rig) == {"s": "WORKING"}
    await trio.sleep(3)
    assert output(rig, "s") == "1\n2\n"
    assert [entry["exit_code"] for entry in of_type(rig, "s", "turn_end")] == [3, 0]
    assert await states(rig) == {"s": "READY"}


async def test_cancel_ends_running_and_queued_turns_and_the_session_lives(rig):
    await rig.session("c", "s")
    for _ in range(3):
        await rig.send("prompt", session_id="s", text="sleep 100")
    await rig.send("cancel", session_id="s")
    assert await turn(rig, "s", "echo alive") == "alive\n"
    assert stop_reasons(rig, "s") == [*["cancelled"] * 3, "end_turn"]


async def test_stop_kills_what_ignores_term_after_one_grace(rig):
    await rig.session("c", "s")
    await turn(rig, "s", "trap '' TERM; sleep 100")
    began = trio.current_time()
    await rig.send("stop", session_id="s")
    assert trio.current_time() - began == pytest.approx(10)
    await rig.settle()
    assert types(rig, "s")[-2:] == ["turn_end", "lifetime_end"]


async def test_unknown_names(rig):
    assert await codes(
        rig.send("stop", session_id="s"),
        rig.send("remove", container_name="c"),
        rig.send("start", container_name="c", session_id="s"),
        rig.send("prompt", session_id="t", text=""),
        *(rig.send(kind, session_id="t") for kind in ("cancel", "reload", "status")),
    ) == ["OK", "OK", *["NOT_FOUND"] * 5]


async def test_an_unknown_agent_is_refused_before_any_bind(rig):
    await rig.send("provision", container_name="c")
    with pytest.raises(CompassError, match=r"FAILED_PRECONDITION.*'nope'.*shell"):
        await resume(rig, "c", "s", agent="nope")
    assert rig.count("bind_lifetime") == 0


@pytest.mark.parametrize("way_back", ["reload", "resume", "replace"])
async def test_a_crash_makes_the_session_errored_and_not_live(rig, way_back):
    rig.agent("bot", crash)
    await rig.session("c", "s", agent="bot")
    await turn(rig, "s", "go")
    assert await states(rig) == {"s": "ERRORED"}
    assert "the agent broke" in of_type(rig, "s", "turn_end")[0]["message"]
    assert await rig.send("prompt", session_id="s", text="").code() == "FAILED_PRECONDITION"
    if way_back == "reload":
        await rig.send("reload", session_id="s")
    elif way_back == "resume":
        await resume(rig, "c", "s")
    else:
        await rig.send("start", container_name="c", session_id="t")
    assert await states(rig) == {"t" if way_back == "replace" else "s": "READY"}


async def test_a_session_is_starting_from_the_arrival_of_its_start(rig):
    rig.gate("create")
    rig.send("provision", container_name="c")
    rig.send("start", container_name="c", session_id="s")
    assert await states(rig) == {"s": "STARTING"}


async def test_a_failed_setup_fails_the_provision_with_its_output(autojump_clock):
    async with open_rig(setup="echo $COMPASS_CONTAINER is bad >&2; exit 4") as rig:
        with pytest.raises(CompassError, match="status 4: c is bad"):
            await rig.send("provision", container_name="c")


async def test_max_sessions_counts_starts_under_way(autojump_clock):
    async with open_rig(max_sessions=2) as rig:
        for name in "abc":
            await rig.send("provision", container_name=name)
        with rig.batch():
            starts = [rig.send("start", container_name=name, session_id=name) for name in "abc"]
        assert sorted(await codes(*starts)) == ["OK", "OK", "RESOURCE_EXHAUSTED"]


async def test_a_forced_remove_aborts_a_provision_under_way(rig):
    gate = rig.gate("commit", "c")
    provision = rig.send("provision", container_name="c")
    await gate.reached()
    await rig.send("remove", container_name="c", force=True)
    assert await provision.code() == "ABORTED"
    assert rig.statistics().containers == 0


async def test_a_runner_that_exits_ends_what_runs_in_a_container_with_no_session(autojump_clock):
    async with open_rig() as rig:
        await rig.send("provision", container_name="idle")
        assert rig.count("end_processes", "idle") == 0
    assert rig.count("end_processes", "idle") == 1
