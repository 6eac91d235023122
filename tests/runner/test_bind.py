"""How a lifetime begins and ends: drain, bind, history, and who holds the session."""

import json

import pytest
import trio

from compass_runner.link.errors import PeerSilent
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.testing import open_rig

from .looking import at_once, codes, of_type, output, resume, states, stop_reasons, turn, types

TURN = ["prompt", "output", "turn_end"]
SHOW_HISTORY = "cat $COMPASS_RESUME_SESSION_FILE"


async def stopped_session(rig):
    await rig.session("c", "s")
    await turn(rig, "s", "echo one")
    await rig.send("stop", session_id="s")
    await rig.settle()


def again(rig, how):
    """Begin another lifetime of the live session."""
    if how == "reload":
        return rig.send("reload", session_id="s")
    rig.send("stop", session_id="s")
    return resume(rig, "c", "s")


async def history(rig):
    return [json.loads(line) for line in (await turn(rig, "s", SHOW_HISTORY)).splitlines()]


async def test_bind_after_accept_a_fresh_start_binds_zero_times(rig):
    await rig.session("c", "s")
    assert rig.count("bind_lifetime") == rig.count("fetch_transcript") == 0


@pytest.mark.parametrize(("container", "session"), [("c", "s"), ("d", "s"), ("c", "other")])
async def test_bind_after_accept_a_refused_resume_leaves_no_hole(rig, container, session):
    await rig.session("c", "s")
    await rig.send("provision", container_name="d")
    await turn(rig, "s", "echo one")
    assert await resume(rig, container, session).code() == "ALREADY_RUNNING"
    await turn(rig, "s", "echo two")
    assert rig.count("bind_lifetime") == 0
    assert types(rig, "s") == ["lifetime_start", *TURN, *TURN]


async def test_bind_after_accept_a_retry_after_not_found_binds_once(rig):
    assert await resume(rig, "c", "s").code() == "NOT_FOUND"
    await rig.send("provision", container_name="c")
    await resume(rig, "c", "s")
    assert rig.count("bind_lifetime") == 1


async def test_bind_after_accept_under_the_lock_and_before_the_agent(rig):
    rig.agent("quiet", None)
    await rig.send("provision", container_name="c")
    gate = rig.gate("bind_lifetime")
    first = resume(rig, "c", "s", agent="quiet")
    await gate.reached()
    second = resume(rig, "c", "other", agent="quiet")
    await rig.settle()
    assert (second.done, rig.count("launch"), rig.count("fetch_transcript")) == (False, 0, 0)
    gate.open()
    assert await codes(first, second) == ["OK", "ALREADY_RUNNING"]
    assert rig.count("bind_lifetime") == rig.count("launch") == 1


@pytest.mark.parametrize("code", [Code.NOT_FOUND, Code.PERMISSION_DENIED, Code.UNAVAILABLE])
async def test_bind_after_accept_a_failed_bind_is_internal_and_no_agent_runs(rig, code):
    rig.agent("quiet", None)
    await rig.send("provision", container_name="c")
    rig.gate("bind_lifetime").fail(CompassError(code, "no"))
    assert await resume(rig, "c", "s", agent="quiet").code() == "INTERNAL"
    assert (rig.count("launch"), await states(rig), types(rig, "s")) == (0, {}, [])


async def test_a_reload_whose_bind_fails_is_errored_and_can_be_reloaded(rig):
    await rig.session("c", "s")
    gate = rig.gate("bind_lifetime")
    gate.fail(CompassError(Code.NOT_FOUND, "no"))
    assert await rig.send("reload", session_id="s").code() == "INTERNAL"
    assert await states(rig) == {"s": "ERRORED"}
    gate.open()
    await rig.send("reload", session_id="s")
    await turn(rig, "s", "echo back")
    assert types(rig, "s") == ["lifetime_start", "lifetime_end", "lifetime_start", *TURN]


@pytest.mark.parametrize("how", ["reload", "resume"])
async def test_drain_before_bind_waits_for_every_old_entry(rig, how):
    await rig.session("c", "s")
    gate = rig.gate("commit_transcript")
    await turn(rig, "s", "echo one")
    reply = again(rig, how)
    await rig.settle()
    assert (reply.done, rig.count("bind_lifetime")) == (False, 0)
    gate.open()
    await reply
    assert [each["type"] for each in await history(rig)] == types(rig, "s")[:5]
    assert types(rig, "s")[:6] == ["lifetime_start", *TURN, "lifetime_end", "lifetime_start"]
    assert rig.count("bind_lifetime") == 1


async def test_drain_before_bind_has_a_deadline(rig):
    await rig.session("c", "s")
    rig.gate("commit_transcript").fail(CompassError(Code.UNAVAILABLE, "the store is down"))
    assert await again(rig, "resume").code() == "UNAVAILABLE"
    assert rig.count("bind_lifetime") == 0


@pytest.mark.parametrize("how", ["reload", "resume"])
@pytest.mark.parametrize("end", [{"session_id": "s"}, {"container_name": "c"}])
async def test_drain_before_bind_is_aborted_by_stop_or_remove(rig, how, end):
    await rig.session("c", "s")
    rig.gate("commit_transcript")
    reply = again(rig, how)
    await rig.settle()
    with at_once():
        ended = rig.send("stop" if "session_id" in end else "remove", **end)
        assert await codes(reply, ended) == ["ABORTED", "OK"]
    assert (rig.count("bind_lifetime"), await states(rig)) == (0, {})


async def test_drain_before_bind_a_bind_that_times_out_drops_the_link(rig):
    await stopped_session(rig)
    rig.gate("bind_lifetime")
    resume(rig, "c", "s")
    assert isinstance(await rig.link_ended(), PeerSilent)
    assert rig.statistics().lifetimes == 0


@pytest.mark.parametrize("how", ["reload", "resume"])
@pytest.mark.parametrize("phase", ["commit_transcript", "bind_lifetime", "fetch_transcript", "put"])
async def test_a_cut_in_any_phase_of_a_resume_leaves_no_hole(rig, how, phase):
    await rig.session("c", "s")
    await turn(rig, "s", "echo one")
    gate = rig.gate(phase)
    reply = again(rig, how)
    await gate.reached()
    await rig.cut()
    gate.open()
    await rig.reconnect()
    await reply
    await turn(rig, "s", "echo two")
    assert types(rig, "s") == ["lifetime_start", *TURN, "lifetime_end", "lifetime_start", *TURN]


async def test_history_is_whole_and_in_place_before_the_agent_starts(rig):
    async def chatter(turn):
        for number in range(250):
            await turn.say(f"{number}\n")

    rig.agent("chatter", chatter)
    await rig.session("c", "s", agent="chatter")
    await turn(rig, "s", "go")
    before = len(rig.events)
    await rig.send("reload", session_id="s")
    steps = [each.operation for each in rig.events[before:] if each.phase == "end"]
    steps = [
        each for each in steps if each in ("bind_lifetime", "fetch_transcript", "put", "launch")
    ]
    assert steps == ["bind_lifetime", "put", *["fetch_transcript", "put"] * 3, "launch"]
    await again(rig, "resume")
    assert await history(rig) == list(rig.transcript("s").values())[:256]


async def test_history_begins_at_the_last_checkpoint(rig):
    await rig.session("c", "s")
    await turn(rig, "s", "echo one")
    await turn(rig, "s", "echo two", checkpoint=True)
    await rig.send("reload", session_id="s")
    entries = await history(rig)
    assert [each["type"] for each in entries] == [*TURN, "lifetime_end"]
    assert entries[0]["text"] == "echo two"


def page(*numbers, more=False, checkpoint=False):
    entries = [{"entry_seq": n, "entry_json": "{}", "checkpoint": checkpoint} for n in numbers]
    return {"entries": entries, "more": more}


@pytest.mark.parametrize(
    "answer",
    [None, page(1, 3), page(2), page(more=True), page(2, 1, checkpoint=True)],
    ids=["refused", "hole", "no beginning", "empty page", "backwards"],
)
async def test_history_that_cannot_be_restored_fails_the_resume(rig, monkeypatch, answer):
    await stopped_session(rig)
    if answer is None:
        rig.gate("fetch_transcript").fail(CompassError(Code.NOT_FOUND, "pruned"))
    monkeypatch.setattr(rig._server, "fetch_transcript", lambda body: answer)
    with pytest.raises(CompassError, match="could not restore the session's history") as refusal:
        await resume(rig, "c", "s")
    assert refusal.value.code == Code.INTERNAL
    await rig.settle()
    assert await states(rig) == {}
    assert types(rig, "s")[5:] == ["lifetime_start", "lifetime_end"]
    assert "history" in of_type(rig, "s", "lifetime_end")[-1]["message"]


async def test_one_lifetime_a_resume_whose_agent_fails_gives_the_hold_back(rig):
    rig.agent("broken", None)
    await stopped_session(rig)
    rig.gate("launch").fail(CompassError(Code.FAILED_PRECONDITION, "not logged in"))
    assert await resume(rig, "c", "s", agent="broken").code() == "FAILED_PRECONDITION"
    await rig.settle()
    assert types(rig, "s")[5:] == ["lifetime_start", "lifetime_end"]


@pytest.mark.parametrize("end", ["stop", "remove", "kill"])
async def test_one_lifetime_the_last_entry_is_stored_after_the_session_has_gone(rig, end):
    await rig.session("c", "s")
    gate = rig.gate("commit_transcript")
    await turn(rig, "s", "echo one; sleep 100")
    if end == "kill":
        await rig.restart()
    else:
        await rig.send(end, **{"stop": {"session_id": "s"}, "remove": {"container_name": "c"}}[end])
    await rig.reconnect()
    assert [each for each in rig.frames if "enroll" in each][-1]["enroll"]["spooled"] == ["s"]
    gate.open()
    await rig.settle()
    assert types(rig, "s") == ["lifetime_start", *TURN, "lifetime_end"]
    assert rig.statistics().unsent_entries == 0


@pytest.mark.parametrize("told_by", ["commit", "enroll"])
async def test_one_lifetime_a_lost_session_is_stopped_and_set_aside(rig, monkeypatch, told_by):
    await rig.session("c", "s")
    await rig.settle()
    gate = rig.gate("commit_transcript")
    await turn(rig, "s", "echo unsent; sleep 100; echo late")
    if told_by == "commit":
        gate.fail(CompassError(Code.PERMISSION_DENIED, "not yours"))
    else:
        reply = {"reattached": True, "features": [], "disowned": ["s"]}
        monkeypatch.setattr(rig._server, "enroll", lambda body: reply)
        await rig.reconnect()
    await rig.settle()
    assert await states(rig) == {"s": "ERRORED"}
    assert rig.statistics().lifetimes == rig.statistics().unsent_entries == 0
    kept = b"".join(each.read_bytes() for each in rig._harness.spool.rglob("*") if each.is_file())
    assert b"unsent\\n" in kept
    gate.open()
    await rig.send("reload", session_id="s")
    await turn(rig, "s", "echo back")
    assert (output(rig, "s"), stop_reasons(rig, "s")) == ("back\n", ["end_turn"])


async def test_a_reload_keeps_its_slot_against_a_racing_start(autojump_clock):
    async with open_rig(max_sessions=1) as rig:
        await rig.session("c", "s")
        await rig.send("provision", container_name="d")
        for _ in range(10):
            replies = [rig.send("reload", session_id="s")]
            while not replies[0].done:
                replies.append(rig.send("start", container_name="d", session_id="other"))
                await trio.lowlevel.checkpoint()
                if len(replies) == 40:
                    break
            assert set(await codes(*replies[1:])) == {"RESOURCE_EXHAUSTED"}
            await replies[0]
