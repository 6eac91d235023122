"""What ends a real runner, and what it leaves behind."""

import signal

import pytest

from ..processes import PATIENCE, is_running, open_processes, until
from .evidence import read_spool

pytestmark = pytest.mark.slow


@pytest.fixture
def processes(tmp_path):
    with open_processes(tmp_path) as processes:
        yield processes


def enrolled(processes, *args, **options):
    runner = processes.connect(*args, **options)
    until(lambda: "enrolled" in runner.errors)
    return runner


def last_words(runner):
    assert runner.wait(PATIENCE) == 1
    assert "Traceback" not in runner.errors
    return runner.errors.splitlines()[-1]


def test_of_two_runners_with_one_id_the_older_leaves_for_good(processes, tmp_path):
    server = processes.serve()
    older = enrolled(processes)
    token = processes.state_dir / "runner.token"
    newer = enrolled(processes, server.url, "--token-file", token, "--state-dir", tmp_path / "twin")
    assert "enrolled as local" in last_words(older)
    processes.ask(lambda client: client.provision("web"))
    assert newer.errors.count("enrolled") == 1
    assert list(tmp_path.glob("twin/runners/local/containers/web*"))


def test_a_token_that_the_server_refuses_ends_the_runner_in_plain_words(processes):
    runner = processes.connect(processes.serve().url, env={"COMPASS_TOKEN": "wrong"})
    assert "refused the token" in last_words(runner)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_runner_whose_server_is_gone_exits_and_keeps_its_spool(processes, tmp_path, how):
    gate, pid = tmp_path / "gate", tmp_path / "pid"
    script = f"""
        until [ -e {gate} ]; do sleep 0.05; done
        echo unsent; echo $$ > {pid}; exec sleep 600
    """

    async def begin(client):
        await client.provision("web")
        await client.prompt(session := await client.start("web"), script)
        return session

    async def read(client):
        return [entry.data async for entry in client.transcript(session, follow=True)]

    server = processes.serve()
    runner = enrolled(processes, "--drain-timeout", "0.1", "--stop-grace", "1")
    session = processes.ask(begin)
    server.send_signal(how)
    gate.touch()
    agent = until(lambda: pid.exists() and pid.read_text().strip())
    assert runner.end(signal.SIGTERM) == 0
    assert not is_running(agent)
    [kept] = read_spool(processes.state_dir).values()
    assert [each["text"] for each in kept.entries if "text" in each] == [script, "unsent\n"]
    assert kept.unacknowledged and kept.entries[-1]["type"] == "lifetime_end"
    server.end(signal.SIGKILL)
    processes.serve()
    enrolled(processes)
    assert processes.ask(read) == kept.entries
