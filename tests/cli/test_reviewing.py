"""Approving, following and reviewing plans, on real processes and real repositories."""

import json
import re
import shlex
import signal

import pytest

from ..processes import PATIENCE, open_processes, until
from .repos import git, make_repository, states, step, write_plan
from .support import on_a_terminal, wait_for


def typed(hint):
    """The arguments of the last command that some output says to type."""
    return shlex.split(re.findall(r"compass-runner (.*)", hint)[-1])


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """A plan that has ended with two steps landed, one failed twice and one skipped."""
    with open_processes(tmp_path_factory.mktemp("night")) as night:
        repo = make_repository(night.cwd)
        write_plan(
            repo,
            step("a", r"echo wrote a; printf 'caf\351 \033[2J\n' > a", "1.", check="echo a is ok"),
            step("b", "echo b > b", "2."),
            step("c", "pwd; echo c > c", "3.", check="echo no @c; pwd; false", retries=1),
            step("d", "true", "4."),
        )
        night.ran = night.run("run", "plan.md", "--setup", "echo prepared", code=1)
        night.at = ("--state-dir", night.state_dir)
        yield night


@pytest.mark.slow
def test_a_failure_points_to_logs_with_every_attempt_in_order(night, here):
    [hint] = re.findall(r"logs: .*", night.ran.stdout)
    shown = here(*typed(hint), *night.at).out
    headings = re.findall(r"(?m)^=== \S+ attempt (\d): (started|turn|check|retrying|failed)", shown)
    assert [" ".join(each) for each in headings] == [
        *("1 started", "1 turn", "1 check", "1 retrying"),
        *("2 started", "2 turn", "2 check", "2 failed"),
    ]
    assert shown.count("\nno @c\n") == 2
    lines = map(json.loads, here("plan", "logs", "a", "--json", *night.at).out.splitlines())
    said = [(it["part"], it["entry"]["text"]) for it in lines if "stream" in it.get("entry", ())]
    assert said == [("turn", "wrote a\n"), ("check", "a is ok\n")]
    assert "has no step 'aa'; did you mean a?" in here("plan", "logs", "aa", *night.at, code=1).err


def test_diff_shows_landed_or_kept_work_and_neither_writes_nor_runs_anything(night, here, tmp_path):
    for name in ("diff.external", "diff.mine.textconv"):
        git(night.cwd, "config", name, f"touch {tmp_path}/ran #")
    (night.cwd / ".git/info/attributes").write_text("* diff=mine\n")
    before = files_of(night.cwd)

    def changed(*step):
        [patch] = json.loads(here("plan", "diff", *step, "--json", *night.at).out)["patches"]
        return re.findall(r"(?m)^\+\+\+ b/(.*)", patch["diff"])

    assert (changed(), changed("b"), changed("c")) == (["a", "b"], ["b"], ["c"])
    assert here("plan", "diff", "d", *night.at).out == ""
    assert files_of(night.cwd) == before
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_diff_is_exact_in_a_pipe_and_escaped_on_a_terminal(night):
    with night.spawn("plan", "diff", "a") as child:
        assert child.stdout.buffer.read().endswith(b"+caf\xe9 \x1b[2J\n")
    assert rb"+caf\xe9 \x1b[2J" in on_a_terminal(night, "plan", "diff", "a")


def test_show_and_report_put_the_failure_first(night, here):
    commit = git(night.cwd, "rev-parse", "compass/plan~").strip()[:12]
    shown = here("plan", "show", *night.at).out
    assert shown.index("c failed after 2 attempts") < shown.index("STEP ")
    assert typed(shown)[:2] == ["run", "--continue"]
    assert re.search(rf"a: Step a\n  commit +{commit}.*\n  check +passed: echo a is ok\n", shown)
    report = here("plan", "report", *night.at).out
    assert report.index("**`c`**: failed") < report.index(f"| `a` | done | {commit} |")
    assert "```text\nno @c\n.\n```" in report
    assert str(night.folder) not in report
    assert re.search(rf"OWNER +REPOSITORY.*\n.* {night.cwd} ", here("plan", "list", *night.at).out)


def test_a_plan_that_has_ended_is_not_stopped_and_needs_no_server_to_say_so(night, here):
    assert "has ended (failed)" in here("plan", "cancel", *night.at, code=1).err
    assert "no step 'c' is running" in here("plan", "kill", "c", *night.at, code=1).err


def test_retry_points_to_redo(here):
    assert "Did you mean 'redo'?" in here("plan", "retry", "a", code=2).err


def test_wait_on_an_ended_plan_exits_as_run_did_and_can_replay_its_output(night, here):
    printed = here("plan", "wait", "--stream", *night.at, code=1)
    assert re.search(r"(?m)^\[a\] wrote a\n\[a check\] a is ok\n", printed.out)
    assert typed(printed.out)[:3] == ["run", "--continue", "--plan"]
    assert printed.err.endswith("the plan failed\n")


@pytest.mark.slow
def test_each_of_two_runs_gets_its_decision_and_wait_outlives_them(processes, tmp_path):
    runs = {}
    for name in ("one", "two"):
        write_plan(processes.cwd, step(name, f"touch {name}", approve="start"), name=f"{name}.md")
        runs[name] = run = processes.spawn("run", f"{name}.md")
        until(lambda run=run: "needs approval to start" in run.errors)
    waiting, leaving = (processes.spawn("plan", "wait", "--json") for _ in range(2))
    until(lambda: all("needs approval" in each.errors for each in (waiting, leaving)))
    assert leaving.end(signal.SIGINT) == 1
    assert "stopped waiting, not the plan" in leaving.errors
    assert "two waits: it needs approval" in processes.run("plan", "show").stdout

    assert "rejected one in one.md" in processes.run("plan", "reject", "one", "not now").stdout
    assert runs["one"].wait(PATIENCE) == 1
    assert re.search(r"\[one\] rejected by the default account: not now", runs["one"].errors)
    assert "recorded" not in processes.run(*typed(runs["two"].errors)).stdout
    assert states(waiting.line()) == {"two": "done"}
    assert (waiting.wait(PATIENCE), runs["two"].wait(PATIENCE)) == (0, 0)
    assert [(processes.cwd / name).exists() for name in runs] == [False, True]
    [decision] = json.loads(processes.run("plan", "show", "--json").stdout)["decisions"]
    assert (decision["kind"], decision["step"]) == ("step.approved", "two")


@pytest.mark.slow
def test_wait_ends_when_the_run_is_killed_and_a_decision_is_then_only_recorded(processes, here):
    write_plan(processes.cwd, step("a", "true", approve="start"))
    write_plan(processes.cwd, step("z", "true", approve="start"), name="other.md")
    other = processes.spawn("run", "other.md")
    until(lambda: "needs approval" in other.errors)
    run = processes.spawn("run", "plan.md")
    until(lambda: "needs approval" in run.errors)
    waiting = processes.spawn("plan", "wait")
    until(lambda: "needs approval" in waiting.errors)
    run.end(signal.SIGKILL)
    assert waiting.line().endswith("interrupted (its `run` is not running)")
    assert waiting.wait(PATIENCE) == 1
    at = ("--state-dir", processes.state_dir)
    listed = json.loads(here("plan", "list", "--json", *at).out)
    assert [each["state"] for each in listed] == ["running", "interrupted"]
    assert "is interrupted: its `run`" in here("plan", "cancel", *at, code=1).err
    said = processes.run("plan", "approve", "a").stdout
    assert "only recorded" in said
    shown = processes.run("plan", "show").stdout
    assert "leaves no room" not in shown and "waits for slot" not in shown


@pytest.mark.slow
def test_ctrl_c_on_a_prompt_that_steers_cancels_no_turn(processes, tmp_path):
    write_plan(processes.cwd, step("a", f"echo begun; {wait_for(tmp_path / 'gate')}"))
    run = processes.spawn("run", "plan.md", "--stream")
    assert run.line().endswith("begun")

    def shown():
        return json.loads(processes.run("plan", "show", "--json").stdout)

    steering = processes.spawn("prompt", shown()["steps"][0]["session_id"], "touch steered")
    until(lambda: shown()["decisions"])
    assert steering.end(signal.SIGINT) == 1
    assert "the prompt still runs" in steering.errors
    (tmp_path / "gate").touch()
    assert run.wait(PATIENCE) == 0
    assert (processes.cwd / "steered").exists()


@pytest.mark.slow
def test_on_a_server_defaults_are_your_own_and_old_sessions_say_so(processes, tmp_path):
    url = processes.serve().url
    processes.connect()
    token = processes.run("token", "create", "--client", "--account", "ann").stdout.strip()
    ann = {"COMPASS_TOKEN": token, "COMPASS_URL": url}
    write_plan(processes.cwd, step("a", "echo hello", approve="start"))
    mine = processes.run("run", "plan.md", "--detach").stdout.strip()
    assert "none of the plans is yours" in processes.run("plan", "cancel", env=ann, code=1).stderr
    hers = processes.run("run", "plan.md", "--detach", env=ann).stdout.strip()

    assert mine in processes.run("plan", "approve", "a").stdout
    assert "[a] hello\n" in processes.run("plan", "wait", "--stream").stdout
    assert "is done" in processes.run("plan", "approve", "a", code=1).stderr
    assert mine in processes.run("plan", "cancel", code=1).stderr
    assert "Follow it" in processes.run("plan", "redo", "a").stdout
    processes.run("plan", "approve", "a")
    [done] = json.loads(processes.run("plan", "wait", mine, "--json").stdout)["steps"]
    assert done["attempts"] == 2
    assert hers in processes.run("plan", "cancel", env=ann).stdout
    ended = processes.run("plan", "wait", "--plan", hers, "--server", url, code=1).stdout
    assert typed(ended) == ["run", "--continue", "--plan", hers, "--server", url, "plan.md"]
    assert "plan revise" in processes.run("prompt", done["session_id"], "true").stderr


@pytest.mark.slow
def test_a_step_that_a_lock_holds_back_says_so(processes, tmp_path):
    gate = tmp_path / "gate"
    write_plan(processes.cwd, *(step(id, wait_for(gate), lock="db") for id in "ab"))
    run = processes.spawn("run", "plan.md")
    until(lambda: "[b] waiting: another step has the lock db" in run.errors)
    gate.touch()
    assert run.wait(PATIENCE) == 0


@pytest.mark.slow
def test_the_live_view_gives_the_command_that_approves(processes, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    write_plan(processes.cwd, step("a", "true", approve="start"))
    shown = on_a_terminal(processes, "run", "plan.md", "--deadline", "2s")
    assert re.search(rb"a: approve .* compass-runner plan approve a --plan p-\w+", shown)


@pytest.mark.slow
def test_a_plan_whose_server_is_down_is_not_waited_for(processes):
    server = processes.serve()
    write_plan(processes.cwd, step("a", "true", approve="start"))
    processes.run("run", "plan.md", "--detach")
    server.end(signal.SIGKILL)
    assert "its `serve` is not running" in processes.run("plan", "wait", code=1).stdout
    for command, code in (("wait", 1), ("show", 0)):
        assert "--continue" not in processes.run("plan", command, code=code).stdout
    assert "start `serve` again" in processes.run("plan", "approve", "a").stdout


@pytest.mark.slow
def test_a_redo_in_a_running_plan_says_what_it_leaves_as_it_was(processes, here):
    steps = (step("a", "true", "1."), step("b", "true", "2."))
    write_plan(processes.cwd, *steps, step("c", "true", "3.", approve="start"))
    run = processes.spawn("run", "plan.md")
    until(lambda: "needs approval" in run.errors)
    printed = here("plan", "redo", "a", "--state-dir", processes.state_dir)
    assert re.search(r"If you have edited plan.md since: .* cancel .* --continue", printed.out)
    assert "`plan redo b --dependents" in printed.err
    until(lambda: "`plan redo b --dependents" in run.errors)
    run.end()
    assert "it finished before the new work of a" in run.stdout.read()
