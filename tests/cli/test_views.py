import pytest
from hypothesis import given
from hypothesis import strategies as st

from compass_runner.cli.views.events import describe
from compass_runner.cli.views.hints import Hints
from compass_runner.cli.views.transcript import LabelledLines, TranscriptFormatter
from compass_runner.client import Entry
from compass_runner.display.text import duration
from compass_runner.plans.stages import TO_LAND, TO_START
from compass_runner.protocol.plans import PlanEvent


def labelled(pieces):
    lines = LabelledLines("[1] ")
    return "".join(map(lines.feed, pieces)) + lines.finish()


def test_every_line_is_labelled_once():
    assert labelled(["a\r", "\nb\rc", "d\n\ne"]) == "[1] a\r\n[1] b\r[1] cd\n[1] \n[1] e\n"


@given(st.lists(st.text("a\r\n", max_size=4), max_size=6))
def test_labels_do_not_depend_on_how_the_text_was_cut(pieces):
    assert labelled(pieces) == labelled(["".join(pieces)])


def test_entries_of_an_unknown_kind_or_shape_are_still_shown():
    formatter = TranscriptFormatter()
    entries = [
        {"type": "output", "text": "no newline"},
        {"type": "output", "text": 5},
        {"type": "novel", "message": "hello"},
        {"type": "turn_end"},
    ]
    shown = "".join(formatter.format(Entry(seq, data)) for seq, data in enumerate(entries, 1))
    assert shown == "no newline\n[output: 5]\n[novel: hello]\n[turn_end]\n"


@pytest.mark.parametrize(("cost", "shown"), [(0.25, "0.2500"), (2, "2")])
def test_a_cost_is_shown_with_or_without_a_fraction(cost, shown):
    entry = Entry(1, {"type": "usage", "total_cost": cost, "currency": "USD"})
    assert TranscriptFormatter().format(entry) == f"[usage: {shown} USD so far]\n"


@pytest.mark.parametrize(
    ("seconds", "shown"), [(-5, "0.0s"), (1.26, "1.3s"), (65, "1m05s"), (3725, "1h02m")]
)
def test_a_duration_is_short_and_never_negative(seconds, shown):
    assert duration(seconds) == shown


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (("step.approved", "a", "to land", None, None, "ann"), "[a] approved to land by ann"),
        (("step.rejected", "a", "too\nbig", None, None, "ann"), "[a] rejected by ann: too big"),
        (("step.renamed", "b", "a"), "[b] renamed from a"),
        (("worker.dispatch_error", "a", "no room"), "[a] could not be run: no room"),
        (
            ("step.needs_approval", "a", TO_START),
            "[a] needs approval to start; approve (or reject) it with:"
            " compass-runner plan approve a --plan p-1",
        ),
        (
            ("step.needs_approval", "a", TO_LAND),
            "[a] needs approval to land; read it with `plan diff a`, then approve (or reject) it"
            " with: compass-runner plan approve a --plan p-1",
        ),
    ],
)
def test_events_are_put_in_plain_words(event, line):
    assert describe(PlanEvent(1, 0, *event), Hints("p-1")) == line
