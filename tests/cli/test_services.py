"""`serve` and `connect` as processes: under load, and at their ends."""

import json
import signal
from functools import partial

import pytest
import trio

from ..processes import PATIENCE, is_running, until
from ..waiting import eventually
from .support import start_one, wait_for


def test_status_and_stop_answer_while_twenty_provisions_are_blocked(processes, tmp_path):
    """`no-head-of-line` and `provision-cap`, across three processes."""
    gate, begun = tmp_path / "gate", tmp_path / "begun"
    begun.mkdir()
    setup = f"touch {begun}/$COMPASS_CONTAINER; {wait_for(gate)}"
    processes.serve()
    runner = processes.connect("--setup", f"[ $COMPASS_CONTAINER = web ] || {{ {setup}; }}")
    until(lambda: "enrolled" in runner.errors)
    session = processes.ask(start_one)
    finished = []

    def running():
        return len(list(begun.iterdir()))

    async def command(*args):
        return (await trio.to_thread.run_sync(partial(processes.run, *args))).stdout

    async def scenario(client):
        async def provision(name):
            await client.provision(name)
            finished.append(name)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(provision, f"c{number}")
            await eventually(lambda: running() >= 8)
            assert json.loads(await command("status", "--json"))[0]["state"] == "READY"
            await command("stop", session)
            assert (await client.status(session))[0].state == "STOPPED"
            assert (running(), finished) == (8, [])
            gate.touch()

    processes.ask(scenario)
    assert running() == len(finished) == 20


@pytest.mark.slow
def test_a_forced_remove_aborts_a_provision_that_hangs(processes, tmp_path):
    processes.serve()
    runner = processes.connect("--setup", f"touch {tmp_path}/begun; sleep 600")
    until(lambda: "enrolled" in runner.errors)
    provision = processes.spawn("provision", "web")
    until((tmp_path / "begun").exists)
    processes.run("remove", "web", "--force")
    assert provision.wait(PATIENCE) == 1


@pytest.mark.slow
def test_once_tells_a_clean_close_from_a_broken_link(processes):
    for how, code in [(signal.SIGTERM, 0), (signal.SIGKILL, 1)]:
        server = processes.serve()
        runner = processes.connect("--once")
        until(lambda runner=runner: "enrolled" in runner.errors)
        assert server.end(how) == (-how if code else 0)
        assert runner.wait(PATIENCE) == code, runner.errors


@pytest.mark.slow
def test_term_lets_a_running_turn_end(processes, tmp_path):
    gate = tmp_path / "gate"
    processes.serve()
    runner = processes.connect()
    prompt = processes.spawn("prompt", processes.ask(start_one), f"echo in; {wait_for(gate)}")
    assert prompt.line() == "in"
    runner.terminate()
    until(lambda: "stopping" in runner.errors)
    gate.touch()
    assert prompt.wait(PATIENCE) == 0, prompt.errors
    assert runner.wait(PATIENCE) == 0


@pytest.mark.slow
def test_ctrl_c_on_a_runner_leaves_no_process(processes):
    processes.serve()
    runner = processes.connect()
    prompt = processes.spawn("prompt", processes.ask(start_one), "sleep 600 & echo $$ $!; wait")
    pids = prompt.line().split()
    assert runner.end() == 0
    assert not any(map(is_running, pids))
    assert prompt.wait(PATIENCE) == 1


@pytest.mark.slow
def test_a_taken_port_and_a_taken_runner_id_are_named(site):
    address = site.url.removeprefix("ws://")
    assert "--listen" in site.run("serve", "--listen", address, code=1).stderr
    assert "locked by another runner" in site.run("connect", code=1).stderr


@pytest.mark.slow
def test_a_runner_follows_its_folders_server_to_another_port(processes):
    first = processes.serve()
    runner = processes.connect()
    until(lambda: "enrolled" in runner.errors)
    assert processes.serve().url != first.url
    first.end()
    until(lambda: runner.errors.count("enrolled") == 2)
