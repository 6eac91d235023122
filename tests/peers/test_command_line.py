"""Peers and questions through real `compass-runner` processes, some of which are killed."""

import io
import json
import signal
import sys

import pytest
import rich.console

from compass_runner.cli.views.live import StepBoard, StepRow, draw
from compass_runner.protocol.peers import PeerInfo

from ..cli.repos import await_text, git, make_repository, write_plan
from ..cli.support import on_a_terminal, wait_for
from ..processes import is_running, processes, until
from ..web.site import AGENT
from .script import call

__all__ = ["processes"]


def write_step(processes, *lines):
    """A plan whose one step, `lead`, runs these lines."""
    (script := processes.folder / "lead.sh").write_text("\n".join(lines))
    return write_plan(processes.cwd, f"- Lead\n  run: `sh -e {script}`\n")


def coder(processes):
    """The flags that offer an ACP agent, which reports a cost and runs each `$ COMMAND` line."""
    file = processes.folder / "agents.toml"
    file.write_text(f"[agents.coder]\nacp = {json.dumps([sys.executable, str(AGENT)])}\n")
    return "--agents", file


def containers(processes):
    return sorted(path.name for path in processes.state_dir.glob("runners/*/containers/peer-*"))


@pytest.mark.slow
def test_a_peers_work_lands_and_every_view_has_it_with_its_cost(processes):
    repo = make_repository(processes.cwd)
    plan = write_step(
        processes,
        call("spawn_peer", name="docs", prompt="$ echo by a peer | tee peer.txt", agent="coder"),
        f'git apply --3way "$({call("wait_peer", "patch", name="docs")})"',
    )
    ran = processes.run("run", plan, "--max-peers", "1", "--stream", *coder(processes))
    assert git(repo, "show", "compass/plan:peer.txt") == "by a peer\n"
    assert "[lead] peer docs spawned: coder, on the runner run-1\n" in ran.stderr
    assert "[lead] peer docs ended: its parent has ended; it cost 0.25 USD\n" in ran.stderr
    assert "[lead peer docs] by a peer\n" in ran.stdout
    assert "Spent: 0.25 USD" in ran.stdout
    assert containers(processes) == []

    def printed(*words):
        return processes.run("plan", *words).stdout

    assert "docs: coder on run-1, ended (its parent has ended), 0.25 USD" in printed("show")
    report = "- Peer `docs` (`coder`): ended, `its parent has ended`; cost 0.25 USD"
    assert report in printed("report")
    logs = printed("logs", "lead")
    assert "[gateway: wait_peer]" in logs
    assert "by a peer\n" in logs.partition("turn of the peer docs, in session")[2]


def test_the_live_view_has_peers_under_their_step():
    peer = PeerInfo(name="[b]", state="idle", agent="x", session_id="s", runner_id="r", cost=0.5)
    board = StepBoard([StepRow("lead", "running", peers=(peer,)), StepRow("next", "waiting")])
    console = rich.console.Console(file=io.StringIO(), width=80)
    console.print(draw("plan.md", board.counts(), board.pick(5), console.width))
    rows = [" ".join(row.split()) for row in console.file.getvalue().splitlines()[1:4]]
    assert rows == ["lead running", "[b] idle x on r, 0.5", "next waiting"]


@pytest.mark.slow
def test_a_terminal_shows_a_peer_that_works(processes):
    spawn = call("spawn_peer", name="helper", prompt="sleep 600")
    plan = write_step(processes, spawn, call("wait_peer", name="helper", timeout_seconds=6))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERM", "xterm")
        shown = on_a_terminal(processes, "run", plan, "--max-peers", "1")
    assert any(b"helper" in line and b"shell on run-1" in line for line in shown.splitlines())


@pytest.mark.slow
def test_a_question_is_answered_with_no_server_and_the_flags_are_remembered(processes):
    repo, asked = make_repository(processes.cwd), processes.folder / "asked"
    ask = call("ask_person", question="Which colour?", options=["red", "blue"])
    plan = write_plan(repo, f"- Paint\n  $ [ -e wall ] || {{ touch wall; {ask}; }}\n")
    flags = "--agent", "coder", "--allow-questions", "--notify", f"cat >> {asked}"
    run = processes.spawn("run", plan, *flags, *coder(processes))
    assert json.loads(await_text(asked))["kind"] == "step.needs_answer"
    until(lambda: "answer it with: compass-runner plan answer paint TEXT" in run.errors)
    assert "[paint] asks: Which colour? (red / blue)" in run.errors
    run.end(signal.SIGKILL)

    answered = processes.run("plan", "answer", "paint", "-", input="Blue.\n$ echo blue > wall\n")
    assert "This is only recorded" in answered.stdout
    assert "--allow-questions" in processes.run("run", "--continue", plan).stderr
    assert git(repo, "show", "compass/plan:wall") == "blue\n"
    assert "Answered by the account `default`" in processes.run("plan", "report").stdout


def test_a_depth_needs_peers(processes):
    refused = processes.run("run", "-p", "true", "--peer-depth", "2", code=2)
    assert "add --max-peers N" in refused.stderr


def stuck_peer(processes, stage):
    """The lines of a parent whose peer hangs at this stage, the runner's flags, and a pid file."""
    pid, never = processes.folder / "pid", wait_for(processes.folder / "never")
    hang = f"echo $$ > {pid}; {never}"
    setup = f"case $COMPASS_CONTAINER in peer-*) {hang}; esac" if stage == "set-up" else "true"
    return (call("spawn_peer", name="a", prompt=hang), never), ("--setup", setup), pid


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["set-up", "turn"])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_peer_is_left_after_run_is_ended(processes, how, stage):
    lines, flags, pid_file = stuck_peer(processes, stage)
    run = processes.spawn("run", write_step(processes, *lines), "--max-peers", "1", *flags)
    pid = int(await_text(pid_file))
    run.end(how)
    if how == signal.SIGKILL:
        processes.run("run", "--agent", "shell", "-p", "true")
    assert (is_running(pid), containers(processes)) == (False, [])


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["set-up", "turn"])
@pytest.mark.parametrize("victim", ["runner", "server"])
def test_no_peer_is_left_after_a_kill_in_a_fleet(processes, victim, stage):
    lines, flags, pid_file = stuck_peer(processes, stage)
    server = processes.serve("--lost-after", "5")
    token = processes.run("token", "create", "--runner", "away").stdout.strip()
    runners = [
        processes.connect("--max-sessions", "1"),
        processes.connect(*flags, env={"COMPASS_TOKEN": token}),
    ]
    until(lambda: all("enrolled" in each.errors for each in runners))

    async def begin(client):
        await client.provision("box", runner="local")
        session = await client.start("box", max_peers=1)
        await client.prompt(session, "; ".join(lines))
        return session

    session, pid = processes.ask(begin), int(await_text(pid_file))
    if victim == "runner":
        runners[0].end(signal.SIGKILL)
    else:
        server.end(signal.SIGKILL)
        processes.serve(listen=server.url.removeprefix("ws://"))
        processes.run("stop", session)
    until(lambda: not (is_running(pid) or containers(processes)))
    if victim == "runner":  # This ends the parent's own process.
        restarted = processes.connect()
        until(lambda: "enrolled" in restarted.errors)
