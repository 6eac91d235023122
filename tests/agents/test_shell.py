"""The shell agent and its parts, on real processes."""

import os
from collections import defaultdict
from types import SimpleNamespace

import pytest
import trio

from compass_runner.agents.interface import Outcome, Turn
from compass_runner.agents.script import run_script
from compass_runner.agents.shell import ShellAgent
from compass_runner.agents.turns import open_process_turns
from tests.engines.support import IDLE, sh
from tests.waiting import eventually


class Recorder:
    def __init__(self):
        self.pieces = defaultdict(list)
        self.full = False
        self.open_sinks = 0

    async def room(self):
        if self.full:
            await trio.sleep_forever()

    def text(self, type, *, turn_id, stream):
        def close():
            self.open_sinks -= 1

        self.open_sinks += 1
        return SimpleNamespace(write=self.pieces[type, turn_id, stream].append, close=close)

    def of(self, type="output", turn="t", stream="stdout"):
        return "".join(self.pieces[type, turn, stream])


@pytest.fixture
def recorder():
    recorder = Recorder()
    yield recorder
    assert recorder.open_sinks == 0


@pytest.fixture
def context(container, recorder):
    return SimpleNamespace(container=container, recorder=recorder, env={}, grace=20)


async def take(context, text):
    async with ShellAgent().launch(context) as shell:
        return await shell.take_turn(Turn("t", text))


async def cancel_when(ready, work, *args):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work, *args)
        await eventually(ready)
        nursery.cancel_scope.cancel()


async def running(container, pid):
    return "sleeping" in await sh(container, f"cat /proc/{int(pid)}/status; true")


async def test_a_script_has_empty_input_two_streams_and_an_exit_code(context, recorder):
    assert await take(context, "cat; echo a; printf b >&2; exit 7") == Outcome("end_turn", 7)
    assert (recorder.of(), recorder.of(stream="stderr")) == ("a\n", "b")


async def test_death_by_signal_is_an_error(context):
    outcome = await take(context, "kill -9 $$")
    assert outcome == Outcome("error", None, "killed by signal 9 (Killed)")


async def test_a_huge_prompt_with_a_dash_arrives_exactly_and_not_in_argv(context, recorder):
    text = "-x 2>/dev/null; cat $0 >&2; cat /proc/$$/cmdline # " + "é" * 200_000
    await take(context, text)
    assert recorder.of(stream="stderr") == text
    assert "é" not in recorder.of()


async def test_a_50_mb_line_comes_whole_in_small_pieces(context, recorder):
    await take(context, "head -c 50000000 /dev/zero")
    sizes = [len(piece) for piece in recorder.pieces["output", "t", "stdout"]]
    assert sum(sizes) == 50_000_000 and max(sizes) <= 65536


async def test_all_pipes_are_served_together(context, recorder):
    argv = ["sh", "-c", "head -c 3000000 /dev/zero >&2; cat"]
    async with open_process_turns(context) as turns:
        await turns.run(Turn("t", ""), argv, b"x" * 1_000_000)
    assert (len(recorder.of()), len(recorder.of(stream="stderr"))) == (1_000_000, 3_000_000)


async def test_input_need_not_be_read(context):
    async with open_process_turns(context) as turns:
        assert await turns.run(Turn("t", ""), ["true"], bytes(1_000_000)) == Outcome("end_turn", 0)


async def test_bad_bytes_are_replaced_and_a_split_character_is_whole(context, recorder):
    script = r"printf '\377\000\303'; until [ -e go ]; do sleep 0.01; done; printf '\251\303'"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take, context, script)
        await eventually(recorder.of)
        await sh(context.container, "touch go")
    assert recorder.of() == "\ufffd\0é\ufffd"


async def test_the_last_line_needs_neither_room_nor_time(context, recorder, monkeypatch):
    monkeypatch.setattr("compass_runner.agents.pipes._DRAIN_SECONDS", 0)
    recorder.full = True
    await take(context, "sleep 60 & printf last")
    assert recorder.of() == "last"


async def test_a_full_spool_pauses_the_script_and_cancel_keeps_its_output(context, recorder):
    recorder.full = True

    async def paused():
        if await sh(context.container, "ls") == "ready\n":
            assert recorder.of() == ""
            return True
        return False

    await cancel_when(paused, take, context, "echo a; touch ready; sleep 60")
    assert recorder.of() == "a\n"


@pytest.mark.parametrize("full", [False, True])
async def test_a_background_child_is_heard_until_the_session_stops(context, recorder, full):
    recorder.full = full
    box = context.container
    child = "trap 'echo bye; exit' TERM; until [ -e go ]; do sleep 0.01; done; echo later; rm go"
    async with ShellAgent().launch(context) as shell:
        await shell.take_turn(Turn("t", f"({child}; {IDLE}) & printf last"))
        assert recorder.of() == "last"
        await sh(box, "touch go; while [ -e go ]; do sleep 0.01; done")
        await box.end_processes(20)
    assert recorder.of("background").replace("up\n", "") == "later\nbye\n"


async def test_a_background_flood_does_not_hold_the_turn(context, recorder):
    recorder.full = True
    assert await take(context, "yes &") == Outcome("end_turn", 0)
    assert len(recorder.of()) < 1_000_000


async def test_cancel_ends_only_its_turn_and_records_the_grace(context, recorder):
    box = context.container
    script = f"trap 'head -c 200000 /dev/zero; exit' TERM; setsid sleep 60 & echo $! >pid; {IDLE}"
    async with ShellAgent().launch(context) as shell:
        await shell.take_turn(Turn("first", "sleep 60 & echo $!"))
        await cancel_when(recorder.of, shell.take_turn, Turn("t", script))
        assert recorder.of() == "up\n" + "\0" * 200_000
        assert not await running(box, await sh(box, "cat pid"))
        assert await running(box, recorder.of(turn="first"))


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, scope, steps):
        self.scope, self.steps = scope, steps

    def after_task_step(self, task):
        self.steps -= 1
        if self.steps == 0:
            self.scope.cancel()


async def test_cancelling_at_any_step_leaks_nothing(context, recorder):
    context.grace = 0.05
    descriptors = len(os.listdir("/proc/self/fd"))
    for steps in range(1, 500):
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, steps))
            await take(context, "echo a; echo b >&2")
        trio.lowlevel.remove_instrument(instrument)
        assert recorder.open_sinks == 0
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        if not scope.cancel_called:
            break
    assert 10 < steps < 499


async def test_a_failing_recorder_still_ends_the_process(context, recorder):
    def write(text):
        pids.append(text)
        raise RuntimeError("broken")

    pids = []
    recorder.text = lambda *_, **__: SimpleNamespace(write=write, close=lambda: None)
    with pytest.raises(ExceptionGroup):
        await take(context, "echo $$; exec sleep 60")
    assert not await running(context.container, pids[0])


async def test_run_script_gives_the_code_and_the_end_of_both_streams(container):
    code, tail = await run_script(container, "seq 9999; echo $A >&2; echo z; exit 4", {"A": "a"}, 1)
    assert (code, len(tail), tail[-9:]) == (4, 4096, "9999\na\nz\n")


async def test_a_cancelled_script_leaves_no_process(container):
    script = "setsid sleep 60 & echo $! >pid; wait"
    await cancel_when(lambda: sh(container, "cat pid; true"), run_script, container, script, {}, 1)
    assert not await running(container, await sh(container, "cat pid"))
