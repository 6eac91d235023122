"""`claim-once`: a supervisor or a runner goes away under a step, and another takes its place."""

import time
from functools import partial

import pytest
import trio

from compass_runner.plans import evidence, retrying
from compass_runner.protocol.errors import Code, CompassError

from ..engines import repos
from ..engines.repos import BRANCH, sh
from ..waiting import eventually
from .parts import open_parts
from .stack import Actor, clone_of, hold_transcripts, landed, until

repo = repos.repo


@pytest.fixture
async def parts(tmp_path, monkeypatch, either_runner):
    monkeypatch.setattr(retrying, "RETRY_DELAY", 0.01)
    async with open_parts(tmp_path) as parts:
        yield parts


def counted(folder, turn="true", check="true"):
    return f"""
- Go
  run: `echo >> {folder}/turns; echo more >> src/a; {turn}`
  check: `echo >> {folder}/checks; {check}`
"""


def assert_once(folder, repo, step):
    assert (step.state, step.attempts) == ("done", 1)
    assert (folder / "turns").read_text() == "\n"
    assert landed(repo) == ["Go"]
    assert step.result.commit == sh(repo, f"git rev-parse {BRANCH}")
    assert sh(repo, "git branch --format='%(refname:short)'").split() == [BRANCH, "main"]


@pytest.mark.parametrize(
    ("either_runner", "command"),
    [
        *(("begin", each) for each in ("reserve_branch", "begin", "merge", "land", "remove")),
        *(("three_commands", each) for each in ("provision", "start", "prompt", "merge")),
    ],
    indirect=["either_runner"],
)
@pytest.mark.slow
async def test_claim_once_a_supervisor_stops_just_after_a_command(
    parts, tmp_path, repo, command, either_runner
):
    async with parts.booted(), parts.linked():
        reached, go = parts.hold_reply(command)
        async with parts.supervising():
            await parts.submit(counted(tmp_path), clone_of(repo))
            await reached.wait()
        go.set()
        async with parts.supervising():
            [step] = await parts.finish()
    assert_once(tmp_path, repo, step)
    assert (tmp_path / "checks").read_text() == "\n"


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["turn", "check"])
async def test_claim_once_a_supervisor_stops_in_the_middle(parts, tmp_path, repo, phase):
    async with parts.booted(), parts.linked():
        async with parts.supervising():
            await parts.submit(counted(tmp_path, **{phase: until(tmp_path / "go")}), clone_of(repo))
            await parts.event("step.working")
            await eventually((tmp_path / f"{phase}s").exists)
        async with parts.supervising():
            await eventually(partial(has_reattached, parts))
            (tmp_path / "go").touch()
            [step] = await parts.finish()
    assert_once(tmp_path, repo, step)


async def has_reattached(parts):
    return len(await parts.event("step.working")) == 2


async def test_claim_once_a_finished_turn_is_not_run_again_by_a_new_runner(parts, tmp_path):
    async with parts.booted(), parts.linked(), parts.supervising():
        reached, _ = parts.hold_reply("remove")
        await parts.submit("- Go\n  run: `echo >> turns`")
        await reached.wait()
    async with parts.booted(), parts.linked(), parts.supervising():
        [step] = await parts.finish()
    assert (step.state, step.attempts, (tmp_path / "turns").read_text()) == ("done", 1, "\n")


@pytest.mark.parametrize("drained", [False, True])
async def test_a_runner_restarted_in_a_turn_costs_no_retry(parts, tmp_path, drained):
    async with parts.supervising():
        async with parts.booted(), parts.linked():
            await parts.submit("- Go\n  run: `test -e begun || { touch begun; sleep 99; }`")
            await eventually((tmp_path / "begun").exists)
            if drained:
                await parts.runner.drain(0)
        async with parts.booted(), parts.linked():
            [step] = await parts.finish()
    assert (step.state, step.attempts) == ("done", 2)


@pytest.mark.slow
async def test_a_runner_restarted_in_a_check_repeats_only_the_check(parts, tmp_path, repo):
    async with parts.supervising():
        async with parts.booted(), parts.linked():
            await parts.submit(counted(tmp_path, check=until(tmp_path / "go")), clone_of(repo))
            await parts.event("step.checking")
        (tmp_path / "go").touch()
        async with parts.booted(), parts.linked():
            [step] = await parts.finish()
    assert_once(tmp_path, repo, step)


@pytest.mark.parametrize("command", ["keep", "remove"])
@pytest.mark.slow
async def test_a_restart_while_a_step_is_cleaned_up_leaves_no_container(parts, repo, command):
    call, failed = parts.server.runners.call, []

    async def once_unavailable(runner_id, body, request_id=None):
        if body.kind == command and not failed:
            failed.append(body)
            raise CompassError(Code.UNAVAILABLE, "runner local restarted; try again")
        return await call(runner_id, body, request_id)

    parts.server.runners.call = once_unavailable
    async with parts.booted(), parts.linked(), parts.supervising():
        [step] = await parts.run("- Go\n  run: `touch half; false`", clone_of(repo))
    assert failed
    assert "half" in repos.files(repo, step.result.kept_branch)


@pytest.mark.slow
async def test_an_agent_is_not_silent_while_its_runner_is_away(parts, monkeypatch):
    go, looks, read_progress = trio.Event(), [], evidence.read_progress

    def timed(*args):
        looks.append(time.monotonic())
        return read_progress(*args)

    async def act(say, workspace):
        while not go.is_set():
            say("Still here")
            await trio.sleep(0.05)

    monkeypatch.setattr(evidence, "read_progress", timed)
    async with parts.booted(Actor(act)), parts.supervising():
        async with parts.linked():
            await parts.submit("- Think", agent="actor", stall_timeout=0.8)
            await parts.event("step.working")
        away = time.monotonic()
        await eventually(lambda: looks and looks[-1] > away + 1.3, 5)
        go.set()
        async with parts.linked():
            [step] = await parts.finish()
    assert step.state == "done"


async def test_claim_once_a_turn_known_only_to_a_dead_runners_spool(parts, tmp_path, monkeypatch):
    heard = hold_transcripts(monkeypatch)
    parts.hold_reply("prompt")
    async with parts.booted(), parts.linked(), parts.supervising():
        await parts.submit("- Go\n  run: `echo >> turns`")
        await eventually(lambda: parts.runner.statistics().unsent_entries >= 3)
    async with parts.booted(), parts.linked(), parts.supervising():
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert parts.runner.statistics().live_sessions == 0
        heard.set()
        [step] = await parts.finish()
    assert (step.state, step.attempts, (tmp_path / "turns").read_text()) == ("done", 1, "\n")
