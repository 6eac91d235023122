"""`run PLAN.md` and `plan`, on real processes and real repositories."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from ..processes import PATIENCE, is_running, until
from .repos import BARE_GIT, await_text, git, make_repository, states, step, write_plan
from .support import on_a_terminal, wait_for


def own_files(repo):
    """All that is the user's: the checkout, and in git everything but objects and our branches."""
    return {
        path: path.read_bytes()
        for path in repo.rglob("*")
        if path.is_file()
        and not re.match(r"\.git/(objects|(logs/)?refs/heads/compass)", str(path.relative_to(repo)))
    }


def test_eight_steps_land_a_ninth_conflicts_and_the_checkout_is_untouched(processes, tmp_path):
    repo = make_repository(processes.cwd)
    cloned = tmp_path / "cloned"
    landed = f"git -C {repo} show compass/plan:shared.txt | grep -q one"
    write_plan(
        repo,
        step("s1", f"{wait_for(cloned)}; echo one > shared.txt; touch f1", check="test -e f1"),
        *(step(f"s{n}", f"{wait_for(cloned)}; echo {n} > f{n}") for n in range(2, 9)),
        step("s9", f"touch {cloned}; until {landed}; do sleep 0.1; done; echo nine > shared.txt"),
    )
    (repo / "still.txt").touch()
    git(repo, "add", "still.txt")
    git(repo, "commit", "-m", "Add a file that nobody edits")
    (repo / "shared.txt").write_text("stashed\n")
    git(repo, "stash")
    (repo / "shared.txt").write_text("uncommitted\n")
    os.utime(repo / "still.txt", (1, 1))  # A plain `git status` would now rewrite the index.
    before = own_files(repo)

    done = processes.run("run", "plan.md", "--max-parallel", "9", code=1, env=BARE_GIT)

    assert own_files(repo) == before
    assert "uncommitted changes in shared.txt;" in done.stderr
    assert git(repo, "rev-list", "--count", "main..compass/plan") == "8\n"
    files = git(repo, "ls-tree", "--name-only", "compass/plan").split()
    assert files == [*(f"f{n}" for n in range(1, 9)), "shared.txt", "still.txt"]
    assert re.search(r"(?m)^  done +1: s1\n  done, unchecked +7: s2, ", done.stdout)
    assert re.search(r"(?m)^s9 failed: .*conflict.*shared\.txt", done.stdout)
    [kept] = re.findall(r"kept on (compass-kept/\S+):", done.stdout)
    assert git(repo, "show", f"{kept}:shared.txt") == "nine\n"
    [review] = re.findall(r"(?m)^Review: (.*)", done.stdout)
    assert "+one" in subprocess.check_output(shlex.split(review), cwd=repo, text=True)


def test_after_sigkill_continue_finishes_and_repeats_no_finished_step(processes, tmp_path):
    repo = make_repository(processes.cwd)
    ran, pid, gate = tmp_path / "ran", tmp_path / "pid", tmp_path / "gate"
    write_plan(
        repo,
        step("a", f"echo a >> {ran}; touch a", "1."),
        step("b", f"test -e a; echo $$ > {pid}; {wait_for(gate)}; touch b", "2."),
        step("c", f"echo c >> {ran}; touch c", "3."),
    )
    run = processes.spawn("run", "plan.md")
    orphan = await_text(pid)
    run.end(signal.SIGKILL)
    pid.unlink()

    again = processes.spawn("run", "--continue", "plan.md", "--json")
    try:
        assert await_text(pid) != orphan
        assert not is_running(orphan)
    finally:
        gate.touch()
    assert states(again.line()) == dict.fromkeys("abc", "done")
    assert again.wait(PATIENCE) == 0, again.errors
    assert ran.read_text() == "a\nc\n"
    assert git(repo, "rev-list", "--count", "main..compass/plan") == "3\n"
    assert git(repo, "branch", "--list", "compass/*").split() == ["compass/plan"]


@pytest.mark.slow
def test_after_a_second_ctrl_c_continue_runs_the_step_again(processes, tmp_path):
    repo = make_repository(processes.cwd)
    begun, termed = tmp_path / "begun", tmp_path / "termed"
    stubborn = f"trap 'touch {termed}' TERM; touch {begun}; while :; do sleep 0.05 || :; done"
    write_plan(repo, step("a", f"touch work; [ -e {begun} ] || {{ {stubborn}; }}"))
    run = processes.spawn("run", "plan.md", "--stop-grace", "1h")
    until(begun.exists)
    run.send_signal(signal.SIGINT)
    until(termed.exists)
    assert run.end(signal.SIGINT) == 1
    shown = json.loads(processes.run("plan", "show", "--json").stdout)
    assert shown["plan"]["state"] == "interrupted"

    again = processes.run("run", "--continue", "plan.md", "--json")
    assert states(again.stdout) == {"a": "done"}
    assert "work" in git(repo, "ls-tree", "--name-only", "compass/plan").split()


@pytest.mark.slow
def test_a_failed_plan_is_summed_up_looked_up_and_continued_after_an_edit(processes):
    parts = [step("a", "echo a >> ran", "1."), step("b", "seq 100; exit 3", "2.")]
    name = write_plan(processes.cwd, *parts, step("c", "echo c >> ran", "3."), name="my plan.md")
    done = processes.run("run", name, code=1)
    assert "[a] done" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    assert re.search(r"skipped +1: c\n", done.stdout)
    assert "  | 100\n" in done.stdout
    assert "  | 1\n" not in done.stdout
    assert done.stdout.endswith("compass-runner run --continue 'my plan.md'\n")

    [listed] = json.loads(processes.run("plan", "list", "--json").stdout)
    assert re.search(r"my plan.md +failed +1/3", processes.run("plan", "list").stdout)
    assert re.search(r"(?m)^b +failed +1 ", processes.run("plan", "show").stdout)
    shown = processes.run("plan", "show", listed["plan_id"], "--json").stdout
    assert states(shown) == {"a": "done", "b": "failed", "c": "skipped"}

    assert "b failed: exit code 3" in processes.run("run", "--continue", name, code=1).stdout

    plan = processes.cwd / name
    plan.write_text(plan.read_text().replace("exit 3", "true"))
    processes.run("run", "--continue", name)
    assert (processes.cwd / "ran").read_text() == "a\nc\n"


@pytest.mark.slow
def test_copies_reach_each_clone_and_a_rerun_gets_a_numbered_branch(processes):
    repo = make_repository(processes.cwd)
    (repo / "sub").mkdir()
    (repo / "sub/.env").write_text("KEY=1\n")
    write_plan(repo, step("a", "grep -c KEY sub/.env > count"))
    for branch in ("compass/plan", "compass/plan-2"):
        done = processes.run("run", "../plan.md", "--copy", ".env", cwd=repo / "sub")
        assert "top of the repository" in done.stderr
        assert "uncommitted" not in done.stderr
        assert done.stdout.endswith(f"..{branch}\n")
        assert git(repo, "diff", "--name-only", "main", branch) == "count\n"


@pytest.mark.slow
def test_prompts_leave_a_branch_only_if_something_lands(processes):
    repo = make_repository(processes.cwd)
    done = processes.run("run", "--agent", "shell", "-p", "cat shared.txt")
    assert (done.stdout, done.stderr) == ("first\n", "")
    assert git(repo, "branch", "--list", "compass*") == ""
    done = processes.run("run", "--agent", "shell", "-p", "touch new")
    [branch] = re.findall(r"^Review: git log -p \w+\.\.(compass/prompt-\w+)\n$", done.stderr)
    assert git(repo, "diff", "--name-only", "main", branch) == "new\n"
    assert not (repo / "new").exists()


@pytest.mark.slow
def test_another_process_kills_a_step_and_then_cancels_the_plan(processes):
    write_plan(processes.cwd, *(step(id, f"echo $$ > {id}; exec sleep 600") for id in "ab"))
    run = processes.spawn("run", "plan.md", "--json")
    a, b = (await_text(processes.cwd / id) for id in "ab")
    assert "no step 'z' is running" in processes.run("plan", "kill", "z", code=1).stderr
    processes.run("plan", "kill", "a")
    until(lambda: "[a] failed" in run.errors)
    assert (is_running(a), is_running(b)) == (False, True)
    processes.run("plan", "cancel")
    assert states(run.line()) == {"a": "failed", "b": "cancelled"}
    assert run.wait(PATIENCE) == 1
    assert not is_running(b)


@pytest.mark.slow
def test_a_deadline_ends_the_plan(processes):
    write_plan(processes.cwd, step("a", "sleep 600"))
    assert "deadline" in processes.run("run", "plan.md", "--deadline", "1s", code=1).stdout


@pytest.mark.slow
def test_a_server_runs_plans_attended_or_detached(processes, tmp_path):
    repo = make_repository(processes.cwd)
    url = processes.serve("--max-parallel", "2").url
    processes.connect()
    done = processes.run("run", "--server", url, "--agent", "shell", "-p", "ls; echo end")
    assert done.stdout == "end\n"
    assert "empty workspaces" in done.stderr

    gate = tmp_path / "gate"
    write_plan(repo, step("a", f"{wait_for(gate)}; touch a"))
    plan_id = processes.run("run", "plan.md", "--detach", "--repo", ".").stdout.strip()
    gate.touch()

    async def ending(client):
        return [event async for event in client.plan_events(plan_id, follow=True)][-1].message

    assert processes.ask(ending) == "done"
    assert git(repo, "diff", "--name-only", "main", "compass/plan") == "a\n"


@pytest.mark.slow
def test_a_terminal_gets_a_live_view_and_its_cursor_back(processes, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    script = r"printf '[/bold]\033]0;title\007\n'; exec sleep 600"
    write_plan(processes.cwd, step("a", script, timeout="2s"))
    shown = on_a_terminal(processes, "run", "plan.md")
    live, _, summary = shown.rpartition(b"\x1b[?25h")
    assert re.search(rb"running.*\[/bold\]\\x1b\]0;title", live)
    assert b"a failed" in summary
    assert b"\x1b]" not in shown
