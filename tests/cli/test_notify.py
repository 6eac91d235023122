"""`run --notify`, with real commands."""

import json
import signal

import pytest

from compass_runner.cli import notify

from ..processes import PATIENCE, is_running, until
from .repos import await_text, step, write_plan
from .support import wait_for
from .test_fallback_flags import agents  # noqa: F401


def heard(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_the_command_hears_of_an_approval_and_the_end_even_after_ctrl_c(processes, tmp_path):
    plan = write_plan(processes.cwd, step("a", "true", approve="start"))
    log, go = tmp_path / "heard", tmp_path / "go"
    run = processes.spawn("run", plan, "--notify", f"cat >> {log}; {wait_for(go)}")
    await_text(log)
    run.send_signal(signal.SIGINT)
    until(lambda: "plan cancelled" in run.errors)
    go.touch()
    assert run.wait(PATIENCE) == 1
    asked, ended = heard(log)
    plan_id = asked["plan"]["plan_id"]
    assert (asked["kind"], asked["step"], asked["version"]) == ("step.needs_approval", "a", 1)
    assert asked["text"] == f"Plan plan.md ({plan_id}): step a needs approval to start"
    assert ended["id"] == f"{plan_id}:{ended['seq']}"
    assert ended["text"] == f"Plan plan.md ({plan_id}): cancelled"
    assert "--notify" not in run.errors


def test_a_pause_is_told_with_its_reason(here, tmp_path):
    flags = ("--agent=limited", "--wait-for-quota=0", "--notify", "cat >> heard")
    here("run", *flags, "-p", "Go", code=1)
    paused, ended = heard(tmp_path / "heard")
    assert (paused["kind"], ended["kind"], ended["message"]) == (
        "step.paused",
        "plan.ended",
        "paused",
    )
    assert all("429 Too Many Requests" in each["text"] for each in (paused, ended))


def test_a_failing_command_is_a_warning_and_stays_off_stdout(here):
    printed = here(
        "run", "--agent=shell", "-p", "true", "--json", "--notify", "echo hi; exit 3 #hush"
    )
    assert json.loads(printed.out)["plan"]["state"] == "done"
    assert "hi\nwarning: --notify failed for plan.ended: exit code 3\n" in printed.err
    assert "hush" not in printed.err


def test_a_command_that_hangs_is_killed_with_its_children(here, tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "TIME_LIMIT", 0.5)
    printed = here(
        "run", "--agent=shell", "-p", "true", "--notify", "sleep 99 & echo $! >pid; wait"
    )
    assert "still running after 0.5 s, and was killed" in printed.err
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))


@pytest.mark.slow
def test_a_backlog_does_not_keep_the_end_from_being_told(here, tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "TIME_LIMIT", 0.5)
    plan = write_plan(tmp_path, *(step(f"s{n}", "true", approve="start") for n in range(50)))
    printed = here("run", plan, "--deadline=0.1", "--notify", "cat >> heard; sleep 99", code=1)
    assert "--notify was too slow" in printed.err
    assert heard(tmp_path / "heard")[-1]["kind"] == "plan.ended"


def test_a_detached_plan_cannot_notify(here):
    assert "--webhook" in here("run", "plan.md", "--detach", "--notify", "true", code=2).err
