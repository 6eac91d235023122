"""Every lesson passes its own assertions, prints what its page shows, and judges its exercise.

After a change to a lesson or to timelines, `python -m tests.test_lessons` rewrites the pages.
"""

import ast
import re
import runpy
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

from compass_runner.testing import FailingOrder, explore, replay

FOLDER = Path(__file__).parent.parent / "examples" / "lessons"
LESSONS = sorted(FOLDER.glob("[0-9]*.py"))
IN_ASYNCIO = sorted(FOLDER.glob("in_asyncio/*.py"))
# A page shows what its lesson prints, and then what its asyncio program prints.
OUTPUT = re.compile(r"(?<=^```text\n).*?(?=^```$)", re.DOTALL | re.MULTILINE)


def page(lesson):
    return lesson.with_suffix(".md").read_text(encoding="utf-8")


def run_as_script(*arguments):
    command = [sys.executable, "-X", "utf8", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_lesson_prints_what_its_page_shows_every_time(lesson, capsys, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    for _ in range(2):
        runpy.run_path(str(lesson), run_name="__main__")
        printed = capsys.readouterr()
        assert printed.out == OUTPUT.findall(page(lesson))[0], __doc__
        assert printed.err == ""


def test_a_lesson_runs_as_a_script():
    done = run_as_script(LESSONS[0])
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == OUTPUT.findall(page(LESSONS[0]))[0]


def test_the_index_lists_all_lessons_in_order():
    listed = re.findall(r"(?m)^\| .*?\]\((\d\w+)\.md\)", page(FOLDER / "README"))
    assert listed == [lesson.stem for lesson in LESSONS]
    assert len(listed) == 11


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.md")), ids=lambda path: path.stem)
def test_links_lead_to_files_that_define_what_they_name(path):
    links = re.findall(r"\[([^\]]+)\]\(([^)]+)\)", page(path))
    assert links
    for text, target in links:
        source = (FOLDER / (target.partition("#")[0] or path.name)).read_text(encoding="utf-8")
        if name := re.fullmatch(r"`(?:\w+\.)(\w+)`", text):
            assert f"def {name[1]}(" in source


@pytest.fixture
def scenarios(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return import_module("scenarios").LESSONS


@pytest.mark.parametrize("number", range(1, 11))
def test_the_wrong_scenario_fails_in_some_orders_and_not_in_all(number, scenarios):
    passed = []

    async def noting_passes(scheduler):
        await scenarios[number].wrong(scheduler)
        passed.append(scheduler.order)

    with pytest.raises(FailingOrder) as raised:
        explore(noting_passes)
    assert type(raised.value.error) is AssertionError
    assert str(raised.value.error).endswith(".")
    for choose in (min, max):
        with suppress(FailingOrder):
            replay(noting_passes, choose)
    assert passed


@pytest.mark.parametrize("number", range(1, 11))
def test_the_real_scenario_fails_in_no_order(number, scenarios):
    explored = explore(scenarios[number].real, seeds=1)
    assert explored.complete
    assert explored.orders > 1


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 11))
def test_the_asyncio_program_prints_what_its_page_shows(number):
    program = IN_ASYNCIO[number - 1]
    done = run_as_script(program)
    assert (done.returncode, done.stderr) == (0, "")
    assert [done.stdout] == OUTPUT.findall(page(FOLDER / program.name))[1:], __doc__


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.py")), ids=lambda path: path.stem)
def test_lessons_import_only_public_names_and_no_pytest(path):
    imported = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            imported += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{each.name}" for each in node.names]
    modules = ["compass_runner", "compass_runner.core", "compass_runner.testing"]
    public = {f"{module}.{name}" for module in modules for name in import_module(module).__all__}
    public |= {"compass_runner.tracing", "compass_runner.timeline"}
    checked = ("compass_runner", "pytest", "hypothesis", "tests")
    assert {name for name in imported if name.startswith(checked)} <= public


def solution(number, *edits):
    """Return the source of a solution, with each old text in `edits` replaced by the next one."""
    source = next(FOLDER.glob(f"solutions/{number:02}_*.py")).read_text(encoding="utf-8")
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Run `check.py` in this process, and return its exit code and its text on one line."""
    monkeypatch.syspath_prepend(FOLDER)

    def run(number, *arguments, source=None):
        if source is not None:
            (tmp_path / "mine.py").write_text(source, encoding="utf-8")
            arguments = [str(tmp_path / "mine.py")]
        code = import_module("check").main([str(number), *arguments])
        printed = capsys.readouterr()
        assert printed.err == ""
        return code, " ".join(printed.out.split())

    return run


UNTOUCHED = {
    1: "provision small has arrived, and waits for an earlier command to end.",
    2: "The work of one request id ran twice: retry 1 began it again.",
    3: "A send failed, and serve returned as if the server had closed cleanly.",
    4: "provision has ended, and the half-made container is left behind.",
    5: "web began",
    6: "docs waits, though only 1 of the 2 slots is used for a build.",
    7: "Deadlock: every task waits, and nothing is left to wake one. 07_no_self_deadlock.py, line",
    8: "resume 2 was refused, and yet it has bound.",
    9: "dispatch has not returned: it waits for a step.",
    10: "The spawn of a has had no answer for over 60 s.",
}

POOL = """import trio
async def serve(commands, handle):
    async def work():
        async for command in commands:
            await handle(command)
    async with trio.open_nursery() as nursery:
        for _ in range({}):
            nursery.start_soon(work)
"""
LEDGER_WITH_LOCKS = """import trio
results, locks = dict(), dict()
class Ledger:
    async def once(self, request_id, run):
        async with locks.setdefault({}, trio.Lock()):
            if request_id not in results:
                results[request_id] = await run()
        return results[request_id]
"""
SESSIONS_THAT_RESERVE = """live = set()
class Sessions:
    async def resume(self, session_id, bind, launch):
        if session_id in live:
            return "ALREADY_RUNNING"
        live.add(session_id)
        try:
            await bind(session_id)
        except OSError:
            {}
            raise
        await launch(session_id)
        return "OK"
"""
WORKERS = """import math, trio
async def serve(messages, handle):
    queues = dict()
    async def work(commands):
        async for command in commands:
            await handle(command)
    async with trio.open_nursery() as nursery:
        async for message in messages:
            for command in message:
                if command.container not in queues:
                    queues[command.container], commands = trio.open_memory_channel({})
                    nursery.start_soon(work, commands)
                await queues[command.container].send(command)
        for queue in queues.values():
            queue.close()
"""
SHIELD = "trio.move_on_after(30, shield=True)"
LOCK = "async with locks[command.container]:"
SLOT = "async with self.slots:"
INNER_RELOAD = "write_config()\n            await self.reload_locked()"
WORKER = "self.nursery.start_soon(self.work, step)"
PEER = "nursery.start_soon(run_peer, name, started)"
SESSION_THAT_RESERVES = """import trio
async def run_session(agent, connect, run_peer, server_nursery):
    places = trio.Semaphore(2)
    async def spawn_peer(name):
        if not places.value:
            return "FULL"
        places.acquire_nowait()
        deadline, started = trio.current_time() + 60, trio.Event()
        with trio.move_on_at(deadline) as connecting:
            await connect()
        if connecting.cancelled_caught:
            {}
            return "LATE"
        nursery.start_soon(run_peer, name, started)
        with trio.move_on_at(deadline):
            await started.wait()
        return "OK" if started.is_set() else "LATE"
    async with trio.open_nursery() as nursery:
        await agent(spawn_peer)
        nursery.cancel_scope.cancel()
"""

# Each has the lesson, the answer, and what its verdict must say.
WRONG = {
    "a pool of two": (1, POOL.format(2), "provision tiny has arrived, and waits"),
    "a pool of a hundred": (1, POOL.format(100), "command 101 has arrived, and waits"),
    "cancels at the end": (
        1,
        solution(1) + "        nursery.cancel_scope.cancel()\n",
        "serve returned before every command had ended.",
    ),
    "no finally": (
        2,
        solution(2, "finally:", "except OSError: pass\n            else:"),
        "Deadlock",
    ),
    "no loop": (2, solution(2, "while request", "if request"), "ran twice: retry"),
    "one lock for all ids": (2, LEDGER_WITH_LOCKS.format(0), "another request waits for it."),
    "a retry does not wait": (
        2,
        solution(2, "await self.running[request_id].wait()", "return None"),
        "once returned None to retry 1",
    ),
    "None is taken for no result": (
        2,
        solution(2, "request_id not in self.results", "self.results.get(request_id) is None"),
        "ran twice, though it had returned None",
    ),
    "create inside the try": (
        4,
        solution(
            4, "await engine.create(name)\n    try:", "try:\n        await engine.create(name)"
        ),
        "destroyed a container that create had not made.",
    ),
    "a bounded channel for each container": (
        5,
        WORKERS.format(1000),
        "start docs waits, though nothing is running for its container.",
    ),
    "lets the error escape": (3, solution(3, "cause = cause or error", "raise"), "ExceptionGroup"),
    "keeps the last error": (3, solution(3, "cause or error", "error"), "not the first failure."),
    "does not cancel": (
        3,
        solution(3, "error\n            nursery.cancel_scope.cancel()", "error"),
        "The connection is over, and serve is still running.",
    ),
    "no deadline": (4, solution(4, SHIELD, "trio.CancelScope(shield=True)"), "took 86400 s"),
    "no shield": (4, solution(4, ", shield=True", ""), "is left behind."),
    "a short deadline": (4, solution(4, "(30,", "(1,"), "is left behind."),
    "except Exception": (4, solution(4, "BaseException", "Exception"), "is left behind."),
    "only when cancelled": (4, solution(4, "BaseException", "trio.Cancelled"), "is left behind."),
    "fail_after": (4, solution(4, "move_on_after", "fail_after"), "TooSlowError, which hides"),
    "swallows": (4, solution(4, "        raise\n", ""), "returned as if it had made"),
    "finally": (
        4,
        solution(4, "except BaseException", "finally", "        raise\n", ""),
        "destroyed a container that was made.",
    ),
    "a lock alone": (
        5,
        solution(
            5,
            *("def run_oldest()", "def run_oldest(command)"),
            *("command = arrived.popleft()", "pass"),
            *("start_soon(run_oldest)", "start_soon(run_oldest, command)"),
        ),
        "which arrived first.",
    ),
    "a checkpoint before the lock": (
        5,
        solution(5, LOCK, f"await trio.lowlevel.checkpoint()\n        {LOCK}"),
        "which arrived first.",
    ),
    "one lock for all containers": (
        5,
        solution(5, "[command.container]", "[0]"),
        "start docs waits, though nothing is running for its container.",
    ),
    "no slots": (6, solution(6, SLOT, "if True:"), "Three builds run at once."),
    "no lock": (6, solution(6, "async with lock:", "if True:"), "web was built twice."),
    "a slot with nothing to build": (
        6,
        solution(6, "async with lock:", "async with lock, self.slots:", SLOT, "if True:"),
        "web is built, and a provision of it still waits.",
    ),
    "awaits reload": (
        7,
        solution(7, INNER_RELOAD, "write_config()\n            await self.reload()"),
        "Your code raised RuntimeError: attempt to re-acquire an already held Lock mine.py, line",
    ),
    "releases the lock first": (
        7,
        solution(7, INNER_RELOAD, "write_config()\n        await self.reload()"),
        "stop came between the write_config and the restart of a refresh.",
    ),
    "a reload with no lock": (
        7,
        solution(7, "reload(self):\n        async with self.lock:", "reload(self):\n        if 1:"),
        "began in the middle of",
    ),
    "checks with no lock": (
        8,
        solution(8, "async with self.locks[session_id]:", "if True:"),
        "launched a second agent",
    ),
    "stays reserved": (8, SESSIONS_THAT_RESERVE.format("pass"), "nobody is starting it."),
    "does not bind": (8, solution(8, "await bind(session_id)", "pass"), "before it had bound."),
    "a nursery in dispatch": (
        9,
        solution(9, WORKER, "async with trio.open_nursery() as n: n.start_soon(self.work, step)"),
        "dispatch has not returned",
    ),
    "no cap": (9, solution(9, "self.running < 2 and ", ""), "docs was claimed while two other"),
    "no pass after a step": (
        9,
        solution(9, "await self.dispatch()", "pass"),
        "docs waits, though there is room for it.",
    ),
    "claims with no lock": (
        9,
        solution(9, "async with self.dispatching:", "if True:"),
        "Two calls to claim overlap",
    ),
    "a timeout for each wait": (
        10,
        SESSION_THAT_RESERVES.format("places.release()").replace("at(deadline)", "after(60)"),
        "has had no answer for over 60 s.",
    ),
    "raises when late": (10, solution(10, "move_on_after", "fail_after"), "raised TooSlowError"),
    "gives up early": (10, solution(10, "(60)", "(30)"), "returned 'LATE' after 30 s"),
    "counts only started peers": (
        10,
        solution(10, "peers.add(name)", "pass", 'return "OK"', 'peers.add(name); return "OK"'),
        "c is a third live peer.",
    ),
    "keeps a place with no peer": (10, SESSION_THAT_RESERVES.format("pass"), "returned 'FULL'"),
    "awaits the peer": (
        10,
        solution(10, PEER, "await run_peer(name, started)"),
        "The peer a ended with the call that spawned it.",
    ),
    "the server's nursery": (10, solution(10, PEER, f"server_{PEER}"), "are left behind: a."),
    "waits for its peers": (10, solution(10, "nursery.cancel_scope.cancel()", "pass"), "Deadlock"),
}

# Right answers that work differently from ours.
RIGHT = {
    "a lock for each id": (2, LEDGER_WITH_LOCKS.format("request_id")),
    "unwraps the group": (
        3,
        """import trio
from compass_runner import SendFailed
async def serve(connection, handle):
    errors = []
    async def answer(command):
        try:
            await connection.send(await handle(command))
        except SendFailed as error:
            errors.append(error)
            raise
    try:
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(answer, await connection.receive())
    except* (SendFailed, trio.EndOfChannel):
        pass
    if errors:
        raise errors[0]
""",
    ),
    "two scopes": (4, solution(4, SHIELD, "trio.CancelScope(shield=True), trio.move_on_after(10)")),
    "each waits for the one before": (
        5,
        """import trio
async def serve(messages, handle):
    last = {}
    async def run(command, before, done):
        if before is not None:
            await before.wait()
        await handle(command)
        done.set()
    async with trio.open_nursery() as nursery:
        async for message in messages:
            for command in message:
                before, last[command.container] = last.get(command.container), trio.Event()
                nursery.start_soon(run, command, before, last[command.container])
""",
    ),
    "a worker for each container": (5, WORKERS.format("math.inf")),
    # Lesson 5 says that this passes, and why it is not to be relied on.
    "a checkpoint after each start": (
        5,
        solution(
            5,
            *("def run_oldest()", "def run_oldest(command)"),
            *("command = arrived.popleft()", "pass"),
            *("start_soon(run_oldest)", "start_soon(run_oldest, command); await trio.sleep(0)"),
        ),
    ),
    "a semaphore": (6, solution(6, "CapacityLimiter", "Semaphore")),
    "restarts by itself": (
        7,
        solution(7, INNER_RELOAD, "write_config()\n            await self.agent.restart()"),
    ),
    "reserves the id": (8, SESSIONS_THAT_RESERVE.format("live.remove(session_id)")),
    "two standing workers": (
        9,
        """import trio
class Supervisor:
    def __init__(self, nursery, claim, perform):
        self.wake, woken = trio.open_memory_channel(100)
        lock = trio.Lock()
        async def work():
            async for _ in woken:
                async with lock:
                    step = await claim()
                await perform(step)
        nursery.start_soon(work)
        nursery.start_soon(work)
    async def dispatch(self):
        self.wake.send_nowait(None)
""",
    ),
    "reserves a place first": (10, SESSION_THAT_RESERVES.format("places.release()")),
}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 11))
def test_the_solution_passes_and_the_untouched_exercise_fails(number, check):
    code, text = check(number, "--solution")
    assert (code, text.startswith(f"PASSED: exercise {number}, ")) == (0, True), text
    code, text = check(number)
    assert (code, text.startswith(f"FAILED: exercise {number}, ")) == (1, True), text
    assert UNTOUCHED[number] in text
    assert sum(wrong[0] == number for wrong in WRONG.values()) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_gets_the_problem_the_order_and_a_hint(name, check):
    number, source, problem = WRONG[name]
    code, text = check(number, source=source)
    assert code == 1
    assert re.search(rf"{re.escape(problem)}.* It happens in this order: 1\. .* Hint: \w", text)


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_another_right_answer_passes(name, check):
    number, source = RIGHT[name]
    code, text = check(number, source=source)
    assert (code, text[:6]) == (0, "PASSED"), text


SERVE = "import trio\nasync def serve(commands, handle):\n    "


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (SERVE + "for", "Python cannot read your file: invalid syntax. mine.py, line 3: for"),
        (SERVE + "1 / 0", "ZeroDivisionError: division by zero mine.py, line 3: 1 / 0"),
        (SERVE + "print('here', 1); 1 / 0", "You print: here 1"),
        (SERVE + "raise SystemExit(0)", "Your code raised SystemExit: 0 mine.py, line 3"),
        (SERVE + "assert False, 'mine'", "AssertionError: mine mine.py, line 3"),
        (SERVE + "pass", "serve returned before every command had ended."),
        (SERVE + "handle('big')", "Python warns of mine.py, line 3: coroutine"),
        ("import tiro", "No module named 'tiro' mine.py, line 1"),
        ("", "has no attribute 'serve' Hint: Keep the names"),
        ("def serve(commands, handle): pass", "and `async def`."),
        (solution(1) + "    await trio.sleep_forever()", ": await trio.sleep_forever()"),
        (SERVE + "import asyncio; await asyncio.sleep(1)", "mine.py, line 3"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_fault_in_the_learners_own_code_gets_a_verdict(source, said, check):
    code, text = check(1, source=source)
    assert code == 1
    assert said in text


@pytest.mark.slow
def test_an_endless_loop_gets_a_verdict(tmp_path):
    (tmp_path / "mine.py").write_text(SERVE + "while True: pass")
    done = run_as_script(FOLDER / "check.py", "1", tmp_path / "mine.py")
    assert (done.returncode, done.stderr) == (1, "")
    assert "mine.py, line 3: while True: pass" in done.stdout


@pytest.mark.slow
def test_check_runs_as_a_script_and_names_a_missing_file():
    done = run_as_script(FOLDER / "check.py", "1")
    assert (done.returncode, done.stderr, done.stdout[:6]) == (1, "", "FAILED")
    done = run_as_script(FOLDER / "check.py", "1", "absent.py")
    assert done.returncode == 2
    assert done.stderr.endswith("error: there is no file absent.py\n")


if __name__ == "__main__":
    for lesson in LESSONS:
        programs = [lesson, *FOLDER.glob(f"in_asyncio/{lesson.name}")]
        text, *rest = OUTPUT.split(page(lesson))
        for program, after in zip(programs, rest, strict=True):
            done = run_as_script(program)
            if done.returncode:
                sys.exit(done.stderr)
            text += done.stdout + after
        lesson.with_suffix(".md").write_text(text, encoding="utf-8")
