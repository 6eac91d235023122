"""A `stop` or `remove` does not wait long behind a command that is stuck."""

import pytest
import trio

from compass_runner.git.workspaces import Workspaces
from compass_runner.protocol.errors import CompassError
from compass_runner.testing import open_rig

from .looking import at_once, codes, of_type, resume, states, stop_reasons, types

PATIENCE = 5
ENDS = {"stop": {"session_id": "s"}, "remove": {"container_name": "c"}}


async def quiet(turn):
    pass


async def seconds_for(reply):
    began = trio.current_time()
    await reply
    return trio.current_time() - began


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("how", ["resume", "reload", "refresh"])
@pytest.mark.parametrize("phase", ["fetch_transcript", "put", "fetch_secrets", "launch"])
async def test_no_head_of_line_a_stop_aborts_a_stuck_launch(rig, phase, how, end):
    rig.agent("quiet", quiet)
    await rig.session("c", "s", agent="quiet")
    gate, stuck = rig.gate(phase), None
    if how == "resume":
        await rig.send("stop", session_id="s")
        stuck = resume(rig, "c", "s", agent="quiet")
    elif how == "reload":
        stuck = rig.send("reload", session_id="s")
    else:
        rig.push_config({"rules": b"new"})
    await gate.reached()
    assert await seconds_for(rig.send(end, **ENDS[end])) == pytest.approx(PATIENCE)
    assert stuck is None or await stuck.code() == "ABORTED"
    await rig.settle()
    assert await states(rig) == {}
    # The bind took a hold on the session, which the second `lifetime_end` gives back.
    assert types(rig, "s") == ["lifetime_start", "lifetime_end"] * 2
    assert of_type(rig, "s", "lifetime_end")[-1]["reason"] == "stopped"


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("key", ["session_id", "resume_session_id"])
@pytest.mark.parametrize(("phase", "named"), [("enroll", "enroll"), ("fetch_config", "config")])
async def test_a_stop_aborts_a_start_on_a_link_that_is_not_ready(rig, phase, named, key, end):
    await rig.send("provision", container_name="c")
    rig.gate(phase)
    await rig.reconnect()
    with rig.batch():
        start = rig.send("start", container_name="c", **{key: "s"})
        ended = rig.send(end, **ENDS[end])
    assert await seconds_for(ended) == pytest.approx(PATIENCE)
    with pytest.raises(CompassError, match=f"ABORTED.*{named}"):
        await start
    assert phase != "enroll" or rig.count("bind_lifetime") == 0


async def test_arrival_order_a_slow_start_that_is_not_stuck_comes_before_its_stop(rig):
    async def slow(turn):
        await trio.sleep(100)

    rig.agent("slow", slow)
    rig.gate("create").open(delay=60)
    for phase in ("bind_lifetime", "fetch_transcript", "fetch_secrets", "launch"):
        rig.gate(phase).open(delay=PATIENCE - 1)
    with rig.batch():
        replies = [rig.send("provision", container_name="c"), resume(rig, "c", "s", agent="slow")]
        replies += [rig.send("prompt", session_id="s", text=""), rig.send("stop", session_id="s")]
    assert await codes(*replies) == ["OK"] * 4
    await rig.settle()
    assert stop_reasons(rig, "s") == ["cancelled"]


async def test_a_stop_aborts_no_later_start_and_no_other_session(rig):
    for name in "cd":
        await rig.send("provision", container_name=name)
    rig.gate("fetch_secrets").open(delay=20)
    with rig.batch():
        replies = [rig.send("start", container_name="d", session_id="other")]
        replies += [resume(rig, "c", "s"), rig.send("stop", session_id="s"), resume(rig, "c", "s")]
    assert await codes(*replies) == ["OK", "ABORTED", "OK", "OK"]
    assert await states(rig) == {"s": "READY", "other": "READY"}


async def test_drain_before_bind_a_stop_waits_for_a_bind_that_has_been_sent(rig):
    await rig.send("provision", container_name="c")
    rig.gate("bind_lifetime").open(delay=20)
    with rig.batch():
        replies = [resume(rig, "c", "s"), rig.send("stop", session_id="s")]
    assert await codes(*replies) == ["OK", "OK"]
    await rig.settle()
    assert types(rig, "s") == ["lifetime_start", "lifetime_end"]


@pytest.fixture
def slow_git(monkeypatch):
    async def act(self, container, command):
        await trio.sleep(100)
        return await real(self, container, command)  # It refuses, as there is no repository.

    real = Workspaces.act
    monkeypatch.setattr(Workspaces, "act", act)


async def test_no_head_of_line_a_forced_remove_aborts_a_stuck_git_command(rig, slow_git):
    await rig.session("c", "s")
    land = rig.send("land", container_name="c")
    remove = rig.send("remove", container_name="c", force=True)
    assert await seconds_for(remove) == pytest.approx(PATIENCE)
    assert await land.code() == "ABORTED"


@pytest.mark.parametrize("end", ENDS)
async def test_a_stop_or_a_plain_remove_waits_for_git_to_save_the_work(rig, slow_git, end):
    await rig.session("c", "s")
    replies = rig.send("land", container_name="c"), rig.send(end, **ENDS[end])
    assert await codes(*replies) == ["FAILED_PRECONDITION", "OK"]


async def test_a_shutdown_does_not_fail_a_slow_start(rig):
    await rig.send("provision", container_name="c")
    gate = rig.gate("fetch_secrets")
    gate.open(delay=PATIENCE + 3)
    start = rig.send("start", container_name="c", session_id="s")
    await gate.reached()
    await rig._harness.runner.drain(0)
    assert await start.code() == "OK"
    assert of_type(rig, "s", "lifetime_end")[-1]["reason"] == "shutdown"


async def test_provision_cap_a_forced_remove_aborts_a_provision_in_the_same_message(autojump_clock):
    async with open_rig(setup="sleep 1000") as rig:
        with rig.batch():
            replies = [rig.send("provision", container_name="c") for _ in range(2)]
            replies.append(rig.send("remove", container_name="c", force=True))
            later = rig.send("provision", container_name="c")
        with at_once():
            assert await codes(*replies) == ["ABORTED", "ABORTED", "OK"]
        await later
