"""What `plan report`, `plan logs` and the summary make of stored values."""

import re

import pytest
from attrs import evolve
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from compass_runner.cli.views import history, step_log
from compass_runner.cli.views.events import describe
from compass_runner.cli.views.hints import Hints
from compass_runner.cli.views.markdown import Quoting
from compass_runner.cli.views.report import as_markdown
from compass_runner.cli.views.review import PlanReview
from compass_runner.cli.views.summary import PlanSummary
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.plans import PlanEvent, PlanInfo, StepInfo, StepResult

INFO = PlanInfo("p-1", "plan.md", "failed", None, {}, 1.5, 0, None, None, None, 1)
MARKUP = ["`", "```", "~~~", "\n", "\r", "|", "\\", " ", "@x", "<x>", "[x](x)", "# x", "*", "\x1b"]


def review_of(text, steps=1):
    result = StepResult(
        ok=False,
        usage={"cost": 1, "input_tokens": 1200},
        **dict.fromkeys(("message", "output", "final_message", "currency", "kept_branch"), text),
        **dict.fromkeys(("denied", "notes"), (text,)),
    )
    step = StepInfo(text, text, "failed", 1, None, 0, 1, result, agent=text, check=text)
    info = evolve(INFO, name=text, reason=f"{text}.", branch=text, currency=text)
    decision = PlanEvent(1, 0, "step.rejected", text, text, by=text)
    return PlanReview(PlanSummary(info, [step] * steps, Hints("p-1")), {text: [decision]})


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.sampled_from(MARKUP), max_size=8).map("".join))
@example("\n```\n@x")
def test_the_text_of_users_and_agents_is_only_ever_code(text):
    def outside_code(text):
        blocks = MarkdownIt("commonmark").enable("table").parse(as_markdown(review_of(text)))
        tokens = [each for block in blocks for each in block.children or [block]]
        return [(each.type, each.content if each.type == "text" else "") for each in tokens]

    assert outside_code(f"{text}@x{text}") == outside_code("@x")
    assert "@x" not in str(outside_code("@x"))


def test_a_huge_report_fits_a_pull_request_and_says_what_it_leaves_out():
    report = as_markdown(review_of("`é😀" * 1000, steps=30))
    assert len(report.encode()) < 65_536
    assert len(re.findall(r"Steps left out here for lack of room: \d+", report)) == 2
    assert "[1,500 characters are left out]" in report
    assert "Tokens: 1,200 in" in report


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("push https://ann:pw@example.com/a/b.git", "push https://***@example.com/a/b.git"),
        ("https://example.com/a/b?token=s3 then", "https://example.com/a/b?*** then"),
        ('File "/var/s/runners/r/containers/step-1a/workspace/src/x.py"', 'File "src/x.py"'),
        ("in /srv/my repo/src/x.py:3", "in ./src/x.py:3"),
        ("see /home/ann/.cache/x and file:///opt/t/y", "see ~/.cache/x and …/y"),
        ("cc -I/opt/sdk/include a/b/c >/dev/null", "cc -I…/include a/b/c >/dev/null"),
    ],
)
def test_local_paths_and_credentials_are_left_out(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert Quoting("/srv/my repo").inline(text) == f"`{shown}`"


def test_a_pause_gives_its_reason_once():
    result = StepResult(ok=False, message="no key", kept_branch="kept")
    step = StepInfo("a", "A", "ready", 1, None, 0, 1, result)
    summary = PlanSummary(evolve(INFO, state="paused", reason="no key"), [step], Hints("p-1"))
    line = describe(PlanEvent(1, 0, "step.paused", "a", "no key"), summary.hints)
    assert (line + summary.plan_report() + summary.plan_failure()).count("no key") == 1
    assert summary.how_to_continue("-p.md") == "Continue: compass-runner run --continue ./-p.md\n"


async def test_events_follow_steps_that_swap_and_pass_on_their_ids():
    async def events():
        for seq, event in enumerate(
            [
                *(("step.done", id, f"was {id}") for id in "abcd"),
                *(("step.renamed", new, old) for new, old in ("ab", "ba", "dc")),
                ("step.done", "c", "is new"),
            ]
        ):
            yield PlanEvent(seq, 0, *event)

    found = await history.by_step(events(), ["step.done"])
    assert {id: [each.message for each in its] for id, its in found.items()} == {
        "a": ["was b"],
        "b": ["was a"],
        "c": ["is new"],
        "d": ["was c"],
    }


async def test_a_log_counts_repairs_shows_a_turn_once_and_says_what_is_pruned():
    class Pruned:
        async def transcript(self, session, turn):
            raise CompassError(Code.NOT_FOUND, "no such session")
            yield

    happened = [
        ("step.started",),
        ("step.set_up", "a", "installed"),
        *[("step.working", "a", None, "s", "t")] * 2,
        ("step.waiting", "a", "busy"),
        ("step.resumed",),
        ("step.retrying", "a", "bad"),
        ("step.resumed",),
    ]
    formatter = step_log.Formatter()
    items = step_log.read(Pruned(), [PlanEvent(1, 0, *each) for each in happened])
    shown = "".join([formatter.format(item) async for item in items])
    assert shown.replace("=== 1970-01-01T00:00:00Z attempt ", "").splitlines() == [
        *("1: started", "1: set-up", "installed", "1: turn, in session s"),
        *("[its session has been pruned]", "1: waiting: busy", "1: resumed", "1: retrying: bad"),
        "2: resumed",
    ]


@pytest.mark.parametrize("first_event", [1, 9])
def test_the_attempts_of_a_continued_plan_are_labelled(first_event):
    review = review_of("a")
    info = evolve(INFO, first_event=first_event)
    review = evolve(review, summary=evolve(review.summary, info=info))
    for text in (review.as_text(), as_markdown(review)):
        assert ("earlier runs" in text) == (first_event > 1)
