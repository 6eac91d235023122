"""`--trace`, its file, and `timeline`."""

import errno
import json
import signal
import threading
from xml.etree import ElementTree

import pytest
import trio

from compass_runner import tracing
from compass_runner.cli import trace_reader, trace_writer
from compass_runner.cli.failures import Refused

from ..processes import until
from ..waiting import eventually
from .support import wait_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def record(path, count=2):
    async def main():
        async with trace_writer.recording(path):
            for number in range(count):
                with tracing.command(f"stop s{number}", tracing.now()), tracing.waiting("lock"):
                    pass

    trio.run(main)


def test_run_writes_nested_events_without_prompts_or_secrets(processes, here, path, tmp_path):
    work = ("--agent", "shell", "-p", "echo private", "--env", "KEY=hunter2")
    processes.run("run", *work, "--trace", path)
    assert "private" not in path.read_text()
    assert "hunter2" not in path.read_text()
    depths, times = {}, {}
    for event in json.loads(path.read_text())[1:]:
        track = event["tid"]
        depths[track] = depths.get(track, 0) + {"B": 1, "E": -1}[event["ph"]]
        assert depths[track] >= 0
        assert event["ts"] >= times.get(track, 0)
        times[track] = event["ts"]
    assert set(depths.values()) == {0}
    kinds = {line.split()[0] for line in here("timeline", path).out.splitlines()}
    assert {"provision", "start", "prompt"} <= kinds
    here("timeline", path, "--svg", "out.svg", "--match", "provision")
    shown = "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    assert "provision" in shown
    assert "prompt" not in shown


@pytest.mark.slow
def test_a_killed_runner_leaves_a_trace_with_its_unfinished_command(processes, here, path):
    gate = processes.folder / "gate"
    processes.serve()
    runner = processes.connect("--trace", path, "--setup", wait_for(gate))
    try:
        until(lambda: "enrolled" in runner.errors)
        processes.spawn("provision", "web")
        until(lambda: "provision web" in path.read_text())
        runner.end(signal.SIGKILL)
    finally:
        gate.touch()
    (lane,) = [line for line in here("timeline", path).out.splitlines() if "provision web" in line]
    assert lane.endswith("unfinished")


def test_a_trace_cut_at_any_byte_is_read(path):
    record(path)
    whole = path.read_bytes()
    counts = []
    for size in range(whole.index(b"}}") + 2, len(whole) + 1):
        path.write_bytes(whole[:size])
        counts.append(len(trace_reader.read(path).spans))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2}


def test_a_long_trace_is_read_also_when_reformatted(path):
    record(path, 500)
    spans = trace_reader.read(path).spans
    assert [span.label for span in spans] == [f"stop s{number}" for number in range(500)]
    path.write_text(json.dumps({"traceEvents": json.loads(path.read_text())}, indent=2))
    assert trace_reader.read(path).spans == spans


async def test_a_cancelled_recording_is_whole(path):
    with trio.CancelScope() as scope:
        async with trace_writer.recording(path):
            with tracing.command("stop"):
                scope.cancel()
                await trio.sleep_forever()
    assert json.loads(path.read_text())[-1]["args"] == {"outcome": "cancelled"}


async def test_a_stuck_disk_costs_counted_commands_and_blocks_nothing(path, monkeypatch):
    entered, unstuck, write = threading.Event(), threading.Event(), trace_writer._write_all

    def stuck(fd, data):
        entered.set()
        assert unstuck.wait(30)
        write(fd, data)

    monkeypatch.setattr(trace_writer, "MAX_UNWRITTEN", 10)
    async with trace_writer.recording(path):
        monkeypatch.setattr(trace_writer, "_write_all", stuck)
        for _ in range(100):
            with tracing.command("status"):
                pass
            await eventually(entered.is_set)
        unstuck.set()
    recorded = trace_reader.read(path)
    assert ([span.outcome for span in recorded.spans], recorded.dropped) == (["answered"] * 6, 94)


async def test_a_full_disk_ends_the_trace_and_not_the_work(path, monkeypatch, caplog):
    def full(fd, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with trace_writer.recording(path):
        monkeypatch.setattr(trace_writer, "_write_all", full)
        with tracing.command("status"):
            await eventually(lambda: "No space left" in caplog.text)
    assert len(caplog.records) == 1


async def test_a_trace_is_replaced_only_once_its_writer_is_gone(path):
    async with trace_writer.recording(path):
        with pytest.raises(Refused, match="another runner"), tracing.command("status"):
            async with trace_writer.recording(path):
                pass
    assert len(trace_reader.read(path).spans) == 1
    async with trace_writer.recording(path):
        pass
    assert trace_reader.read(path).spans == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run --agent shell -p true --trace notes.md", "something other than a trace"),
        ("run --agent shell -p true --trace no/such.json", "No such file"),
        ("run --agent shell -p true --trace new.json --detach", "give it to `connect`"),
        ("timeline missing.json", "No such file"),
        ("timeline .", "Is a directory"),
        ("timeline trace.json --svg trace.json", "the trace itself"),
        ("timeline trace.json --svg no/such.svg", "No such file"),
        ("timeline trace.json --match nothing", "leave out --match"),
    ],
)
def test_bad_usage_loses_nothing(here, path, tmp_path, line, said):
    record(path)
    (tmp_path / "notes.md").write_text("mine")
    assert said in here(*line.split(), code=2).err
    assert (tmp_path / "notes.md").read_text() == "mine"
    assert len(trace_reader.read(path).spans) == 2


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "it is empty"),
        (b"# Plan", "not a JSON array"),
        (b"\x89PNG", "not UTF-8"),
        (b"[" * 100_000, "event 1 is not JSON"),
        (b'[{"ph":"M"},\n{oops},\n{"ph":"M"}]', "event 2 is not JSON"),
        (b"[1]", "event 1 is not one"),
        (b'[{"ph":"B","cat":"command","name":"a","tid":1,"ts":NaN}]', "event 1 is not one"),
        (b'[{"ph":"E","cat":"command","tid":1,"ts":0}]', "event 1 is not one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_reason(here, path, content, said):
    path.write_bytes(content)
    assert said in here("timeline", path, code=2).err
