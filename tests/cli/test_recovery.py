"""A server or a runner that is restarted, killed or told to end."""

import signal
import subprocess
from pathlib import Path

import pytest

from ..processes import PATIENCE, is_running, until
from .support import await_entries, say, start_one, state_of, transcript, values_of, wait_for

pytestmark = pytest.mark.slow


def enrolled(runner):
    until(lambda: "enrolled" in runner.errors)
    return runner


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_turn_outlives_its_server(processes, tmp_path, how):
    gate, printed = tmp_path / "gate", tmp_path / "printed"
    server = processes.serve()
    enrolled(processes.connect())
    session = processes.ask(start_one)
    script = f"echo in; {wait_for(gate)}; seq 20000; touch {printed}"
    prompt = processes.spawn("prompt", session, script)
    assert prompt.line() == "in"
    server.end(how)
    gate.touch()
    until(printed.exists)
    processes.serve(listen=server.url.removeprefix("ws://"))
    assert prompt.stdout.read().split() == [str(number) for number in range(1, 20001)]
    assert prompt.wait(PATIENCE) == 0, prompt.errors
    assert values_of(transcript(processes, session), "lifetime_start", "resumed") == [False]


def test_the_runner_after_a_killed_one_ends_its_orphans(processes):
    processes.serve()
    runner = enrolled(processes.connect())
    session = processes.ask(start_one)
    script = "trap '' TERM; setsid env -i sleep 100 & echo $$ $!; wait"
    prompt = processes.spawn("prompt", session, script)
    orphans = prompt.line().split()
    processes.ask(lambda client: client.prompt(session, "touch queued"))
    workspace = Path(f"/proc/{orphans[0]}/cwd").resolve()
    runner.end(signal.SIGKILL)
    assert all(map(is_running, orphans))

    # No PID is saved, so a recycled one cannot mislead. This one looks just like ours.
    with subprocess.Popen(["sleep", "100"], cwd=workspace, start_new_session=True) as unrelated:
        try:
            enrolled(processes.connect())
            assert not any(map(is_running, orphans))
            assert unrelated.poll() is None
        finally:
            unrelated.kill()

    assert prompt.wait(PATIENCE) == 1
    await_entries(processes, session, "lifetime_end")
    assert state_of(processes, session) == "ERRORED"
    assert values_of(transcript(processes, session), "turn_end", "stop_reason") == ["error"] * 2
    processes.run("resume", session)
    assert say(processes, session, 'ls; grep -c turn_end "$COMPASS_RESUME_SESSION_FILE"') == "2\n"


def test_a_second_signal_does_not_wait_for_the_drain_or_the_grace(processes):
    processes.serve()
    runner = enrolled(processes.connect("--drain-timeout", "1h", "--stop-grace", "1h"))
    session = processes.ask(start_one)
    prompt = processes.spawn("prompt", session, "trap '' TERM; sleep 100 & echo $$ $!; wait")
    pids = prompt.line().split()
    runner.terminate()
    until(lambda: "stopping" in runner.errors)
    assert "shutting down" in processes.run("prompt", session, "true", code=1).stderr
    assert all(map(is_running, pids))
    assert runner.end(signal.SIGTERM) == 0
    assert not any(map(is_running, pids))

    enrolled(processes.connect())
    assert prompt.wait(PATIENCE) == 1
    processes.run("resume", session)
    assert len(values_of(transcript(processes, session), "turn_end", "stop_reason")) == 1


def test_a_turn_that_outlasts_the_drain_is_stopped(processes):
    processes.serve()
    runner = enrolled(processes.connect("--drain-timeout", "0.2"))
    session = processes.ask(start_one)
    pid = processes.spawn("prompt", session, "echo $$; sleep 100").line()
    assert runner.end(signal.SIGTERM) == 0
    assert not is_running(pid)
    assert values_of(transcript(processes, session), "turn_end", "stop_reason") == ["cancelled"]
    assert state_of(processes, session) == "STOPPED"


def test_a_runner_that_ends_with_the_server_gone_keeps_its_spool(processes, tmp_path):
    gate = tmp_path / "gate"
    server = processes.serve()
    runner = enrolled(processes.connect())
    session = processes.ask(start_one)
    turn = processes.ask(lambda client: client.prompt(session, f"{wait_for(gate)}; echo kept"))
    server.end(signal.SIGKILL)
    gate.touch()
    assert runner.end(signal.SIGTERM) == 0

    processes.serve()
    processes.connect()
    assert processes.ask(lambda client: client.wait(session, turn)).ok
    assert values_of(transcript(processes, session), "output", "text") == ["kept\n"]
