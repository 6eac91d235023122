"""What a `run` that was killed or cut short leaves behind, and how that is freed."""

import json
import os
import re
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
import trio

from compass_runner.cli import leftovers
from compass_runner.runner.folder import claim_folder

from ..podman import containers_of, podman_image
from ..processes import PATIENCE, is_running, until
from .repos import await_text, git, make_repository, states, step, write_plan
from .support import start_one, wait_for

__all__ = ["podman_image"]
pytestmark = pytest.mark.slow
PROMPT = ("run", "--agent", "shell", "-p")


class Site:
    """A repository whose plan does some work and then hangs, but only the first time."""

    def __init__(self, processes):
        self.processes, self.run = processes, processes.run
        self.repo = make_repository(processes.cwd)
        self.pid = processes.folder / "pid"
        hang = f"echo half > work; echo $$ > {self.pid}; sleep 600"
        self.script = f"[ -e {self.pid} ] || {{ {hang}; }}"
        write_plan(self.repo, step("a", self.script))

    def kill_run(self, *args):
        """Kill a run in the middle of its step, and return the process that it leaves running."""
        run = self.processes.spawn(*args or ("run", "plan.md"))
        orphan = await_text(self.pid)
        run.end(signal.SIGKILL)
        return orphan

    def left(self, pattern="containers/*"):
        return list(self.processes.state_dir.glob(f"runners/*/{pattern}"))

    def kept_work(self, done):
        [branch] = re.findall(rf"kept on (\S+) in {re.escape(str(self.repo))}\n", done.stderr)
        return git(self.repo, "show", f"{branch}:work")

    def while_holding(self, runner_id, call):
        async def hold():
            async with claim_folder(self.processes.state_dir, runner_id):
                return await trio.to_thread.run_sync(call)

        return trio.run(hold)

    def sql(self, statement):
        with closing(sqlite3.connect(self.processes.state_dir / "compass.db")) as db, db:
            db.execute(statement)


@pytest.fixture
def site(processes):
    site = Site(processes)
    yield site
    if site.left():
        site.run("prune", "--older-than", "0s")  # This ends the processes of a killed run.


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same-folder", "other-folder"])
@pytest.mark.parametrize("prompts", [False, True], ids=["plan", "prompts"])
def test_the_next_run_frees_what_cannot_be_continued(site, prompts, elsewhere):
    args = (*PROMPT, site.script) if prompts else ("run", "plan.md")
    if elsewhere:
        orphan = site.while_holding("run-1", lambda: site.kill_run(*args))
    else:
        orphan = site.kill_run(*args)
    assert site.kept_work(site.run(*args)) == "half\n"
    assert not is_running(orphan)
    assert site.left() + site.left("git/clones/*") + site.left("spool/*") == []
    listed = json.loads(site.run("plan", "list", "--json").stdout)
    assert [plan["state"] for plan in listed] == ["interrupted", "done"]
    assert site.run(*PROMPT, "true").stderr.count("kept") == 0


def test_what_can_be_continued_stays_but_its_transcript_is_stored(site):
    site.while_holding("run-1", site.kill_run)
    before = site.left()
    site.run(*PROMPT, "true")
    assert site.left("spool/*") == []
    assert site.run("prune", "--older-than", "1h").stderr == ""
    assert site.left() == before
    again = site.run("run", "--continue", "plan.md", "--json")
    assert states(again.stdout) == {"a": "done"}
    [branch] = re.findall(r"kept in (compass-kept/\S+)", again.stderr)
    assert git(site.repo, "show", f"{branch}:work") == "half\n"


def test_prune_frees_a_plan_only_once_it_is_replaced(site):
    orphan = site.kill_run()
    site.run("prune", "--older-than", "1h")
    assert not is_running(orphan)
    # The step's session is the proof that there is work to keep, so it must outlast a prune.
    site.sql("UPDATE sessions SET updated_at = 1")
    site.sql("UPDATE plans SET ended_at = 1")
    site.run("prune", "--older-than", "1h")
    assert len(site.left()) == len(site.left("git/clones/*")) == 1

    assert site.kept_work(site.run("run", "plan.md")) == "half\n"
    site.run("prune", "--older-than", "0s")
    assert site.left() + site.left("git/clones/*") == []
    assert json.loads(site.run("plan", "list", "--json").stdout) == []


def test_prune_gives_up_an_interrupted_plan_when_it_is_asked_to(site):
    site.kill_run()
    assert site.run("prune", "--older-than", "1h", "--interrupted").stderr == ""
    assert site.kept_work(site.run("prune", "--older-than", "0s", "--interrupted")) == "half\n"
    assert site.left() + site.left("git/clones/*") == []


def test_prune_makes_no_database_beside_a_server_that_has_another(processes):
    processes.serve("--db", f"sqlite:///{processes.folder}/other.db")
    runner = processes.connect()
    until(lambda: "enrolled" in runner.errors)
    processes.run("prune", "--older-than", "1h")
    assert not (processes.state_dir / "compass.db").exists()


def test_a_command_leaves_the_tokens_of_a_stopped_server_with_another_database(processes):
    processes.serve("--db", f"sqlite:///{processes.folder}/other.db").end()
    before = {path: path.read_text() for path in processes.state_dir.glob("*.token")}
    processes.run("plan", "cancel", "p-0", code=1)
    assert len(before) == 2
    assert {path: path.read_text() for path in before} == before


def test_a_live_run_is_left_alone(site, tmp_path):
    gate = tmp_path / "gate"
    live = site.processes.spawn(*PROMPT, f"touch work; echo in; {wait_for(gate)}")
    assert live.line() == "in"
    assert site.run("prune", "--older-than", "0s").stderr == ""
    site.run(*PROMPT, "true")
    gate.touch()
    assert live.wait(PATIENCE) == 0, live.errors


@pytest.mark.parametrize("in_place", [False, True], ids=["clone", "in-place"])
def test_a_step_that_is_deleted_before_continuing_is_freed(site, in_place):
    flags = ["--in-place"] * in_place
    site.kill_run("run", "plan.md", *flags)
    write_plan(site.repo, step("b", "true"))
    done = site.run("run", "--continue", "plan.md", *flags)
    assert ((site.repo / "work").read_text() if in_place else site.kept_work(done)) == "half\n"
    assert site.left() == []


def test_work_that_no_branch_can_take_stays_and_only_prune_says_so_again(site, tmp_path):
    site.kill_run(*PROMPT, site.script)
    [container] = site.left()
    site.repo.rename(tmp_path / "moved")
    site.repo.mkdir()
    assert f"{container} stays" in site.run(*PROMPT, "true").stderr
    assert site.run(*PROMPT, "true").stderr == ""
    assert f"{container} stays" in site.run("prune", "--older-than", "0s").stderr
    assert (container / "workspace/work").read_text() == "half\n"

    site.repo.rmdir()
    (tmp_path / "moved").rename(site.repo)
    assert site.kept_work(site.run("prune", "--older-than", "0s")) == "half\n"
    assert site.left() == []


def test_work_that_was_left_in_its_container_is_kept_after_a_later_attempt_lands(site):
    full = site.processes.folder / "git"
    refuse = 'case " $* " in *" push "*) echo No space left on device >&2; exit 1; esac'
    full.write_text(f'#!/bin/sh\n[ -e {site.pid} ] && {refuse}\nexec {shutil.which("git")} "$@"\n')
    full.chmod(0o755)
    write_plan(site.repo, step("a", f"echo ran >> {site.pid}; cp {site.pid} work"))
    path = f"{full.parent}:{os.environ['PATH']}"
    run = site.processes.spawn("run", "plan.md", env={"PATH": path})
    until(lambda: "the disk is full; free some space" in run.errors)
    run.end()
    assert "kept in the container" in run.stdout.read()
    assert site.kept_work(site.run("run", "--continue", "plan.md")) == "ran\n"
    assert git(site.repo, "show", "compass/plan:work") == "ran\nran\n"


def test_a_folder_that_cannot_be_opened_is_named_and_fails_no_run(site):
    site.while_holding("run-1", lambda: site.kill_run(*PROMPT, site.script))
    spool = site.processes.state_dir / "runners/run-2/spool"
    (unreadable := spool / f"{9:012}-x.spool").mkdir()
    assert f"could not clean up {spool.parent}" in site.run(*PROMPT, "true").stderr
    unreadable.rmdir()


def test_a_killed_runs_podman_container_is_removed_with_no_engine_flags(site, podman_image):
    flags = ("--engine", "podman", "--image", podman_image, "--network", "none")
    run = site.processes.spawn(*PROMPT, "echo half > work; echo in; sleep 600", *flags)
    assert run.line() == "in"
    run.end(signal.SIGKILL)
    assert site.kept_work(site.run(*PROMPT, "true")) == "half\n"
    assert containers_of(podman_image) + site.left() == []


def test_a_fleets_runner_says_what_is_unsent_and_its_folder_is_left_alone(processes):
    server, runner = processes.serve(), processes.connect()
    until(lambda: "enrolled" in runner.errors)
    processes.ask(lambda client: start_one(client, "step-mine"))
    server.end(signal.SIGKILL)
    assert runner.end(signal.SIGTERM) == 0
    folder = processes.state_dir / "runners/local"
    assert re.search(rf"not stored yet: \d, in {folder}/spool; start this runner", runner.errors)
    assert "start that runner again" in processes.run("prune", "--older-than", "0s").stderr
    assert (folder / "containers/step-mine").exists()
    assert any(folder.glob("spool/*.spool"))


def test_ctrl_c_while_transcripts_are_stored_says_what_is_left(site):
    # The database refuses the check's last entry, so that there is always one left to store.
    site.run(*PROMPT, "true")
    site.sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON entries WHEN new.entry_json LIKE '%lifetime_end%'"
        " AND new.session_id IN (SELECT session_id FROM entries WHERE entry_json LIKE '%trap%')"
        " BEGIN SELECT RAISE(ABORT, 'refused'); END"
    )
    slow_to_stop = "trap '' TERM; sleep 2 &"  # So the turn's end is stored ahead of that entry.
    run = site.processes.spawn(*PROMPT, "true", "--check", slow_to_stop, "--in-place", "--json")
    until(lambda: "still storing transcripts; entries left: 1" in run.errors)
    assert run.end() == 0
    assert states(run.line()) == {"1": "done"}
    assert re.search(r"not stored yet: 1, .* `compass-runner run` or `prune` stores", run.errors)

    site.sql("DROP TRIGGER refuse")
    site.run("prune", "--older-than", "1h")
    assert site.left("spool/*") == []
    assert site.run("status").stdout.count("STOPPED") == 3


def test_a_run_frees_the_mirror_that_an_earlier_release_left(site):
    site.run(*PROMPT, "true")
    [folder] = site.left("git")
    (folder / "mirrors/0123").mkdir(parents=True)
    site.run(*PROMPT, "true")
    assert site.left("git/mirrors/*") == []


def test_a_run_that_was_killed_before_it_made_a_container_is_freed(site):
    site.kill_run(*PROMPT, site.script, "--in-place")
    site.run("prune", "--older-than", "1h")
    site.sql(
        "INSERT INTO claims (token, plan_id, position, scope, container, session_id, beat)"
        " SELECT 't', id, 0, scope, 'step-t', 's-t', 0 FROM plans WHERE scope = 'run-1'"
    )
    site.sql("UPDATE steps SET state = 'running' WHERE state = 'cancelled'")
    assert site.left() + site.left("spool/*") == []
    assert "freeing the containers" in site.run(*PROMPT, "true").stderr
    assert "freeing" not in site.run(*PROMPT, "true").stderr


def test_with_nothing_to_free_no_runner_is_started(site, monkeypatch):
    site.run(*PROMPT, "true")
    opened = []
    monkeypatch.setattr(leftovers, "open_local_in", lambda *args: opened.append(args))
    trio.run(leftovers.free_leftovers, site.processes.state_dir)
    assert opened == []
