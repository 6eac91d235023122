"""`gapless` on the link: failed commits, lost acks, refused entries and lost sessions."""

import json

import pytest
import trio

from compass_runner import CompassError
from compass_runner.protocol.errors import Code
from compass_runner.testing import open_rig
from compass_runner.testing.fake_server import FakeServer

from .looking import of_type, output, resume, states, stop_reasons, turn, types
from .test_recovery import aside
from .test_spool import LINES, chatter, files


def sent(rig):
    commits = (frame["commit_transcript"] for frame in rig.frames if "commit_transcript" in frame)
    return [entry["entry_seq"] for commit in commits for entry in commit["entries"]]


@pytest.fixture
def refuse(monkeypatch):
    """A list of texts. The server can never store an entry that holds one."""
    texts, store = [], FakeServer.commit_transcript

    def commit(server, body):
        if any(text in each["entry_json"] for text in texts for each in body["entries"]):
            raise CompassError(Code.INVALID_ARGUMENT, "cannot be stored")
        return store(server, body)

    monkeypatch.setattr(FakeServer, "commit_transcript", commit)
    return texts


@pytest.mark.parametrize("code", [Code.UNAVAILABLE, Code.INTERNAL])
async def test_gapless_a_failed_store_write_is_retried(rig, code):
    _, gate = await chatter(rig)
    gate.fail(CompassError(code, "the database is down"))
    await trio.sleep(60)
    assert rig.count("commit_transcript") < 25
    gate.open()
    await trio.sleep(6)
    assert output(rig, "s") == "".join(LINES)
    assert types(rig, "s")[-1] == "turn_end"
    assert sent(rig).count(1) == 1


@pytest.mark.parametrize("then", ["wait", "reconnect", "restart"])
async def test_gapless_a_lost_ack_repeats_nothing(rig, monkeypatch, then):
    store = FakeServer.commit_transcript

    def store_and_fail(server, body):
        store(server, body)
        raise CompassError(Code.UNAVAILABLE, "stored, but the runner is not told")

    _, gate = await chatter(rig)
    with monkeypatch.context() as patch:
        patch.setattr(FakeServer, "commit_transcript", store_and_fail)
        gate.open()
        await trio.sleep(1)
    if then != "wait":
        await getattr(rig, then)()
    await trio.sleep(6)
    assert output(rig, "s") == "".join(LINES)
    assert types(rig, "s").count("prompt") == 1
    assert sent(rig).count(2) > sent(rig).count(1) == 1


async def test_gapless_an_unanswered_commit_is_sent_again(rig):
    _, gate = await chatter(rig)
    await gate.reached(2)
    gate.open()
    await trio.sleep(1)
    assert output(rig, "s") == "".join(LINES)


async def test_gapless_keys_differ_between_lifetimes(rig):
    await rig.session("c", "s")
    await rig.send("reload", session_id="s")
    await rig.settle()
    assert types(rig, "s") == ["lifetime_start", "lifetime_end", "lifetime_start"]


async def test_gapless_a_marker_replaces_an_entry_that_can_never_be_stored(rig, refuse):
    refuse.append(LINES[50].rstrip())
    _, gate = await chatter(rig)
    gate.open()
    await trio.sleep(1)
    assert output(rig, "s") == "".join(LINES[:50] + LINES[51:])
    assert types(rig, "s").index("unstorable") == 52
    assert of_type(rig, "s", "unstorable") == [
        {"type": "unstorable", "was": "output", "message": "cannot be stored"}
    ]


async def test_the_marker_for_an_end_is_still_that_end(rig, refuse):
    refuse.append("the runner died")
    await rig.session("c", "s")
    await turn(rig, "s", "sleep 100")
    await rig.restart()
    await trio.sleep(1)
    assert types(rig, "s")[-2:] == ["turn_end", "lifetime_end"]
    (end,) = of_type(rig, "s", "turn_end")
    assert (end["stop_reason"], end["cause"]) == ("error", "runner")


async def test_an_entry_too_large_for_the_link_gets_a_marker(rig):
    async def script(turn):
        turn._recorder.record("update", data="x" * 2**24)
        await turn.say("after")

    rig.agent("big", script)
    await rig.session("c", "s", agent="big")
    assert await turn(rig, "s", "go") == "after"
    assert types(rig, "s")[-3:] == ["unstorable", "output", "turn_end"]


@pytest.mark.parametrize("told_by", ["commit", "enroll"])
async def test_a_lost_session_is_stopped_and_its_entries_set_aside(
    autojump_clock, monkeypatch, told_by
):
    async with open_rig(spool_limit=10_000) as rig:
        said, gate = await chatter(rig)
        if told_by == "commit":
            gate.fail(CompassError(Code.PERMISSION_DENIED, "not yours"))
        else:
            reply = {"reattached": True, "features": [], "disowned": ["s"]}
            monkeypatch.setattr(FakeServer, "enroll", lambda server, body: reply)
            await rig.reconnect()
        await trio.sleep(1)
        assert await states(rig) == {"s": "ERRORED"}
        assert rig.statistics().lifetimes == rig.statistics().unsent_entries == 0
        assert not files(rig._harness.spool)
        kept = [json.loads(line[12:]) for line in aside(rig._harness.spool).splitlines()[2:]]
        assert [each["text"] for each in kept if each["type"] == "output"] == said
        assert [each["type"] for each in kept[-2:]] == ["turn_end", "lifetime_end"]
        assert sent(rig).count(2) == 1


async def test_a_spool_damaged_under_a_live_runner_costs_only_that_lifetime(rig):
    _, gate = await chatter(rig)
    await rig.session("d", "other")
    path = files(rig._harness.spool)[0]
    path.write_bytes(path.read_bytes().replace(b" 50\\n", b" 5O\\n"))
    gate.open()
    await trio.sleep(1)
    assert "damaged" in str(await rig.link_ended())
    await rig.reconnect()
    enrolls = [frame["enroll"] for frame in rig.frames if "enroll" in frame]
    assert enrolls[-1]["spooled"] == ["other"]  # Which makes a server write the missing ends.
    assert output(rig, "s") == "".join(LINES[:50])
    assert await states(rig) == {"s": "ERRORED", "other": "READY"}
    assert b" 99\\n" in aside(rig._harness.spool)
    await resume(rig, "c", "s")
    assert await turn(rig, "other", "echo fine") == "fine\n"
    assert stop_reasons(rig, "other") == ["end_turn"]


def commits(rig):
    bodies = (frame["commit_transcript"] for frame in rig.frames if "commit_transcript" in frame)
    return [len(body["entries"]) for body in bodies]


async def test_commits_that_are_late_together_shrink_the_next_only_once(rig):
    async def script(turn):
        for line in LINES:
            await turn.say(line)

    rig.agent("chatty", script)
    for name in "abcd":
        await rig.session(name, name, agent="chatty")
    await rig.settle()
    gate = rig.gate("commit_transcript")
    for name in "abcd":
        await rig.send("prompt", session_id=name, text="go")
    await trio.sleep(0.3)
    late = len(commits(rig))
    gate.open()
    await trio.sleep(1)
    assert all(10 < count < 15 for count in commits(rig)[late : late + 4])


async def test_commits_grow_on_a_quick_link_even_if_every_entry_is_of_the_largest_size(rig):
    async def script(turn):
        await turn.say("x" * 40 * 16 * 1024)

    rig.agent("loud", script)
    await rig.session("a", "a", agent="loud")
    await turn(rig, "a", "go")
    assert max(commits(rig)) == 7
