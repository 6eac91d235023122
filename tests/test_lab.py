"""The lab passes right answers, and stops each wrong one at its stage with the rule it breaks."""

import ast
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from compass_runner import core
from compass_runner.testing import open_stack, use_core

from .testing.test_manual import ENVIRONMENT
from .testing.test_public_names import PUBLIC

ROOT = Path(__file__).parents[1]
LAB = ROOT / "examples/lab"


@pytest.fixture
def grading(monkeypatch):
    monkeypatch.syspath_prepend(LAB)
    return import_module("grading")


@pytest.fixture
def edited(tmp_path):
    """Write a stage's solution with some edits, which are old and new texts in turn."""

    def write(stage, *edits):
        text = (LAB / f"solutions/stage_{stage}.py").read_text()
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (path := tmp_path / "my_core.py").write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    "stage", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 8))]
)
def test_a_solution_passes_its_stages_and_fails_the_next(grading, stage):
    *passed, last = grading.grade(LAB / f"solutions/stage_{stage}.py")
    assert len(passed) == stage and last.failure, last.failure and last.report()


def test_the_last_solution_passes_every_stage(grading):
    assert [each.failure for each in grading.grade(LAB / "solutions/stage_8.py")] == [None] * 8


@pytest.mark.slow
def test_the_real_core_passes_every_stage(grading, tmp_path):
    (path := tmp_path / "my_core.py").write_text("from compass_runner.core import *")
    assert [each.failure for each in grading.grade(path)] == [None] * 8


def test_the_starting_file_answers_commands_but_one_at_a_time(grading):
    assert (LAB / "my_core.py").read_text() == (LAB / "solutions/stage_0.py").read_text()
    [only] = grading.grade(LAB / "my_core.py")
    assert only.orders > 0 and only.failure.rule == "no-head-of-line"


START = "nursery.start_soon(self._answer, command, handle, on_error)"
HANDLE = "result = await handle(command)"
CATCH = "except Exception as error:  # `contained"
SEND = "await self._connection.send([result])"
ENTRY = "execution = self._running[request_id] = _Execution(fingerprint)"
SLOT = "async with self._limiter:  # `provision-cap`\n            yield"
BACKGROUND = "nursery.start_soon(task)"


def lines(indent, *each):
    return ("\n" + " " * indent).join(each)


@pytest.mark.slow
def test_another_design_passes(grading, edited):
    path = edited(
        8,
        # Order by waiting for each task to start, where the solution has a deque.
        "nursery.start_soon(self._answer, handle, on_error)",
        "await nursery.start(self._answer, command, handle, on_error)",
        "def _answer(self, handle, on_error):",
        "def _answer(self, command, handle, on_error, task_status):",
        "command = self._arrived.popleft()",
        "task_status.started()",
        *("trio.Lock()", "trio.Semaphore(1)"),
        *("trio.CapacityLimiter(slots)", "trio.Semaphore(slots); self._slots = slots"),
        *("self._limiter.borrowed_tokens", "self._slots - self._limiter.value"),
        *("self._limiter.available_tokens", "self._limiter.value"),
    )
    last = grading.grade(path)[-1]
    assert last.stage.number == 8 and not last.failure, last.report()


# Each has a stage, the rule that it breaks, some words of the report, and edits of the solution.
WRONG = {
    "a pool": (
        *(1, "no-head-of-line", "Only 100 of 301"),
        *("= connection\n", "= connection; self.pool = trio.Semaphore(100)\n"),
        *(HANDLE, f"async with self.pool: {HANDLE}"),
    ),
    "a nursery for each message": (
        *(1, "no-head-of-line", "stop has arrived, but has not begun"),
        *("for command in commands:", "async with trio.open_nursery() as nursery:"),
        *(START, f"for command in commands: {START}"),
    ),
    "errors escape": (
        *(1, "contained-failure", "ended the whole dispatcher"),
        *(CATCH, CATCH.replace("Exception", "OSError")),
    ),
    "None is sent": (1, "contained-failure", "None", "if result is not None:", "if True:"),
    "false results are dropped": (
        *(1, "contained-failure", "Test with `is not None`"),
        *("if result is not None:", "if result:"),
    ),
    "Cancelled is caught": (
        *(2, "no-leaks", "passed to `on_error`"),
        *(CATCH, CATCH.replace("Exception", "BaseException")),
    ),
    "commands are shielded": (
        *(2, "no-leaks", "was not cancelled"),
        *(HANDLE, f"with trio.CancelScope(shield=True): {HANDLE}"),
    ),
    "tasks have no owner": (
        *(2, "no-leaks", "these commands have not"),
        *(START, START.replace("nursery.start_soon", "trio.lowlevel.spawn_system_task")),
    ),
    "a lock in place of a writer": (
        *(3, "single-writer", "A second task sends"),
        *("= connection\n", "= connection; self.lock = trio.Lock()\n"),
        *(f"    {SEND}", f"    async with self.lock: {SEND}"),
        *("self.post(result)", f"async with self.lock: {SEND}"),
    ),
    "commands still send": (3, "single-writer", "Two sends overlap", "self.post(result)", SEND),
    "results are dropped": (
        *(3, "single-writer", "of 100 results"),
        "self._send_result.send_nowait(result)",
        "if self._results.statistics().current_buffer_used < 9:"
        " self._send_result.send_nowait(result)",
    ),
    "the last cause wins": (
        *(4, "cause-first", "raised Planted('second')"),
        *("if self._cause is None:", "if True:"),
    ),
    "a failed send is ignored": (
        *(4, "cause-first", "should raise Planted('the send fails'), but it raised None"),
        *("self.fail(error)  # `cause-first`", "pass"),
    ),
    "a cause needs a checkpoint": (
        *(4, "cause-first", "ends before any checkpoint"),
        *("(caught or error is None)", "self._scope.cancelled_caught"),
    ),
    "the channel has no bound": (
        *(4, "cause-first", "did not raise `BacklogExceeded`"),
        *("2 * max_commands", "float('inf')"),
    ),
    "commands are counted in their tasks": (
        *(4, "cause-first", "Count a command in the receive loop"),
        *("self._running += 1", "pass"),
        *(HANDLE, f"self._running += 1; {HANDLE}"),
    ),
    "the least recently used is forgotten": (
        *(5, "execute-once", "A repeat does not make a result newer"),
        "return earlier.result",
        lines(
            16,
            "if request_id in self._recorded:",
            "    self._oldest_first.remove(request_id); self._oldest_first.append(request_id)",
            "return earlier.result",
        ),
    ),
    "only results are looked up": (
        *(5, "execute-once", "though it is running"),
        *("self._running.get(request_id) or ", ""),
    ),
    "a repeat does not look again": (
        *(5, "execute-once", "though it is running"),
        *("while earlier :=", "if earlier :="),
    ),
    "fingerprints are compared by identity": (
        *(5, "execute-once", "Compare them with `!=`, not with `is not`"),
        *("!= fingerprint", "is not fingerprint"),
    ),
    "only success wakes the repeats": (
        *(5, "execute-once", "Deadlock"),
        *("execution.ended.set()", "if execution.returned: execution.ended.set()"),
    ),
    "the first to leave deletes the lock": (
        *(6, "one-transition", "len(locks) is 1, but it should be 2"),
        "if not self._users[container]:\n                del self._locks[container], self._users"
        "[container]",
        "self._locks.pop(container, None)",
    ),
    "one lock for all": (
        *(6, "one-transition", "nobody is working on its container"),
        *("setdefault(container, trio.Lock())", "setdefault(None, trio.Lock())"),
    ),
    "a new lock each time": (
        *(6, "one-transition", "Two commands hold"),
        *("async with lock:", "async with trio.Lock():"),
    ),
    "each task has its own command": (
        *(6, "arrival-order", "has overtaken"),
        *("start_soon(self._answer, handle,", "start_soon(self._answer, command, handle,"),
        *("def _answer(self, handle,", "def _answer(self, command, handle,"),
        *("command = self._arrived.popleft()", "pass"),
    ),
    "a checkpoint in the ledger": (
        *(6, "arrival-order", "has overtaken"),
        *("while earlier :=", lines(8, "await trio.sleep(0)", "while earlier :=")),
    ),
    "a failure keeps its slot": (
        *(7, "provision-cap", "a slot should be free"),
        *(SLOT, lines(8, "await self._limiter.acquire()", "yield", "self._limiter.release()")),
    ),
    "a slot is only awaited": (
        *(7, "provision-cap", "Three provisions"),
        *(SLOT, lines(8, "async with self._limiter: pass", "yield")),
    ),
    "background functions are awaited": (
        *(8, "no-leaks", "`enroll` has not begun"),
        *(BACKGROUND, "await task()"),
    ),
    "a background error is swallowed": (
        *(8, "no-leaks", "`run` did not raise its error"),
        BACKGROUND,
        lines(
            20,
            "async def quietly(task=task):",
            "    try: await task()",
            "    except Exception: pass",
            "nursery.start_soon(quietly)",
        ),
    ),
    "background tasks have no owner": (
        *(8, "no-leaks", "outlived `run`"),
        *(BACKGROUND, "trio.lowlevel.spawn_system_task(task)"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_breaks_the_rule_of_its_stage(grading, edited, name):
    stage, rule, words, *edits = WRONG[name]
    grade = grading.grade_stage(edited(stage, *edits), grading.STAGES[stage - 1])
    assert grade.failure
    report = " ".join(grade.report().split())
    assert grade.failure.rule == rule and words in report, grade.report()
    assert f"Stage {stage} " in report and "Scenario:" in report and "Hint:" in report
    assert len(grade.report().splitlines()) < 70
    assert "Timeline" not in report or re.search(r"│.*[█·░▒].*│", report)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_passes_the_stages_before_its_own(grading, edited, name):
    stage, _, _, *edits = WRONG[name]
    last = grading.grade(edited(stage, *edits))[-1]
    assert last.stage.number == stage and last.failure


def test_state_that_is_shared_between_runs_is_named(grading, edited):
    path = edited(
        5,
        *("        self._recorded = {}\n", ""),
        *("    def __init__(self, capacity", "    _recorded = {}\n    def __init__(self, capacity"),
    )
    report = " ".join(grading.grade_stage(path, grading.STAGES[4]).report().split())
    assert "Create every dict" in report and "ValueError" not in report, report


def test_a_stage_that_is_not_begun_is_not_called_an_error(grading, edited):
    report = grading.grade_stage(edited(4), grading.STAGES[4]).report()
    assert report.startswith("Stage 5 (execute-once): there is more to write."), report


def test_a_later_stage_catches_a_regression_by_itself(grading, edited):
    grade = grading.grade_stage(edited(7, "self.post(result)", SEND), grading.STAGES[6])
    assert grade.failure.rule == "single-writer"


# Each has a stage, some words of the report, the line that it must quote, and edits.
MISTAKES = {
    "syntax": (1, "SyntaxError", "for command in commands", "in commands:", "in commands"),
    "import": (1, "ModuleNotFoundError", "import trioo", "import trio\n", "import trioo\n"),
    "name": (1, "NameError", "nursry.start_soon", "nursery.start_soon", "nursry.start_soon"),
    "class": (5, "Your file has no `Ledger`", "", "class Ledger:", "class Leger:"),
    "method": (3, "has no `run`", "class Dispatcher", "def run(", "def serve("),
    "signature": (8, "'background'", "async def run(", ", background=()", ""),
    "called": (1, "TypeError", "start_soon", START, "nursery.start_soon(self._receive())"),
    "in a handler": (5, "KeyError", "[request_id].x", ENTRY, "self._running[request_id].x"),
    "decorator": (6, "asynccontextmanager", "def hold", "@asynccontextmanager", ""),
    "deadlock": (3, "Deadlock", "Event().wait", SEND, "await trio.Event().wait()"),
    "no await": (1, "An `await` is missing", "send([result])", SEND, SEND.removeprefix("await ")),
    "unawaited handler": (
        1,
        "Put `await` before `handle`",
        "",
        "await handle(command)\n",
        "handle(command)\n",
    ),
    "async fail": (4, "must be a plain `def`", "async def fail", "def fail", "async def fail"),
    "spin": (1, "loops for ever", "while True", START, "while True: await trio.sleep(0)"),
    "busy": (1, "lets no other task run", "while True", START, "while True: len('')"),
    "exit": (1, "SystemExit", "raise SystemExit", START, "raise SystemExit"),
    "scope": (
        4,
        "never left",
        "def __exit__",
        "self._scope.__exit__(kind, error, traceback)",
        "False",
    ),
    "real commands": (8, "real server", "command.strip", HANDLE, f"command.strip(); {HANDLE}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_a_short_report_with_its_line(grading, edited, monkeypatch, name):
    stage, words, line, *edits = MISTAKES[name]
    if name == "busy":
        monkeypatch.setattr(grading, "CPU_SECONDS", 0.2)
    report = grading.grade_stage(edited(stage, *edits), grading.STAGES[stage - 1]).report()
    assert words in " ".join(report.split()) and "Traceback" not in report, report
    assert not line or re.search(rf"my_core.py:\d+\n.*{re.escape(line)}", report), report


@pytest.mark.slow
def test_a_real_runner_that_hangs_is_reported(grading, edited, monkeypatch):
    monkeypatch.setattr(grading.real_runner, "TIMEOUT", 5)
    hang = lines(12, "if not isinstance(command, str): await trio.sleep_forever()", HANDLE)
    assert (
        "took over 5 s" in grading.grade_stage(edited(8, HANDLE, hang), grading.STAGES[7]).report()
    )


@pytest.mark.slow
def test_the_last_stage_fails_if_the_runner_kept_the_real_core(grading, edited, monkeypatch):
    monkeypatch.setattr(grading.real_runner, "use_core", nullcontext)
    report = grading.grade_stage(edited(8), grading.STAGES[7]).report()
    assert "did not use your Dispatcher" in report


def test_the_lab_imports_only_public_names():
    allowed = {module: set(names.split()) for module, names in PUBLIC.items()}
    allowed["compass_runner"] |= {"tracing", "timeline"}
    for path in LAB.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("compass"):
                assert {each.name for each in node.names} <= allowed[node.module], path


async def test_use_core_changes_the_runner_alone_and_only_in_its_block(tmp_path):
    made = []

    def noting(name):
        return lambda *args, **options: made.append(name) or getattr(core, name)(*args, **options)

    names = ["ContainerLocks", "Dispatcher", "Ledger", "ProvisionLimit"]
    with use_core(SimpleNamespace(**{name: noting(name) for name in names})):
        async with open_stack(tmp_path) as stack:
            await stack.client.provision("box")
    async with open_stack(tmp_path):
        assert sorted(made) == names


def test_use_core_names_what_is_missing():
    partial = SimpleNamespace(Dispatcher=core.Dispatcher, Ledger=core.Ledger)
    with pytest.raises(TypeError, match="too: ContainerLocks, ProvisionLimit"), use_core(partial):
        pass


@pytest.fixture
def checkout(tmp_path):
    """A copy of the lab, away from this repository's settings."""
    shutil.copytree(LAB, tmp_path / "examples/lab", ignore=shutil.ignore_patterns(".*", "__py*"))
    return tmp_path


def run_pytest(cwd, *args):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *args]
    env = {**ENVIRONMENT, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_the_command_stops_at_the_first_stage_that_fails(checkout):
    code, output = run_pytest(checkout, "examples/lab")
    assert code == 1 and "1 failed, 7 skipped" in output and "0 of 8 stages" in output, output
    assert "the rule `no-head-of-line` is broken" in output and "█" in output
    assert len(output.splitlines()) < 45


@pytest.mark.slow
def test_a_learner_copies_a_solution_and_goes_on(checkout):
    lab = checkout / "examples/lab"
    shutil.copy(lab / "solutions/stage_3.py", lab / "my_core.py")
    code, output = run_pytest(checkout, "examples/lab", "-k", "stage7")
    assert code == 1 and "3 of 8 stages" in output and "not written yet" in output, output
    shutil.copy(lab / "solutions/stage_8.py", lab / "my_core.py")
    code, output = run_pytest(lab)
    assert code == 0 and "8 of 8 stages" in output, output


@pytest.mark.slow
def test_the_command_grades_the_solutions(checkout):
    code, output = run_pytest(checkout, "examples/lab", "--solution")
    assert code == 0 and "8 passed" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("args", [(), (".",)])
def test_a_wider_run_does_not_collect_the_lab(checkout, args):
    shutil.copy(ROOT / "pyproject.toml", checkout)
    (checkout / "tests").mkdir()
    (checkout / "tests/test_other.py").write_text("def test(): pass")
    code, output = run_pytest(checkout, *args)
    assert code == 0 and "collected 1 item" in output, output


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_readmes_commands_work_in_a_new_environment(checkout):
    shutil.copytree(ROOT / "compass_runner", checkout / "compass_runner")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    script = re.search(r"```sh\n(.*?)```", (LAB / "README.md").read_text(), re.S)[1]
    script += "cp examples/lab/solutions/stage_8.py examples/lab/my_core.py; pytest examples/lab"
    env = {**ENVIRONMENT, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(script, shell=True, cwd=checkout, env=env, capture_output=True, text=True)
    assert "0 of 8 stages" in done.stdout and "8 of 8 stages" in done.stdout, done
