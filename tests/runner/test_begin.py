"""`begin` provisions, starts and prompts, and stops the session after its turn."""

import pytest
import trio

from compass_runner.testing import open_rig
from compass_runner.testing.fake_disk import FakeDisk

from .looking import of_type, states, types
from .test_uploader import commits

WHOLE = ["lifetime_start", "prompt", "turn_end", "lifetime_end"]


def begin(rig, text="true", **more):
    body = {"container_name": "c", "session_id": "s", "workspace": {}, "request_id": "t"} | more
    return rig.send("begin", text=text, **body)


async def quiet(turn):
    pass


async def failure(reply):
    found = (await reply)["failure"]
    return found["part"], found["code"]


async def test_a_short_turn_takes_two_syncs_and_one_commit(autojump_clock, monkeypatch):
    syncs, write = [], FakeDisk.write
    monkeypatch.setattr(FakeDisk, "write", lambda *args: syncs.append(write(*args)))
    async with open_rig(linger=1) as rig:
        assert await begin(rig) == {}
        await rig.settle()
        assert types(rig, "s") == WHOLE
        assert (len(syncs), commits(rig)) == (2, [4])
        assert of_type(rig, "s", "lifetime_end")[0]["reason"] == "stopped"
        assert (await states(rig), rig.statistics().containers) == ({}, 1)


async def test_output_and_a_turns_end_do_not_wait_for_a_slow_stop(autojump_clock):
    async with open_rig(linger=1) as rig:
        stopping = rig.gate("end_processes")
        await begin(rig, "echo hi")
        await trio.sleep(1.2)
        assert types(rig, "s") == ["lifetime_start", "prompt", "output", "turn_end"]
        stopping.open()


async def test_it_answers_with_the_first_failure_and_does_no_more(rig):
    rig.gate("create", "bad").fail(OSError("no room"))
    failed = begin(rig, container_name="bad", request_id="1")
    assert await failure(failed) == ("provision", "INTERNAL")
    assert await failure(begin(rig, workspace=None, request_id="2")) == ("start", "NOT_FOUND")
    failed = begin(rig, agent="unheard-of", request_id="3")
    assert await failure(failed) == ("start", "FAILED_PRECONDITION")
    assert (types(rig, "s"), await states(rig)) == ([], {})


@pytest.mark.parametrize("phase", ["create", "commit", "launch", "turn"])
async def test_a_begin_that_a_broken_link_cuts_short_runs_its_turn_once(rig, phase):
    rig.agent("quiet", quiet)
    gate = rig.gate(phase)
    reply = begin(rig, agent="quiet")
    await gate.reached()
    await rig.reconnect()
    gate.open()
    assert await reply == {}
    await rig.turn_ended("s", "t")
    assert await begin(rig, agent="quiet") == {}
    await rig.settle()
    assert (types(rig, "s"), rig.count("turn")) == (WHOLE, 1)


async def test_a_prompt_that_the_disk_refused_can_be_begun_again(rig):
    rig.agent("quiet", quiet)
    launch = rig.gate("launch")
    reply = begin(rig, agent="quiet")
    await launch.reached()
    rig.fill_disk()
    launch.open()
    assert await failure(reply) == ("prompt", "RESOURCE_EXHAUSTED")
    rig.fill_disk(False)
    await trio.sleep(1)
    assert await begin(rig, agent="quiet") == {}
    await rig.settle()
    assert (types(rig, "s"), rig.count("launch"), rig.count("turn")) == (WHOLE, 1, 1)


async def test_arrival_order_a_prompt_behind_a_begin_runs_after_it_and_before_the_stop(rig):
    with rig.batch():
        begin(rig, "echo one")
        second = rig.send("prompt", session_id="s", text="echo two")
    await rig.turn_ended("s", (await second)["turn_id"])
    await rig.settle()
    assert [each["text"] for each in of_type(rig, "s", "output")] == ["one\n", "two\n"]
    assert types(rig, "s")[-1] == "lifetime_end"


async def test_a_cancel_reaches_a_begin_that_is_still_provisioning(rig):
    gate = rig.gate("create")
    begin(rig)
    await gate.reached()
    await rig.send("cancel", session_id="s")
    gate.open()
    assert (await rig.turn_ended("s", "t"))["stop_reason"] == "cancelled"
    assert rig.count("spawn") == 0


async def test_no_head_of_line_a_stop_aborts_the_provision_of_a_begin(rig):
    gate = rig.gate("commit")
    reply = begin(rig)
    await gate.reached()
    began = trio.current_time()
    await rig.send("stop", session_id="s")
    assert trio.current_time() == began
    assert await failure(reply) == ("provision", "ABORTED")
    assert rig.statistics().containers == 0


@pytest.mark.parametrize(("sleep", "cause"), [(9, None), (11, "timeout")])
async def test_the_runner_holds_a_turn_to_its_timeout_with_no_link(rig, sleep, cause):
    await begin(rig, f"sleep {sleep}", timeout=10)
    await rig.cut()
    await trio.sleep(60)
    await rig.reconnect()
    assert (await rig.turn_ended("s", "t")).get("cause") == cause


@pytest.mark.parametrize("no_secrets", [False, True])
async def test_secrets_are_fetched_unless_the_server_has_none(rig, no_secrets):
    await begin(rig, no_secrets=no_secrets)
    assert rig.count("fetch_secrets") == (not no_secrets)
