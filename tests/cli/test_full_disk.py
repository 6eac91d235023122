"""A signal that comes while the disk is full loses no output without saying so."""

import resource
import shutil
import signal

import pytest

from ..processes import PATIENCE, until
from .support import await_entries, start_one, transcript, values_of, wait_for

pytestmark = pytest.mark.slow
LINES = "".join(f"{number}\n" for number in range(1, 20001))


def limit_files(process, size):
    """A write past this size fails as on a full disk. The process's short log still fits."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def print_on_a_full_disk(process, folder):
    until((folder / "began").exists)
    limit_files(process, 40_000)  # SQLite needs 32 KiB for its index even to read.
    (folder / "go").touch()
    until(lambda: "agents are paused" in process.errors and (folder / "printed").exists())


def script(folder):
    return f"touch {folder}/began; {wait_for(folder / 'go')}; seq 20000; touch {folder}/printed"


def test_run_waits_for_space_after_the_first_signal(processes, tmp_path):
    run = processes.spawn("run", "--agent", "shell", "-p", script(tmp_path))
    print_on_a_full_disk(run, tmp_path)
    run.send_signal(signal.SIGINT)
    until(lambda: "trying again, and a second Ctrl-C stops at once" in run.errors)
    limit_files(run, resource.RLIM_INFINITY)
    run.communicate(timeout=PATIENCE)
    assert LINES in processes.run("plan", "logs", "1").stdout


def test_an_error_that_space_cannot_fix_is_reported_and_not_waited_for(processes, tmp_path):
    processes.serve()
    runner = processes.connect("--drain-timeout", "0", "--stop-grace", "0")
    until(lambda: "enrolled" in runner.errors)
    session = processes.ask(start_one)
    processes.ask(lambda client: client.prompt(session, script(tmp_path)))
    until((tmp_path / "began").exists)
    shutil.rmtree(processes.state_dir / "runners/local/spool")
    (processes.state_dir / "runners/local/spool").touch()
    (tmp_path / "go").touch()
    until(lambda: "agents are paused" in runner.errors)
    runner.end(signal.SIGTERM)
    assert f"transcript entries of {session} are lost" in runner.errors


@pytest.mark.parametrize("freed", [True, False])
def test_connect_waits_for_space_or_says_what_is_lost(processes, tmp_path, freed):
    processes.serve()
    runner = processes.connect()
    until(lambda: "enrolled" in runner.errors)
    session = processes.ask(start_one)
    processes.ask(lambda client: client.prompt(session, script(tmp_path)))
    print_on_a_full_disk(runner, tmp_path)
    runner.send_signal(signal.SIGTERM)
    until(lambda: "waiting until there is space" in runner.errors)
    if freed:
        limit_files(runner, resource.RLIM_INFINITY)
        assert runner.wait(PATIENCE) == 0
        processes.connect()
        await_entries(processes, session, "lifetime_end")
        assert "".join(values_of(transcript(processes, session), "output", "text")) == LINES
    else:
        runner.end(signal.SIGTERM)
    assert (f"transcript entries of {session} are lost" in runner.errors) == (not freed)
