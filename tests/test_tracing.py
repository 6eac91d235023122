"""Recording spans, and drawing them."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import trio
import trio.testing
from rich.cells import cell_len

from compass_runner import timeline, tracing
from compass_runner.testing import open_rig
from compass_runner.tracing import Span, Wait

ROOT = Path(__file__).parents[1]


def waits(span):
    return [(w.reason, w.ended - w.began) for w in span.waits if w.ended > w.began]


async def test_the_runner_records_what_each_command_waited_for(autojump_clock):
    with tracing.record() as trace:
        async with open_rig(max_provisions=1) as rig:
            rig.gate("create").open(delay=4)
            first = rig.send("provision", container_name="a")
            await trio.sleep(1)
            for reply in [
                rig.send("provision", container_name="b"),
                rig.send("start", container_name="a", session_id="s"),
                rig.send("provision", container_name="a", request_id=first.request_id),
                rig.send("status"),
            ]:
                await reply
    assert [(s.label, s.arrived, s.ended, waits(s)) for s in trace.spans] == [
        ("provision a", 0, 4, []),
        ("provision b", 1, 8, [("slot", 3)]),
        ("start a", 1, 4, [("lock", 3)]),
        ("provision a", 1, 4, [("first run", 3)]),
        ("status", 1, 1, []),
    ]


async def test_each_way_to_end_is_told_apart(autojump_clock):
    async def sleeper(label):
        with tracing.command(label), tracing.waiting("lock"):
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        with tracing.record() as trace:
            with tracing.command("a"):
                pass
            with pytest.raises(KeyError), tracing.command("b"):
                raise KeyError
            with trio.move_on_after(1):
                await sleeper("c")
            nursery.start_soon(sleeper, "d")
            await trio.sleep(2)
        await trio.sleep(5)
        nursery.cancel_scope.cancel()
    assert [(span.outcome, span.ended) for span in trace.spans] == [
        ("answered", 0),
        ("failed", 0),
        ("cancelled", 1),
        ("unfinished", 3),
    ]


async def test_a_task_that_outlives_its_command_adds_nothing_to_it(autojump_clock):
    async def later():
        with tracing.waiting("lock"):
            await trio.sleep(1)

    with tracing.record() as trace:
        async with trio.open_nursery() as nursery:
            with tracing.command("start"):
                nursery.start_soon(later)
    assert trace.spans[0].waits == []


async def test_tracing_is_no_checkpoint_on_or_off():
    with trio.testing.assert_no_checkpoints():
        with tracing.command("off", tracing.now()), tracing.waiting("lock"):
            pass
        with tracing.record() as trace, tracing.command("on"), tracing.waiting("lock"):
            pass
    assert [span.label for span in trace.spans] == ["on"]


def test_the_drawing():
    spans = [
        Span("stop", 104, 108, 110, "cancelled"),
        Span("start", 100, 100, 108, "answered", [Wait("lock", 100, 104)]),
        Span("ask", 106, 106, None, "unfinished", [Wait("ack", 108)]),
        Span("ping", 110, 110, 110, "answered"),
    ]
    assert timeline.draw(spans, width=43).splitlines() == [
        "start │░░░░░░░░████████    │ 8 s",
        "stop  │        ········████│ 6 s cancelled",
        "ask   │            ████~~~~│ 4 s unfinished",
        "ping  │                   █│ 0 s",
        "      0                 10 s",
        "█ running   · queued   ░ waiting for lock",
        "~ waiting for ack",
    ]


@pytest.mark.parametrize(
    "draw", [timeline.draw, lambda spans: timeline.draw_svg({"": spans})], ids=["text", "svg"]
)
def test_the_legend_leaves_out_what_is_too_brief_to_see(draw):
    waits = [Wait("lock", 1, 1.001), Wait("slot", 2, 5)]
    drawn = draw([Span("start", 0, 0.001, 10, "answered", waits)])
    states = ["running", "queued", "waiting for lock", "waiting for slot"]
    assert [state for state in states if state in drawn] == ["running", "waiting for slot"]


def test_the_legend_leaves_out_what_is_painted_over():
    spans = [Span("stop", 0, 0, 1, "cancelled", [Wait("lock", 0, 1)])]
    assert timeline.draw(spans).splitlines()[-1] == "░ waiting for lock"


@pytest.mark.parametrize("label", ["\x1b[2J\n\0\ud800\uffff", "</text><b>&", "界" * 500, ""])
def test_labels_stay_text(label):
    spans = [Span(label, 0, 0, 2, "answered", [Wait(label, 0, 1)])]
    lines = timeline.draw(spans, width=60).split("\n")
    assert all(line.isprintable() and cell_len(line) <= 60 for line in lines)
    picture = ElementTree.fromstring(timeline.draw_svg({label: spans}).encode())
    tags = {element.tag.partition("}")[2] for element in picture.iter()}
    assert tags == {"svg", "title", "rect", "g", "text", "path"}


def test_of_many_commands_the_longest_are_drawn():
    spans = [Span(f"c{n}", n, n, n + 1 + 50 * (n == 4321), "answered") for n in range(5000)]
    drawn = timeline.draw(spans)
    assert drawn.count("│") == 2 * timeline.MAX_LANES
    assert "c4321" in drawn
    assert drawn.endswith("The 60 longest of 5,000 commands.")


def test_the_picture_in_the_docs_is_what_the_example_draws(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/timeline.py"))["main"](tmp_path / "new.svg")
    fresh, kept = (tmp_path / "new.svg").read_text(), (ROOT / "docs/timeline.svg").read_text()
    assert fresh == kept, "run: python examples/timeline.py docs/timeline.svg"
    concurrent = capsys.readouterr().out.partition("compass-runner\n")[2].strip()
    assert concurrent in (ROOT / "docs/traces.md").read_text(encoding="utf-8")
