"""When a step's next attempt gets the work of its last one, and when that spares it a turn."""

import pytest

from compass_runner.plans.stages import Wait
from compass_runner.plans.transactions import stopping
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from .stack import landed, open_stack
from .test_repair import scripted, submit, waiting_for

repo = repos.repo
PLAN = "Use one library.\n\n- a\n  check: `false`\n"
NEW_CHECK = PLAN.replace("false", "true")


async def fail_its_check(world):
    plan = await world.submit(PLAN)
    await world.end("a", Ending.FAILED, check_failed=True, kept_branch="k")
    return plan


@pytest.mark.parametrize(
    ("edited", "phase"), [(NEW_CHECK, "restore"), (NEW_CHECK.replace("one", "another"), "turn")]
)
async def test_a_change_to_the_plans_notes_needs_a_turn(world, autojump_clock, edited, phase):
    async with world.supervisor():
        await fail_its_check(world)
        await world.submit(edited, continued=True)
        stage = world.agent("a").claim.stage
        assert (stage.phase, stage.kept_branch) == (phase, "k")


async def test_a_new_check_does_not_stand_in_for_a_turn_that_was_cut_short(world, autojump_clock):
    async with world.supervisor():
        await fail_its_check(world)
        await world.submit(PLAN, continued=True)
        await world.end("a", Ending.BLOCKED, kept_branch="half-done")
        await world.submit(NEW_CHECK, continued=True)
        assert world.agent("a").claim.stage.phase == "turn"


async def test_a_new_check_alone_keeps_an_interrupted_attempt(world, autojump_clock):
    text = "- a\n  approve: land\n  check: `true`\n"
    async with world.supervisor():
        plan = await world.submit(text)
        await world.end("a", Wait.APPROVAL)
    await world.store.write(stopping.interrupt_all, "")
    async with world.supervisor():
        await world.submit(text.replace("true", "make"), continued=True)
        await world.ask(asks.ApproveStep(plan, "a"))
        first, last = world.claims[0], world.claims[-1]
        assert (last.token, last.stage.phase, last.step.check) == (first.token, "check", "make")


@pytest.mark.slow
async def test_feedback_gets_its_turn_though_the_check_has_changed_too(tmp_path, repo):
    actor = scripted("echo one > f", "echo two >> f")
    async with open_stack(tmp_path, actor) as stack:
        await submit(stack, repo, PLAN)
        await stack.finish()
        await stack.client.revise_step(stack.id, "a", "add two")
        await submit(stack, repo, NEW_CHECK, continued=True)
        await stack.finish()
    assert sh(repo, f"git show {BRANCH}:f") == "one\ntwo" and "add two" in actor.prompts[1]


async def test_a_redo_begins_without_the_kept_work(tmp_path, repo):
    plan = "- a\n  check: `test -e good`\n"
    async with open_stack(tmp_path, scripted("touch bad", "touch good")) as stack:
        await submit(stack, repo, plan)
        [failed] = await stack.finish()
        await stack.client.redo_step(stack.id, "a")
        await submit(stack, repo, plan, continued=True)
        await stack.finish()
    assert {"good", "bad"} & {*files(repo)} == {"good"}
    assert "bad" in files(repo, failed.result.kept_branch)


@pytest.mark.slow
@pytest.mark.parametrize("decision", ["approve", "revise", "reject"])
async def test_a_commit_added_to_work_that_waits_is_part_of_it(tmp_path, repo, decision):
    plan = f"- a\n  approve: land\n  check: `ls >> {tmp_path}/checked`\n"
    async with open_stack(tmp_path, scripted("touch f", "test -e fix")) as stack:
        await submit(stack, repo, plan)
        shown = (await waiting_for(stack, "approval")).result.kept_branch
        sh(repo, f"git switch -q {shown}; touch fix; git add fix; git commit -qm Fix; git switch -")
        if decision == "reject":
            await stack.client.reject_step(stack.id, "a")
            [step] = await stack.finish()
            assert step.result.kept_branch == shown
            return
        if decision == "approve":
            await stack.client.approve_step(stack.id, "a")
        else:
            await stack.client.revise_step(stack.id, "a", "look again")
        again = await waiting_for(stack, "approval")
        assert (landed(repo), again.result.diffstat.files) == ([], 2)
        assert "fix" in (tmp_path / "checked").read_text().split()
        await stack.client.approve_step(stack.id, "a")
        await stack.finish()
    assert {"f", "fix"} <= {*files(repo)} and landed(repo) == ["a"]


async def test_outside_git_an_approval_to_land_says_what_it_cannot_hold_back(world, autojump_clock):
    plan = await world.submit("- a\n  approve: land\n- b\n")
    [(step, notice)] = await world.events(plan, "plan.notice")
    assert step == "a" and "holds back only the steps" in notice
