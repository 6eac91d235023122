"""Secrets are there before the agent, follow a rotation, and leave with their session."""

import json

import pytest
import trio

from compass_runner.protocol.errors import Code, CompassError
from compass_runner.runner.uplink import Uplink

from .looking import at_once, output, resume, states, turn


def files(rig, container):
    found = rig._harness.engine.containers[container].files
    return {path.split("/")[-1]: data for path, data in found.items() if "/secrets/" in path}


async def crashed_session(rig):
    async def crash(turn):
        raise RuntimeError("crash")

    rig.agent("crash", crash)
    rig.set_secrets({"KEY": "first-value"})
    await rig.session("c", "s", agent="crash")
    await rig.send("provision", container_name="d")
    await turn(rig, "s", "go")
    assert (await states(rig), files(rig, "c")) == ({"s": "ERRORED"}, {"KEY": b"first-value"})


async def test_secrets_are_in_place_before_the_agent_starts(rig):
    rig.agent("idle", None)
    rig.set_secrets({"KEY": "first-value"})
    await rig.send("provision", container_name="c")
    gate = rig.gate("launch")
    rig.send("start", container_name="c", session_id="s", agent="idle")
    await gate.reached()
    assert files(rig, "c") == {"KEY": b"first-value"}


async def test_no_agent_starts_without_its_secrets(rig):
    rig.gate("fetch_secrets").fail(CompassError(Code.NOT_FOUND, "no"))
    with pytest.raises(CompassError, match="secrets") as refusal:
        await rig.session("c", "s")
    assert (refusal.value.code, await states(rig)) == (Code.INTERNAL, {})


async def test_the_signal_rotates_files_and_environment_with_no_reload(rig):
    seen = []

    async def look(turn):
        seen.append((turn.env.get("KEY"), turn.env.get("OLD")))

    rig.agent("look", look)
    rig.set_secrets({"KEY": "first-value", "OLD": "dropped"})
    await rig.session("c", "s", agent="look")
    await turn(rig, "s", "go")
    rig.set_secrets({"KEY": "second-value"}, signal="s")
    await turn(rig, "s", "go")
    assert seen == [("first-value", "dropped"), ("second-value", None)]
    assert (files(rig, "c"), rig.count("bind_lifetime")) == ({"KEY": b"second-value"}, 0)


async def test_old_and_new_values_never_reach_the_server(rig):
    rig.set_secrets({"KEY": "first-value"})
    await rig.session("c", "s")
    rig.set_secrets({"KEY": "second-value"}, signal="s")
    script = "echo $KEY first-value; cat $COMPASS_SECRETS_DIR/KEY"
    assert await turn(rig, "s", script) == "*** ***\n***"
    assert "-value" not in json.dumps(rig.frames)


async def test_a_slow_rotation_delays_no_other_container(rig):
    await rig.session("c", "s")
    await rig.session("d", "other")
    gate = rig.gate("fetch_secrets", "s")
    rig.set_secrets({"KEY": "first-value"}, signal="s")
    await gate.reached()
    with at_once():
        await rig.send("stop", session_id="other")


async def test_signals_for_a_known_version_or_an_unknown_session_fetch_nothing(rig):
    rig.set_secrets({"KEY": "first-value"})
    await rig.session("c", "s")
    for session_id in ("s", "unknown"):
        rig.send_frame({"secrets_version": {"session_id": session_id, "version": 1}})
    await rig.settle()
    assert (rig.count("fetch_secrets"), rig.linked) == (1, True)


async def test_a_failed_rotation_is_tried_again(rig):
    await rig.session("c", "s")
    gate = rig.gate("fetch_secrets")
    gate.fail(CompassError(Code.UNAVAILABLE, "the store is down"))
    rig.set_secrets({"KEY": "second-value"}, signal="s")
    await rig.settle()
    gate.open()
    await trio.sleep(10)
    assert files(rig, "c") == {"KEY": b"second-value"}


@pytest.mark.parametrize("restart", [False, True])
async def test_stop_takes_the_secrets_back(rig, restart):
    rig.set_secrets({"KEY": "first-value"})
    await rig.session("c", "s")
    if restart:
        await rig.restart()
    await rig.send("stop", session_id="s")
    assert files(rig, "c") == {}


async def test_a_failed_start_leaves_no_secrets(rig):
    rig.agent("broken", None)
    rig.set_secrets({"KEY": "first-value"})
    rig.gate("launch").fail(CompassError(Code.FAILED_PRECONDITION, "not logged in"))
    with pytest.raises(CompassError, match="not logged in"):
        await rig.session("c", "s", agent="broken")
    await rig.settle()
    assert files(rig, "c") == {}


async def test_a_move_takes_the_secrets_along_and_does_not_wait_for_the_old_container(rig):
    await crashed_session(rig)
    gate = rig.gate("put", "c")
    with at_once():
        await resume(rig, "d", "s")
    gate.open()
    await rig.settle()
    assert (files(rig, "c"), files(rig, "d")) == ({}, {"KEY": b"first-value"})


async def test_a_move_spares_the_secrets_of_the_next_session_in_the_old_container(rig):
    await crashed_session(rig)
    gate = rig.gate("fetch_secrets", "next")
    with rig.batch():
        moved = resume(rig, "d", "s")
        started = rig.send("start", container_name="c", session_id="next")
    await moved
    gate.open()
    await started
    await rig.settle()
    assert files(rig, "c") == {"KEY": b"first-value"}


async def test_a_stop_behind_a_failed_move_takes_the_secrets_back(rig):
    await crashed_session(rig)
    rig.gate("bind_lifetime").fail(CompassError(Code.UNAVAILABLE, "the store is down"))
    with rig.batch():
        resume(rig, "d", "s")
        stop = rig.send("stop", session_id="s")
    await stop
    await rig.settle()
    assert files(rig, "c") == {}


async def test_a_session_with_no_secrets_does_not_inherit_any(rig, monkeypatch):
    await crashed_session(rig)
    monkeypatch.setattr(rig._server, "fetch_secrets", lambda body: {"version": 0, "secrets": {}})
    await rig.send("start", container_name="c", session_id="next")
    assert files(rig, "c") == {}


@pytest.mark.parametrize("end", [{"session_id": "s"}, {"container_name": "c"}])
async def test_no_head_of_line_stop_passes_a_slow_rotation(rig, end):
    await rig.session("c", "s")
    gate = rig.gate("fetch_secrets", "s")
    rig.set_secrets({"KEY": "first-value"}, signal="s")
    await gate.reached()
    with at_once():
        await rig.send("prompt", session_id="s", text="true")
        await rig.send("stop" if "session_id" in end else "remove", **end)
    await rig.send("provision", container_name="c")
    gate.open()
    await rig.settle()
    assert files(rig, "c") == {}


async def test_arrival_order_a_turn_waits_for_the_rotation_before_it(rig):
    await rig.session("c", "s")
    rig.gate("fetch_secrets").open(delay=3)
    rig.set_secrets({"KEY": "first-value"}, signal="s")
    await rig.send("prompt", session_id="s", text="echo $KEY")
    await trio.sleep(4)
    assert output(rig, "s") == "***\n"


@pytest.mark.parametrize(("away", "said"), [(10, "***\n"), (1000, "\n")])
async def test_arrival_order_a_turn_waits_for_a_rotation_that_the_link_cut(rig, caplog, away, said):
    await rig.session("c", "s")
    gate = rig.gate("fetch_secrets")
    rig.set_secrets({"KEY": "first-value"}, signal="s")
    await rig.send("prompt", session_id="s", text="echo $KEY")
    await rig.cut()
    await trio.sleep(away)
    gate.open()
    await rig.reconnect()  # The rig does not repeat the signal.
    await trio.sleep(1)
    assert output(rig, "s") == said
    assert ("old secrets" in caplog.text) == (away == 1000)
    assert files(rig, "c") == {"KEY": b"first-value"}


@pytest.mark.parametrize("newer", ["rotation", "reload"])
async def test_one_transition_an_older_fetch_never_overwrites_a_newer_one(rig, monkeypatch, newer):
    async def call_with_one_late_reply(self, body, doing):
        reply = await call(self, body, doing)
        if getattr(reply, "secrets", None) == {"KEY": "older-value"}:
            await trio.sleep(10)
        return reply

    call = Uplink.call
    monkeypatch.setattr(Uplink, "call", call_with_one_late_reply)
    await rig.session("c", "s")
    rig.set_secrets({"KEY": "older-value"}, signal="s")
    await rig.settle()
    rig.set_secrets({"KEY": "newer-value"}, signal="s" if newer == "rotation" else None)
    if newer == "reload":
        await rig.send("reload", session_id="s")
    await trio.sleep(20)
    assert files(rig, "c") == {"KEY": b"newer-value"}
