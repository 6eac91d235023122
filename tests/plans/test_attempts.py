"""`verified-done` outside git: what ends an attempt, and what is stored of it."""

from contextlib import asynccontextmanager

import pytest
import trio

from compass_runner.agents.interface import Outcome
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.workspaces import Workspace

from ..waiting import eventually
from .stack import Actor, hold_transcripts, open_stack

pytestmark = pytest.mark.usefixtures("either_runner")


async def says_done(say, workspace):
    say("Done!")


async def goes_silent(say, workspace):
    say("Let me think")
    await trio.sleep_forever()


async def test_verified_done_an_agent_that_says_done_and_did_nothing_fails(tmp_path):
    async with open_stack(tmp_path, Actor(says_done)) as stack:
        checked, unchecked = await stack.run(
            "- Make it\n  check: `test -e made`\n- Think", agent="actor"
        )
    assert (checked.state, checked.result.message) == ("failed", "its check failed (exit code 1)")
    assert (unchecked.state, unchecked.result.checked) == ("done", False)


async def test_verified_done_a_turn_that_ended_badly_fails_though_its_check_would_pass(tmp_path):
    async with open_stack(tmp_path) as stack:
        [step] = await stack.run("- Go\n  run: `echo oh; (exit 3); echo on`\n  check: `true`")
    assert (step.state, step.result.message) == ("failed", "exit code 3")
    assert step.result.output == "oh\n"


async def test_a_retry_is_told_what_the_check_wrote_and_usage_adds_up(tmp_path):
    async def act(say, workspace):
        if len(actor.prompts) == 2:
            (workspace / "made").touch()
        return Outcome(extra={"usage": {"cost": 0.25, "bad": "x"}, "denied": ["rm -r"]})

    actor = Actor(act)
    check = r"test -e made || { printf 'lack%s\0!' ing; exit 1; }"
    async with open_stack(tmp_path, actor) as stack:
        [step] = await stack.run(f"- Make it\n  check: `{check}`\n  retries: 1", agent="actor")
    assert (step.state, step.attempts, step.result.checked) == ("done", 2, True)
    assert ["lacking" in each for each in actor.prompts] == [False, True]
    assert "\0" not in actor.prompts[1]  # No argument of a process can hold one.
    assert (step.result.usage, step.result.denied) == ({"cost": 0.5}, ("rm -r",))
    assert stack.plan.spent == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["auth", "billing", "quota", "outage"])
async def test_a_refusal_by_the_provider_pauses_the_plan(tmp_path, cause):
    async def act(say, workspace):
        return Outcome("error", message="refused", extra={"cause": cause})

    async with open_stack(tmp_path, Actor(act)) as stack:
        steps = await stack.run("1. One\n2. Two", agent="actor", wait_for_quota=0)
    assert stack.plan.state == "paused" and "refused" in stack.plan.reason
    assert [each.state for each in steps] == ["ready", "waiting"]


async def test_an_agent_that_cannot_start_pauses_the_plan(tmp_path):
    class LoggedOut:
        @asynccontextmanager
        async def launch(self, context):
            raise CompassError(Code.FAILED_PRECONDITION, "log in")
            yield

    async with open_stack(tmp_path, LoggedOut()) as stack:
        steps = await stack.run("- One\n- Two", Workspace(), agent="actor", max_parallel=1)
    assert stack.plan.state == "paused"
    assert stack.plan.reason == "the agent actor cannot start: log in"
    assert [each.state for each in steps] == ["ready", "ready"]
    assert "step.paused" in [each.kind for each in stack.events]


@pytest.mark.slow
async def test_a_silent_agent_is_stopped_and_a_silent_command_is_not(tmp_path):
    plan = "- Think\n- Wait\n  run: `until [ -e go ]; do sleep 0.02; done`"
    async with open_stack(tmp_path, Actor(goes_silent)) as stack:
        await stack.submit(plan, agent="actor", stall_timeout=0.05)
        await stack.event("step.failed")
        (tmp_path / "go").touch()
        agent, command = await stack.finish()
    assert agent.result.message.startswith("its agent was silent for 0.05 s; ")
    assert "--stall-timeout" in agent.result.message
    assert agent.result.output == "Let me think"
    assert command.state == "done"


@pytest.mark.parametrize("fields", ["run: `sleep 99`", "run: `true`\n  check: `sleep 99`"])
@pytest.mark.slow
async def test_a_step_is_stopped_at_its_timeout(tmp_path, fields):
    async with open_stack(tmp_path) as stack:
        [step] = await stack.run(f"- Hang\n  {fields}\n  timeout: 0.3s")
    assert (step.state, step.result.message) == ("failed", "it ran past its timeout of 0.3 s")


async def test_a_failed_setup_pauses_the_plan_once(tmp_path):
    async with open_stack(tmp_path, setup="echo no compiler; exit 1") as stack:
        steps = await stack.run("- run: `touch ran`\n- run: `touch ran2`", max_parallel=1)
    assert stack.plan.state == "paused" and "no compiler" in stack.plan.reason
    assert [(each.state, each.attempts) for each in steps] == [("ready", 1), ("ready", 0)]
    assert not (tmp_path / "ran").exists()


async def test_failed_work_outside_git_keeps_its_container(tmp_path):
    async with open_stack(tmp_path) as stack:
        [step] = await stack.run("- Go\n  run: `touch half; false`", Workspace())
    [half] = tmp_path.glob("state/**/half")
    assert step.result.kept_container in half.parts


async def test_work_is_kept_though_the_server_had_yet_to_hear_of_its_turn(tmp_path, monkeypatch):
    async with open_stack(tmp_path) as stack:
        heard = hold_transcripts(monkeypatch)
        stack.hold_reply("prompt")
        await stack.submit("- Go\n  run: `touch half; sleep 99`", Workspace())
        await eventually(lambda: list(tmp_path.glob("state/**/half")))
        await stack.client.cancel_plan(stack.id)
        await eventually(lambda: not stack.runner.statistics().live_sessions)
        await trio.testing.wait_all_tasks_blocked(0.1)
        heard.set()
        [step] = await stack.finish()
    assert step.result.kept_container is not None


async def test_a_kill_stops_a_check_whose_session_was_still_on_its_way(
    tmp_path, monkeypatch, either_runner
):
    async with open_stack(tmp_path) as stack:
        method = "begin" if either_runner == "begin" else "start"
        start, asked = getattr(stack.server.runners._sessions, method), []
        go, started = trio.Event(), trio.Event()

        async def slow(*args):
            asked.append(args)
            if len(asked) == 1:
                return await start(*args)
            await go.wait()
            try:
                return await start(*args)
            finally:
                started.set()

        monkeypatch.setattr(stack.server.runners._sessions, method, slow)
        await stack.submit("- Go\n  id: a\n  run: `true`\n  check: `sleep 99`", Workspace())
        await eventually(lambda: len(asked) == 2)
        await stack.client.kill_step(stack.id, "a")
        await trio.testing.wait_all_tasks_blocked(0.1)
        go.set()
        await started.wait()
        [step] = await stack.finish()
    assert step.result.kept_container is not None
