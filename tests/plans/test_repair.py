"""Further turns for one step, with real processes and git: waits, repairs and people's words."""

import pytest
import trio

from compass_runner.agents.interface import Outcome
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.plans import PlanOptions

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from ..waiting import eventually
from .stack import IN_PLACE, Actor, clone_of, landed, open_stack, until

repo = repos.repo
REFUSED = Outcome("error", None, "429", {"cause": "quota", "retry_after": 0, "usage": {"cost": 1}})


def scripted(*turns):
    """An agent whose turns are shell scripts, each perhaps with an outcome."""
    left = list(turns)

    async def act(say, workspace):
        script, outcome = turn if isinstance(turn := left.pop(0), tuple) else (turn, None)
        await trio.run_process(["sh", "-ec", script], cwd=workspace)
        say(f"{len(left)} left")
        return outcome or Outcome(extra={"usage": {"cost": 1}, "currency": "EUR"})

    return Actor(act)


def kept_branches(repo):
    return sh(repo, "git branch --list 'compass-kept/*' --format='%(refname:short)'").split()


async def waiting_for(stack, what):
    async def find():
        return [each for each in await stack.client.plan_steps(stack.id) if each.waits_for == what]

    return (await eventually(find))[0]


async def submit(stack, repo, markdown, *, continued=False, **options):
    options = PlanOptions(agent="actor", workspace=clone_of(repo) if repo else IN_PLACE, **options)
    given = {"markdown": markdown, "options": options, "continued": continued}
    stack.id = (await stack.client.submit_plan("p", origin="p", **given)).plan_id


@pytest.mark.slow
async def test_a_refused_turn_goes_on_in_the_same_conversation_and_workspace(tmp_path, repo):
    actor = scripted(("echo one > f", REFUSED), "echo two >> f")
    async with open_stack(tmp_path, actor) as stack:
        [step] = await stack.run("- Write it", clone_of(repo), agent="actor")
    assert sh(repo, f"git show {BRANCH}:f") == "one\ntwo"
    assert (step.attempts, step.result.usage, stack.plan.spent) == (1, {"cost": 2}, 2)
    assert len({each.session_id for each in stack.events if each.kind == "step.working"}) == 1
    assert "Write it" in actor.prompts[1] and "go on from there" in actor.prompts[1]


async def test_a_failed_check_goes_back_to_the_session_with_its_work_in_place(tmp_path, repo):
    actor = scripted("echo one > f", "test ! -e litter; echo two >> f")
    check = "touch litter; grep -q two f || { echo it lacks two; exit 1; }"
    async with open_stack(tmp_path, actor) as stack:
        plan = f"- Write it\n  check: `{check}`\n  retries: 1"
        [step] = await stack.run(plan, clone_of(repo), agent="actor")
    assert (sh(repo, f"git show {BRANCH}:f"), landed(repo)) == ("one\ntwo", ["Write it"])
    assert "it lacks two\n" in actor.prompts[1] and "are in your workspace" in actor.prompts[1]
    assert (step.attempts, step.result.diffstat.insertions, kept_branches(repo)) == (2, 2, [])
    assert (step.result.final_message, stack.plan.currency) == ("0 left", "EUR")


@pytest.mark.parametrize(("repair", "state"), [("echo both > f", "done"), ("true", "failed")])
async def test_a_conflict_goes_back_to_the_session_and_markers_never_land(
    tmp_path, repo, repair, state
):
    go = tmp_path / "go"
    actor = scripted(
        f"touch {tmp_path}/begun; {until(go)}; echo mine > f", f"grep '<<<' f; {repair}"
    )
    plan = (
        f"- Write it\n  retries: 1\n- Other\n  run: `{until(tmp_path / 'begun')}; echo theirs > f`"
    )
    async with open_stack(tmp_path, actor) as stack:
        await submit(stack, repo, plan)
        await stack.event("step.done", "other")
        go.touch()
        step, _ = await stack.finish()
    assert "Resolve the conflicts" in actor.prompts[1] and "\n- f" in actor.prompts[1]
    assert step.state == state
    assert sh(repo, f"git show {BRANCH}:f") == ("both" if state == "done" else "theirs")


async def test_work_lands_as_it_was_approved_after_feedback(tmp_path, repo):
    actor = scripted("echo one > f", "echo two >> f")
    plan = f"- Write it\n  id: a\n  approve: land\n  check: `echo >> {tmp_path}/checks`"
    async with open_stack(tmp_path, actor) as stack:
        await submit(stack, repo, plan)
        step = await waiting_for(stack, "approval")
        assert (sh(repo, f"git show {step.result.kept_branch}:f"), landed(repo)) == ("one", [])
        assert stack.runner.statistics().live_sessions == 0
        with pytest.raises(CompassError, match="plan revise"):
            await stack.client.prompt(step.session_id, "change it unseen")
        await stack.client.revise_step(stack.id, "a", "add two")
        step = await waiting_for(stack, "approval")
        assert sh(repo, f"git show {step.result.kept_branch}:f") == "one\ntwo"
        await stack.client.approve_step(stack.id, "a")
        [done] = await stack.finish()
    assert "add two" in actor.prompts[1]
    assert (sh(repo, f"git show {BRANCH}:f"), done.result.usage) == ("one\ntwo", {"cost": 2})
    assert (done.result.final_message, done.result.diffstat) == ("0 left", step.result.diffstat)
    assert (tmp_path / "checks").read_text() == "\n\n"
    assert kept_branches(repo) == []


async def test_rejected_work_is_kept_and_does_not_land(tmp_path, repo):
    async with open_stack(tmp_path) as stack:
        await submit(
            stack, repo, "- Make\n  id: a\n  approve: land\n  run: `touch f`", max_parallel=1
        )
        await waiting_for(stack, "approval")
        await stack.client.reject_step(stack.id, "a")
        [step] = await stack.finish()
    assert (step.state, landed(repo)) == ("failed", [])
    assert kept_branches(repo) == [step.result.kept_branch]


async def test_a_revision_resumes_the_conversation_and_lands_as_a_new_commit(tmp_path, repo):
    actor = scripted("echo one > f", "echo two >> f")
    plan = "- Write it\n  id: a\n  check: `grep one f`"
    async with open_stack(tmp_path, actor) as stack:
        await submit(stack, repo, plan)
        [first] = await stack.finish()
        assert not (await stack.client.revise_step(stack.id, "a", "add two")).running
        await submit(stack, repo, plan, continued=True)
        [second] = await stack.finish()
    assert landed(repo) == ["Write it", "Revise: Write it"]
    assert (second.session_id, second.result.checked) == (first.session_id, True)
    assert [each.commit for each in second.result.earlier] == [first.result.commit]


async def test_continuing_offers_an_agent_its_kept_work(tmp_path, repo):
    actor = scripted("echo one > f", "echo two >> f")
    plan = "- Write it\n  check: `grep two f`"
    async with open_stack(tmp_path, actor) as stack:
        await submit(stack, repo, plan)
        await stack.finish()
        await submit(stack, repo, plan, continued=True)
        await stack.finish()
    assert sh(repo, f"git show {BRANCH}:f") == "one\ntwo"
    assert "its check failed" in actor.prompts[1] and "are in your workspace" in actor.prompts[1]
    assert kept_branches(repo) == []


@pytest.mark.slow
@pytest.mark.parametrize("change", ["check", "text too", "branch deleted", "in place"])
async def test_continuing_runs_only_the_check_if_only_that_has_changed(tmp_path, repo, change):
    plan = (
        f"- Make\n  id: a\n  run: `echo >> {tmp_path}/runs; touch f; echo made`\n  check: `CHECK`"
    )
    where = None if change == "in place" else repo
    async with open_stack(tmp_path) as stack:
        await submit(stack, where, plan.replace("CHECK", "echo no; false"))
        [failed] = await stack.finish()
        if change == "branch deleted":
            sh(repo, f"git branch -D {failed.result.kept_branch}")
        edited = plan.replace("Make", "Make it") if change == "text too" else plan
        await submit(stack, where, edited.replace("CHECK", "test -e f"), continued=True)
        [step] = await stack.finish()
    assert (step.state, step.result.output) == ("done", "made\n")
    assert len((tmp_path / "runs").read_text()) == (1 if change in ("check", "in place") else 2)
    assert where is None or "f" in files(repo)


@pytest.mark.slow
@pytest.mark.usefixtures("either_runner")
@pytest.mark.parametrize(("end", "state"), [("true", "done"), ("false", "failed")])
async def test_a_step_waits_for_a_turn_that_steers_it(tmp_path, repo, end, state):
    async with open_stack(tmp_path) as stack:
        await submit(stack, repo, f"- Make\n  run: `{until(tmp_path / 'go')}`")
        [working] = await stack.event("step.working")
        steering = f"touch half; {until(tmp_path / 'on')}; touch whole; {end}"
        turn = await stack.client.prompt(working.session_id, steering)
        (tmp_path / "go").touch()
        await eventually(lambda: stack._find(lambda each: each.turn_id == turn))
        (tmp_path / "on").touch()
        [step] = await stack.finish()
    assert (step.state, "whole" in files(repo), "half" in files(repo)) == (
        state,
        *[end == "true"] * 2,
    )
    assert [each.by for each in stack.events if each.kind == "step.steered"] == ["default"]


async def test_a_turn_that_steers_is_run_whole_even_if_the_turn_before_it_fails(tmp_path, repo):
    async with open_stack(tmp_path) as stack:
        await submit(stack, repo, f"- Make\n  run: `{until(tmp_path / 'go')}; exit 3`")
        [working] = await stack.event("step.working")
        turn = await stack.client.prompt(
            working.session_id, f"{until(tmp_path / 'on')}; touch whole"
        )
        (tmp_path / "go").touch()
        await eventually(lambda: stack._find(lambda each: each.turn_id == turn))
        (tmp_path / "on").touch()
        [step] = await stack.finish()
    assert (step.state, step.result.message, landed(repo)) == ("failed", "exit code 3", [])
    assert "whole" in files(repo, step.result.kept_branch)


async def test_a_turn_with_no_message_no_tool_call_and_no_change_is_not_done(tmp_path, repo):
    async def act(say, workspace):
        if "Write" in actor.prompts[-1]:
            (workspace / "f").touch()

    async with open_stack(tmp_path, actor := Actor(act)) as stack:
        plan = "- Think\n- Write"
        empty, quiet = await stack.run(plan, clone_of(repo), agent="actor", max_parallel=1)
    assert (empty.state, quiet.state) == ("failed", "done")
    assert "no message, no tool call and no change" in empty.result.message


@pytest.mark.slow
async def test_a_running_tool_call_is_no_stall(tmp_path):
    async def act(say, workspace):
        if "tool" in actor.prompts[-1]:
            actor.recorder.record("tool_call", id="1", status="pending")
            actor.recorder.record("tool_call", id="2", status="completed")
        await go.wait()

    go = trio.Event()
    async with open_stack(tmp_path, actor := Actor(act)) as stack:
        await stack.submit(
            "- Use a tool\n- run: true\n  id: a\n- Think\n  after: a",
            agent="actor",
            stall_timeout=1,
        )
        await stack.event("step.failed", "think")
        go.set()
        steps = await stack.finish()
    assert [each.state for each in steps] == ["done", "done", "failed"]


@pytest.mark.slow
async def test_a_running_turn_is_stopped_once_its_cost_passes_the_cap(tmp_path, repo):
    async def act(say, workspace):
        (workspace / "f").touch()
        actor.recorder.record("usage", turn_id=actor.turn.id, turn_cost=5)
        await trio.sleep_forever()

    actor = Actor(act)
    async with open_stack(tmp_path, actor) as stack:
        steps = await stack.run("- One\n- Two", clone_of(repo), agent="actor", spend_cap=1)
    assert (stack.plan.state, stack.plan.spent, len(actor.prompts)) == ("paused", 5, 1)
    assert "--spend-cap" in stack.plan.reason and steps[0].result.kept_branch
