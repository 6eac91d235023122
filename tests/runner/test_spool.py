"""`gapless` on the runner's disk: synced before it is sent, kept until stored, never dropped."""

import errno
import json
import os
import random
from contextlib import asynccontextmanager

import pytest
import trio

from compass_runner import CompassError
from compass_runner.runner.spool import segments
from compass_runner.runner.spool.disk import Disk
from compass_runner.runner.spool.spool import Spool
from compass_runner.testing import open_rig
from compass_runner.testing.fake_disk import FakeDisk

from .looking import at_once, codes, of_type, output, states, stop_reasons, turn, types

LINES = [f"{number:999}\n" for number in range(100)]


@asynccontextmanager
async def open_spool(folder, disk=None):
    """Leaving the block is a kill: what is still in memory is not written."""
    async with trio.open_nursery() as nursery:
        spool = Spool(folder, disk or FakeDisk(), 2**20, nursery)
        await spool.recover()
        yield spool
        nursery.cancel_scope.cancel()


async def written(spool, texts, session_id="s"):
    """A log with an open turn, and each text in a write of its own."""
    log = spool.new_log(session_id, "c", "shell")
    log.begin()
    await log.open_turn("t", "go", checkpoint=False).settled.wait()
    for text in texts:
        log.add({"type": "output", "text": text})
        await log.synced()
    return log


async def take(log, count=1000):
    """Read and acknowledge entries one at a time. Gives them by number."""
    await log.synced()
    taken = {}
    while log.acked < log.written and len(taken) < count:
        (record,), size = await log.read(1)
        taken[log.acked + 1] = json.loads(record.json)
        await log.acknowledge(1, size)
    return taken


def files(folder):
    return sorted(folder.glob("*.spool"))


def no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def chatter(rig):
    """Start a turn that prints `LINES`. Gives the list of those it has got out."""
    said = []

    async def script(turn):
        for line in LINES:
            await turn.say(line)
            said.append(line)

    rig.agent("chatty", script)
    await rig.session("c", "s", agent="chatty")
    await rig.settle()
    gate = rig.gate("commit_transcript")
    await rig.send("prompt", session_id="s", text="go")
    await rig.settle()
    return said, gate


async def test_gapless_an_entry_is_synced_before_it_is_offered(tmp_path, monkeypatch):
    steps = []
    for name in ("pwrite", "fdatasync", "fsync"):
        real = getattr(os, name)

        def spy(*args, name=name, real=real):
            steps.append(name)
            return real(*args)

        monkeypatch.setattr(os, name, spy)
    async with open_spool(tmp_path, Disk()) as spool:
        monkeypatch.setattr(spool, "offer", lambda log: steps.append("offer"))
        await written(spool, ["a"])
    assert steps == ["pwrite", "fdatasync", "fsync", "offer", "pwrite", "fdatasync", "offer"]
    assert files(tmp_path)[0].stat().st_mode & 0o777 == 0o600


async def test_gapless_files_are_trimmed_only_once_acknowledged(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 1)
    async with open_spool(tmp_path, Disk()) as spool:
        log = await written(spool, "ab")
        log.end("stopped")
        await log.synced()
        await log.read(1000)
        await trio.testing.wait_all_tasks_blocked()
        for left in (4, 3, 2, 1):
            assert len(files(tmp_path)) == left
            assert list(await take(log, 1)) == [5 - left]
        await spool.drained("s")
    assert not files(tmp_path)


@pytest.mark.parametrize("before", [b"", b"whole\n"])
def test_a_failed_write_leaves_the_file_as_it_was(tmp_path, monkeypatch, before):
    path = tmp_path / "file"
    if before:
        path.write_bytes(before)
    monkeypatch.setattr(os, "fdatasync", no_space)
    with pytest.raises(OSError, match="No space"):
        Disk().write(path, len(before), b"more\n")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before] * bool(before)


async def test_a_turn_end_takes_extra_fields_but_keeps_its_own(tmp_path):
    async with open_spool(tmp_path) as spool:
        log = await written(spool, [])
        log.close_turn("t", "end_turn", 0, None, {"usage": {"tokens": 3}, "turn_id": "other"})
        assert (await take(log))[2] == {
            "type": "turn_end",
            "turn_id": "t",
            "stop_reason": "end_turn",
            "exit_code": 0,
            "usage": {"tokens": 3},
        }


async def test_any_text_survives_the_disk(tmp_path):
    async with open_spool(tmp_path) as spool:
        taken = await take(await written(spool, ["é\0\r\n\u2028😀", "a\ud800b"]))
    assert [taken[2]["text"], taken[3]["text"]] == ["é\0\r\n\u2028😀", "a?b"]


async def test_gapless_a_full_spool_pauses_the_agent_and_drops_nothing(autojump_clock):
    async with open_rig(spool_limit=10_000) as rig:
        said, gate = await chatter(rig)
        assert 0 < len(said) <= 10
        assert await rig.send("prompt", session_id="s", text="x").code() == "RESOURCE_EXHAUSTED"
        gate.open()
        await trio.sleep(1)
        assert output(rig, "s") == "".join(LINES)
        assert types(rig, "s")[-1] == "turn_end"


async def test_gapless_a_full_spool_has_room_for_the_ends(autojump_clock):
    async with open_rig(spool_limit=10_000) as rig:
        said, gate = await chatter(rig)
        with at_once():
            await rig.send("stop", session_id="s")
        await rig.settle()
        await rig.restart()
        gate.open()
        await trio.sleep(1)
        assert output(rig, "s") == "".join(said)
        assert types(rig, "s")[-2:] == ["turn_end", "lifetime_end"]
        assert stop_reasons(rig, "s") == ["cancelled"]


async def test_a_shell_paused_by_a_full_spool_stops_at_once(autojump_clock):
    async with open_rig(spool_limit=10_000) as rig:
        await rig.session("c", "s")
        gate = rig.gate("commit_transcript")
        script = f"sleep 1; echo {'x' * 20_000}; sleep 1; echo last; sleep 100"
        await rig.send("prompt", session_id="s", text=script)
        await trio.sleep(3)
        with at_once():
            await rig.send("stop", session_id="s")
        gate.open()
        await trio.sleep(1)
        assert output(rig, "s") == "x" * 20_000 + "\nlast\n"


async def test_gapless_a_full_disk_refuses_new_work_and_recovers(rig):
    await rig.session("c", "s")
    await rig.session("d", "other")
    await rig.send("prompt", session_id="s", text="sleep 1; echo kept")
    rig.fill_disk()
    with pytest.raises(CompassError, match=r"spool.*No space"):
        await rig.send("prompt", session_id="other", text="echo refused")
    await trio.sleep(2)
    assert output(rig, "s") == ""
    assert (
        await codes(
            rig.send("provision", container_name="e"),
            rig.send("prompt", session_id="s", text="echo refused"),
            rig.send("reload", session_id="s"),
        )
        == ["RESOURCE_EXHAUSTED"] * 3
    )
    with at_once():
        await rig.send("stop", session_id="other")
        await rig.send("remove", container_name="d")
        assert await states(rig) == {"s": "READY"}
    rig.fill_disk(False)
    await trio.sleep(1)
    assert await turn(rig, "s", "echo again") == "again\n"
    assert output(rig, "s") == "kept\nagain\n"
    assert types(rig, "other") == ["lifetime_start", "notice", "lifetime_end"]
    assert len(of_type(rig, "s", "prompt")) == 2
    assert rig.count("spawn", "d") == 0


async def test_gapless_a_withdrawn_prompt_takes_its_turn_end_along(tmp_path, autojump_clock):
    async with open_spool(tmp_path) as spool:
        log = await written(spool, [])
        spool.disk.full = True
        receipt = log.open_turn("withdrawn", "go", checkpoint=False)
        log.close_turn("withdrawn", "cancelled", None, None)
        await receipt.settled.wait()
        await trio.sleep(5)
        with pytest.raises(CompassError, match="No space"):
            spool.check_writable()
        spool.disk.full = False
        await trio.sleep(1)
        spool.check_writable()
        assert [each["type"] for each in (await take(log)).values()] == ["prompt", "notice"]


@pytest.mark.parametrize("segment_bytes", [1, 3000, 2**20])
async def test_gapless_entries_come_once_whether_from_memory_or_disk(
    tmp_path, monkeypatch, segment_bytes
):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", segment_bytes)
    dice, said, taken = random.Random(0), ["go"], []

    async def say(count):
        for _ in range(count):
            said.append(f"{len(said):{dice.choice([10, 10, 1000, 5000])}}")
            log.add({"type": "output", "text": said[-1]})
            await log.synced()

    async with open_spool(tmp_path) as spool:
        log = await written(spool, [])
        for _ in range(150):
            if log.acked == log.written:
                await say(dice.randint(1, 3))
            records, size = await log.read(dice.choice([1, 2**20]))
            await say(dice.random() < 0.3)  # While the commit is under way.
            await log.acknowledge(len(records), size)
            taken += [json.loads(record.json) for record in records]
            assert [each["text"] for each in taken] == said[: len(taken)]
            await say(dice.random() < 0.3)
    async with open_spool(tmp_path) as spool:
        taken += (await take(spool.logs["s"][0])).values()
    assert [each["text"] for each in taken[:-2]] == said
