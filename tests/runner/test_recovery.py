"""`gapless` after a kill, whatever it left of the spool's files."""

import os
import shutil
from pathlib import Path

import pytest
import trio

from compass_runner import CompassError
from compass_runner.runner.spool import segments
from compass_runner.testing import open_rig, run_seeded
from compass_runner.testing.fake_disk import FakeDisk

from .looking import of_type, output, resume, states, turn, types
from .test_spool import files, no_space, open_spool, take, written

ENDS = ["turn_end", "lifetime_end"]


@pytest.fixture
def file_per_write(monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 1)


async def killed(folder, texts="abc", acked=0, session_id="s"):
    async with open_spool(folder) as spool:
        await take(await written(spool, texts, session_id), acked)


async def recovered(folder, session_id="s"):
    """What a new runner would send: each entry's text or else its type, by number."""
    async with open_spool(folder) as spool:
        if session_id not in spool.logs:
            return {}
        taken = await take(spool.logs[session_id][0])
        await spool.drained(session_id)
    return {seq: e["text"] if e["type"] == "output" else e["type"] for seq, e in taken.items()}


def numbered(*entries, first=1):
    return dict(enumerate(entries, first))


def aside(folder):
    return b"".join(each.read_bytes() for each in sorted(folder.glob("set-aside/*")))


async def test_gapless_a_turn_that_died_with_its_runner_is_closed(rig):
    await rig.session("c", "s")
    await turn(rig, "s", "echo done")
    await turn(rig, "s", "echo begun; sleep 100")
    await turn(rig, "s", "echo queued")
    await rig.restart()
    assert await states(rig) == {"s": "ERRORED"}
    await resume(rig, "c", "s")
    ends = [(each["stop_reason"], each.get("cause")) for each in of_type(rig, "s", "turn_end")]
    assert ends == [("end_turn", None), ("error", "runner"), ("error", "runner")]
    await turn(rig, "s", "echo again")
    assert output(rig, "s") == "done\nbegun\nagain\n"
    assert types(rig, "s").count("lifetime_end") == 1


@pytest.mark.slow
@pytest.mark.parametrize("segment_bytes", [1, 2**20])
def test_gapless_a_kill_at_any_point(monkeypatch, segment_bytes):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", segment_bytes)
    outputs = set()

    async def count(turn):
        for digit in "012345":
            await turn.say(digit)
            await trio.lowlevel.checkpoint()

    async def kill_after(ticks):
        async with open_rig() as rig:
            rig.agent("count", count)
            await rig.session("c", "s", agent="count")
            prompt = rig.send("prompt", session_id="s", text="go")
            if ticks % 4 == 3:
                rig.send("stop", session_id="s")
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            await rig.restart()
            await trio.sleep(1)
            stored = types(rig, "s")
            assert stored.index("lifetime_end") == len(stored) - 1
            assert stored.count("turn_end") == stored.count("prompt") >= prompt.done
            assert "012345".startswith(output(rig, "s"))
            outputs.add(output(rig, "s"))

    for ticks in range(70):
        run_seeded(lambda ticks=ticks: kill_after(ticks), ticks)
    assert {"", "012345"} < outputs


@pytest.mark.parametrize("segment_bytes", [1, 280, 2**20])
@pytest.mark.parametrize("acked", range(5))
async def test_gapless_only_the_unacknowledged_tail_is_left(
    tmp_path, monkeypatch, segment_bytes, acked
):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", segment_bytes)
    await killed(tmp_path, acked=acked)
    tail = ["prompt", *"abc", *ENDS][acked:]
    assert await recovered(tmp_path) == numbered(*tail, first=acked + 1)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("harm", ["cut", "flip"])
async def test_gapless_a_file_harmed_at_every_byte(tmp_path, monkeypatch, caplog, harm):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    await killed(tmp_path, "ab")
    (path,) = files(tmp_path)
    data = path.read_bytes()
    header, mark, *_ = starts = [at + 1 for at, byte in enumerate(data) if byte == ord("\n")]
    for at in range(len(data)):
        harmed = data[:at]
        if harm == "flip":
            harmed += bytes([data[at] ^ 0x80]) + data[at + 1 :]
        path.write_bytes(harmed)
        caplog.clear()
        whole = max((start for start in starts[1:] if start <= at), default=0)
        # Neither the mark nor the space after a checksum is needed to trust an entry.
        if harm == "flip" and (header <= at < mark or at - 8 in (0, *starts)):
            whole = len(data)
        kept = ["prompt", "a", "b"][: sum(start <= whole for start in starts[2:])]
        ends = ENDS if kept else ["lifetime_end"] if at >= header else []
        assert await recovered(tmp_path) == numbered(*kept, *ends), at
        assert aside(tmp_path) == harmed[whole:], at
        assert ("set-aside" in caplog.text) == (whole < len(harmed)), at
        shutil.rmtree(tmp_path / "set-aside", ignore_errors=True)


async def test_other_sessions_recover_beside_an_empty_file(tmp_path):
    await killed(tmp_path, session_id="bad")
    await killed(tmp_path, "x")
    files(tmp_path)[0].write_bytes(b"")
    assert await recovered(tmp_path) == numbered("prompt", "x", *ENDS)
    assert not (tmp_path / "set-aside").exists()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
async def test_gapless_files_after_a_hole_are_set_aside(tmp_path, file_per_write, harm):
    await killed(tmp_path)
    last = files(tmp_path)[3].read_bytes()
    harm(files(tmp_path)[2])
    assert await recovered(tmp_path) == numbered("prompt", "a", *ENDS)
    assert aside(tmp_path) == last


async def test_gapless_a_file_shorter_than_what_is_stored_is_not_continued(tmp_path):
    await killed(tmp_path, acked=4)
    (path,) = files(tmp_path)
    os.truncate(path, path.stat().st_size - 1)
    async with open_spool(tmp_path) as spool:
        assert not spool.logs
    assert not files(tmp_path)
    assert b'"b"' in aside(tmp_path)


async def test_gapless_a_trimmed_file_that_comes_back_repeats_nothing(tmp_path, file_per_write):
    async with open_spool(tmp_path) as spool:
        log = await written(spool, [])
        (first,) = files(tmp_path)
        data = first.read_bytes()
        for text in "abc":
            log.add({"type": "output", "text": text})
        await take(log, 2)
    first.write_bytes(data)
    assert await recovered(tmp_path) == numbered("b", "c", *ENDS, first=3)


async def test_gapless_a_kill_while_setting_aside_leaves_no_hole(
    tmp_path, file_per_write, monkeypatch
):
    await killed(tmp_path)
    files(tmp_path)[0].write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(segments.logger, "warning", no_space)  # Dies after the first rename.
        with pytest.raises(OSError, match="No space"):
            segments.recover(FakeDisk(), tmp_path)
    assert await recovered(tmp_path) == {}


async def test_recovery_works_on_a_full_disk(tmp_path, monkeypatch, caplog):
    await killed(tmp_path, session_id="bad")
    await killed(tmp_path)
    emptied, torn = files(tmp_path)
    emptied.write_bytes(b"")
    os.truncate(torn, torn.stat().st_size - 1)
    monkeypatch.setattr(os, "mkdir", no_space)
    monkeypatch.setattr(shutil, "copyfileobj", no_space)
    assert await recovered(tmp_path) == numbered("prompt", "a", "b", *ENDS)
    assert "could not be kept" in caplog.text
    assert not files(tmp_path)


async def test_a_newer_format_is_refused_untouched(tmp_path, monkeypatch):
    await killed(tmp_path, session_id="torn")
    with monkeypatch.context() as patch:
        patch.setattr(segments, "VERSION", segments.VERSION + 1)
        await killed(tmp_path)
    os.truncate(files(tmp_path)[0], 250)
    before = {path: path.read_bytes() for path in files(tmp_path)}
    with pytest.raises(CompassError, match="upgrade compass-runner"):
        segments.recover(FakeDisk(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("*")} == before
