"""The built-in agents use their gateway: they spawn peers, and ask a person."""

import json
import os

import pytest

from ..cli.repos import git, write_plan
from ..cli.support import values_of
from ..processes import PATIENCE, until
from .offline import hold_reader

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# A peer's orders have a lower number, so the parent ignores them though it has their phrases.
TASKS = {
    "Describe the heron": "<<1 write heron.txt grey>> <<1 say The heron is done>>",
    "Describe the egret": "<<1 write egret.txt white>> <<1 say The egret is done>>",
}
LEAD = """\
- Describe two birds

  <<2 run cat {gate}>>
  <<2 mcp spawn_peer name=heron prompt='Describe the heron'>>
  <<2 mcp spawn_peer name=egret prompt='Describe the egret'>>
  <<2 mcp wait_peer name=heron>> <<2 apply heron>>
  <<2 mcp wait_peer name=egret>> <<2 apply egret>>
  <<2 say Both are in>>
"""
ASK = """\
- Choose a bird
  id: bird

  <<1 mcp spawn_peer name=a prompt=true agent=shell>>
  <<1 mcp ask_person question='Which bird?'>>
  <<1 say I have asked>>
"""


def connect(offline, name, *options):
    token = offline.run("token", "create", "--runner", name).stdout.strip()
    runner = offline.connect("--runner-id", name, *options, env={"COMPASS_TOKEN": token})
    until(lambda: "enrolled" in runner.errors)


def submit(offline, text, *options):
    """Return a process that follows the plan, and prints it as JSON at its end."""
    plan = write_plan(offline.cwd, text)
    offline.run("run", plan, "--detach", "--repo", offline.cwd, *offline.choice, *options)
    return offline.spawn("plan", "wait", "--json")


def finish(follower):
    printed, _ = follower.communicate(timeout=3 * PATIENCE)
    assert follower.returncode == 0, follower.errors
    return json.loads(printed)


@pytest.mark.parametrize("offline", ["claude"], indirect=True)
def test_an_agent_lands_the_patches_of_two_peers_on_another_runner(offline, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    offline.react(TASKS)
    offline.serve()
    connect(offline, "one", "--allow-commands", "--max-sessions", "1")
    follower = submit(offline, LEAD.format(gate=gate), "--max-peers", "2")
    with hold_reader(gate):  # The step has taken the only place on `one`.
        connect(offline, "two")
    summary = finish(follower)

    changed = git(offline.cwd, "diff", "--name-only", "main", "compass/plan")
    assert changed.split() == ["egret.txt", "heron.txt"]
    assert git(offline.cwd, "show", "compass/plan:heron.txt") == "grey\n"
    assert git(offline.cwd, "show", "compass/plan:egret.txt") == "white\n"
    assert git(offline.cwd, "rev-list", "--count", "main..compass/plan") == "1\n"
    [request] = offline.requests("Both are in")
    assert "The heron is done" in request
    assert "The egret is done" in request

    [step] = summary["steps"]
    assert [(p["name"], p["agent"], p["runner_id"], p["state"]) for p in step["peers"]] == [
        ("heron", offline.agent, "two", "ended"),
        ("egret", offline.agent, "two", "ended"),
    ]
    if offline.agent in ("claude", "opencode"):  # The others report no cost.
        costs = [each["cost"] for each in (step["result"]["usage"], *step["peers"])]
        assert all(costs)
        assert summary["plan"]["spent"] == pytest.approx(sum(costs))
    folders = offline.state_dir.rglob("containers")
    assert [list(each.iterdir()) for each in folders] == [[], []]


def test_a_confined_agent_asks_a_question_and_has_a_gateway_after_the_answer(offline):
    offline.serve()
    runner = offline.connect()
    until(lambda: "enrolled" in runner.errors)
    follower = submit(offline, ASK, "--max-peers", "1", "--allow-questions")
    until(lambda: "plan answer" in follower.errors or follower.poll() is not None, 2 * PATIENCE)
    assert "Which bird?" in follower.errors
    # No order names this tool, so the agent has shown it to the model.
    assert "despawn_peer" in offline.requests("<<1 mcp")[0]
    assert "nor may your peers" in offline.requests("I have asked")[0]

    offline.run("plan", "answer", "bird", "The heron. <<2 mcp list_peers>> <<2 say Thanks>>")
    [step] = finish(follower)["steps"]
    entries = offline.transcript(step["session_id"])
    calls = [(each["tool"], "error" in each) for each in entries if each["type"] == "gateway_call"]
    assert calls == [("spawn_peer", True), ("ask_person", False), ("list_peers", False)]
    assert values_of(entries, "agent_session", "how") in (["new", "resume"], ["new", "load"])
