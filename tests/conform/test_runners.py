"""Right runners pass, and wrong ones fail exactly the rules that they break."""

import sys
from pathlib import Path

import pytest

from compass_runner.conform.suite import RULES

from ..processes import PROGRAM

SMALL = (sys.executable, str(Path(__file__).with_name("small_runner.py")))
BREAKS = {
    "serial": {"no-head-of-line"},
    "no-ledger": {rule for rule in RULES if rule.startswith("execute-once/")},
    "eager-bind": {"bind-after-accept"},
    "ledger-per-link": {"execute-once/reconnect"},
    "unordered": {"arrival-order"},
    "no-cap": {"provision-cap"},
    "no-drain": {"drain-before-bind"},
    "one-page": {"history"},
    "no-retry": {"gapless/unavailable", "gapless/lost-commit"},
    "new-keys": {"gapless/lost-ack"},
    "term-only": {"stop"},
    "arrays": {"well-formed"},
}


def with_outcome(outcome, verdicts):
    return {rule for rule, verdict in verdicts.items() if verdict["outcome"] == outcome}


def test_our_runner_passes(processes):
    done = processes.spawn("conform", "--", *PROGRAM, "connect")
    report = done.stdout.read()
    assert done.wait() == 0, report + done.errors
    *lines, _, tally = report.splitlines()
    assert [line.split()[:2] for line in lines] == [["PASS", rule] for rule in RULES]
    assert tally.startswith(f"{len(RULES)} passed, 0 failed, 0 skipped")


@pytest.mark.slow
def test_an_independent_runner_passes(conform):
    assert with_outcome("pass", conform("--", *SMALL, code=0)) == set(RULES)


@pytest.mark.slow
@pytest.mark.parametrize("flaw", BREAKS)
def test_a_wrong_runner_fails_exactly_the_rules_it_breaks(conform, flaw):
    verdicts = conform("--", *SMALL, flaw, code=1)
    assert with_outcome("fail", verdicts) == BREAKS[flaw]
    assert with_outcome("pass", verdicts) == set(RULES) - BREAKS[flaw]
    assert all(verdicts[rule]["frames"] for rule in BREAKS[flaw])


def test_a_failure_shows_the_offending_frames(processes):
    args = ("conform", "--rule", "execute-once/other-body", "--", *SMALL, "no-ledger")
    head, problem, *frames, _, _ = processes.run(*args, code=1).stdout.splitlines()
    assert head.startswith("FAIL  execute-once/other-body")
    assert problem.strip() == "provision should get INVALID_ARGUMENT, but succeeded"
    assert [frame.split()[0] for frame in frames] == ["<", ">", "<", ">"]


@pytest.mark.slow
def test_a_runner_that_hangs_runs_out_of_time(conform):
    verdicts = conform("--", *SMALL, "deaf", code=1)
    assert with_outcome("pass", verdicts) == {"handshake", "enroll"}
    assert "waited 3 s for the answer to status" in verdicts["batch"]["problem"]
    assert verdicts["history"]["problem"] == "out of time"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "rule", "words"),
    [("no-enroll", "enroll", "to call enroll"), ("no-subprotocol", "handshake", "compass.v1")],
)
def test_a_runner_that_cannot_begin_fails_one_rule(conform, flaw, rule, words):
    verdicts = conform("--", *SMALL, flaw, code=1)
    assert with_outcome("fail", verdicts) == {rule}
    assert words in verdicts[rule]["problem"]
    assert verdicts["batch"]["outcome"] == "skip"
