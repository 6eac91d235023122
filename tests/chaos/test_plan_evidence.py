"""The checks on plans can fail: each is given evidence that is sound, and then damaged."""

import sqlite3
import subprocess
import zlib
from contextlib import closing

import pytest

from compass_runner.client import Entry
from compass_runner.protocol.plans import PlanEvent

from . import plan_evidence
from .evidence import Spooled
from .workload import Mark, Step, git, make_repository

STEPS = {"a": Step("a"), "b": Step("b", after=("a",), checked=True)}


def assert_finds(problems, expected):
    found = "\n".join(problems)
    assert expected in found if expected else not found


@pytest.mark.parametrize(
    ("commits", "problem"),
    [
        (["a", "b"], None),
        (["a", "b", "a"], "a landed 2 times"),
        (["a"], "b landed 0 times"),
        (["b", "a"], "b landed before a"),
        (["aa", "b"], "not the work of one attempt"),
        (["ab"], "not the work of one attempt"),
        (["a", "", "b"], "not the work of one attempt"),
        (["a", "b", "z"], "not the work of one attempt"),
    ],
)
def test_each_step_must_be_one_commit_after_its_dependencies(tmp_path, commits, problem):
    make_repository(tmp_path)
    git(tmp_path, "switch", "-q", "-c", "plan")
    (tmp_path / "work").mkdir()
    for steps in commits:
        for step in steps:
            with (tmp_path / "work" / step).open("a") as file:
                file.write("session\n")
        git(tmp_path, "add", "-A")
        git(tmp_path, "commit", "-q", "--allow-empty", "-m", "Work")
    read = plan_evidence.read_branch(tmp_path, "plan")
    assert_finds(plan_evidence.problems_on_branch("plan", read, STEPS.values(), STEPS), problem)


TURN, CHECK = Mark("turn", "b", "s1", "box", "1"), Mark("check", "b", "s2", "box", "2")


@pytest.mark.parametrize(
    ("marks", "problem"),
    [
        ([TURN, CHECK], None),
        ([TURN._replace(session="s0", container="old"), TURN, CHECK], None),
        ([TURN, CHECK, CHECK._replace(session="s3")], None),
        ([TURN, TURN, CHECK], "the turn of b ran 2 times"),
        ([TURN, CHECK, CHECK], "the check of b ran 2 times"),
        ([TURN, TURN._replace(session="s3"), CHECK], "one attempt ran its turn 2 times"),
        ([TURN], "landed with no check"),
        ([], "never ran it"),
    ],
)
def test_no_command_of_one_attempt_may_run_twice(marks, problem):
    assert_finds(plan_evidence.problems_in_marks(marks, STEPS, {"s1": "b"}), problem)


START, PROMPT, LOST, END = (
    {"type": each} for each in ("lifetime_start", "prompt", "lost", "lifetime_end")
)
WELL, CUT = ({"type": "turn_end", "exit_code": code} for code in (0, None))
ONE, TWO = ({"type": "output", "stream": "stdout", "text": text} for text in ("1\n", "2\n"))


def numbered(*stored):
    return [Entry(seq, data) for seq, data in enumerate(stored, 1)]


@pytest.mark.parametrize(
    ("entries", "options", "problem"),
    [
        (numbered(START, PROMPT, ONE, TWO, WELL, END), {"landed": True}, None),
        (numbered(START, PROMPT, ONE, CUT, END), {}, None),
        (numbered(START, LOST, END), {}, None),
        ([], {"whole": None}, None),
        (numbered(START, PROMPT, ONE, CUT, END)[1:], {}, "not 1..n"),
        (numbered(START, PROMPT, TWO, CUT, END), {}, "lost or repeated"),
        (numbered(START, PROMPT, ONE, ONE, CUT, END), {}, "lost or repeated"),
        (numbered(START, PROMPT, ONE, WELL, END), {}, "lost or repeated"),
        (numbered(START, PROMPT, ONE, CUT, END), {"whole": None}, "lost or repeated"),
        (numbered(START, PROMPT, ONE, TWO, CUT, END), {"landed": True}, "did not end well"),
        (numbered(START, PROMPT, ONE, CUT), {}, "not one closed lifetime"),
        (numbered(START, PROMPT, ONE, END), {}, "not one closed lifetime"),
        (numbered(START, PROMPT, CUT, PROMPT, CUT, END), {}, "not one closed lifetime"),
        (numbered(START, END), {}, "has no prompt"),
        (
            numbered(START, PROMPT, CUT, END),
            {"spooled": [Spooled("s", 1, 0, [START, PROMPT, ONE])]},
            "killed runner's spool",
        ),
    ],
)
def test_a_transcript_must_be_gapless_and_closed(entries, options, problem):
    options = {"whole": "1\n2\n"} | options
    assert_finds(plan_evidence.problems_in_transcript("s", entries, **options), problem)


@pytest.mark.parametrize(
    ("kinds", "problem"),
    [
        (["step.retrying"] * 3 + ["step.failed"], None),
        (["step.retrying"] * 2 + ["step.failed"], "step.failed of a"),
        (["step.retrying"] * 3 + ["step.failed"] * 2, "event 5"),
        (["worker.dispatch_error"], "worker.dispatch_error of a"),
    ],
)
def test_only_interruptions_may_fail_a_step(kinds, problem):
    events = [PlanEvent(seq, 0, kind, "a") for seq, kind in enumerate(kinds, 1)]
    assert_finds(plan_evidence.problems_in_events("plan", events), problem)


def execute(state_dir, script):
    with closing(sqlite3.connect(state_dir / "compass.db")) as db:
        db.executescript(script)


@pytest.fixture
def state_dir(tmp_path):
    """The tables have only the columns that are read. The short storms read the real ones."""
    tables = ("sessions(id, held)", "claims(container)", "containers(name)", "plans(id, state)")
    tables += ("removals(container)",)
    execute(tmp_path, "".join(f"CREATE TABLE {table};" for table in tables))
    assert not list(plan_evidence.leftovers(tmp_path, tmp_path))
    return tmp_path


@pytest.mark.parametrize("path", ["containers/box", "git/clones/box", "spool/1.spool"])
def test_a_file_that_is_left_is_found(state_dir, path):
    (state_dir / "runners/r" / path).mkdir(parents=True)
    assert list(plan_evidence.leftovers(state_dir, state_dir)) == [f"runners/r/{path} is left"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("sessions VALUES ('s', 0)", None),
        ("sessions VALUES ('s', 1)", "session s is still held"),
        ("claims VALUES ('box')", "the claim on box"),
        ("containers VALUES ('box')", "the row of container box"),
        ("removals VALUES ('box')", "the removal of box"),
        ("plans VALUES ('p', 'running')", "plan p is still running"),
    ],
)
def test_a_row_that_is_left_is_found(state_dir, row, problem):
    execute(state_dir, f"INSERT INTO {row}")
    assert_finds(plan_evidence.leftovers(state_dir, state_dir), problem)


def test_a_process_is_found_even_if_its_folder_has_gone(state_dir):
    (workspace := state_dir / "workspace").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=workspace) as child:
        workspace.rmdir()
        assert_finds(plan_evidence.leftovers(state_dir, state_dir), f"process {child.pid} is left")


@pytest.mark.parametrize(("lost", "problem"), [({"s"}, None), ({"other"}, "was not lost")])
def test_only_a_lost_session_may_have_its_spool_set_aside(tmp_path, lost, problem):
    header = b'H  {"session_id": "s"}\n'
    (path := tmp_path / "1.spool").write_bytes(b"%08x %s" % (zlib.crc32(header), header))
    assert_finds(plan_evidence.problems_set_aside([path], lost), problem)
