"""Approving, rejecting, revising and redoing steps."""

import pytest

from compass_runner.plans.api import PlanApi
from compass_runner.plans.stages import Wait
from compass_runner.plans.transactions import stopping
from compass_runner.plans.work import Ending
from compass_runner.protocol import overview
from compass_runner.protocol import plans as asks
from compass_runner.protocol.errors import CompassError
from compass_runner.store import claims, steps
from compass_runner.store.tokens import Identity

from .support import ME, settled

REVIEWER = Identity(account="reviewer")
GATED = "1. a\n2. b\n   approve: start\n3. c\n"
CHAIN = "1. a\n2. b\n3. c\n"


async def decisions(world, plan):
    events = (await world.ask(asks.ReadEvents(plan))).events
    return [(e.kind, e.step, e.message, e.by) for e in events if e.by and e.step]


async def test_a_gated_step_starts_only_once_it_is_approved(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(GATED)
        with pytest.raises(CompassError, match="still waits for other steps"):
            await world.ask(asks.ApproveStep(plan, "b"))
        await world.end("a")
        assert (world.live, await world.waits(plan)) == ([], {"b": "approval"})
        assert [step for step, _ in await world.events(plan, "step.needs_approval")] == ["b"]
        await world.ask(asks.ApproveStep(plan, "b"), REVIEWER)
        assert world.live == ["b"]
        assert await decisions(world, plan) == [("step.approved", "b", "to start", "reviewer")]
        with pytest.raises(CompassError, match="does not ask for approval"):
            await world.ask(asks.ApproveStep(plan, "b"))


@pytest.mark.parametrize("gate", ["start", "land"])
async def test_a_rejected_step_fails_with_no_retry(world, autojump_clock, gate):
    async with world.supervisor():
        plan = await world.submit(f"1. a\n   approve: {gate}\n   retries: 2\n2. b\n")
        if gate == "land":
            await world.end("a", Wait.APPROVAL)
        await world.ask(asks.RejectStep(plan, "a", "not today"), REVIEWER)
        assert await world.steps(plan) == {"a": "failed", "b": "skipped"}
        message = (await world.step(plan, "a")).result.message
        assert (await world.state(plan), message) == (
            "failed",
            "it was rejected by reviewer: not today",
        )


@pytest.mark.parametrize(
    ("edited", "runs"), [(GATED, ["b"]), (GATED.replace("start\n", "start\n   Also…\n"), [])]
)
async def test_an_approval_outlasts_a_restart_but_not_an_edit(world, autojump_clock, edited, runs):
    async with world.supervisor():
        plan = await world.submit(GATED)
        await world.end("a")
    await world.store.write(stopping.interrupt_all, "")
    await world.ask(asks.ApproveStep(plan, "b"))
    async with world.supervisor():
        await world.submit(edited, continued=True)
        assert world.live == runs


async def test_a_gated_step_that_failed_asks_again_when_it_is_continued(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n  approve: start\n")
        await world.ask(asks.ApproveStep(plan, "a"))
        await world.end("a", Ending.FAILED)
        await world.submit("- a\n  approve: start\n", continued=True)
        assert (world.live, await world.waits(plan)) == ([], {"a": "approval"})


async def test_work_that_is_repaired_after_its_approval_needs_another(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n  approve: land\n  retries: 1\n")
        await world.end("a", Wait.APPROVAL)
        await world.ask(asks.ApproveStep(plan, "a"))
        assert world.agent("a").claim.stage.approved
        await world.end("a", Wait.SLOT, message="it conflicts")
        claim = world.agent("a").claim
        assert (claim.stage.approved, claim.failures) == (False, 1)


async def test_a_revision_holds_back_what_has_not_begun_and_keeps_the_totals(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(CHAIN)
        await world.end("a", commit="1" * 40, usage={"cost": 1})
        first = world.agent("a").claim
        sent = await world.ask(asks.ReviseStep(plan, "a", "shorter"))
        assert (sent.steps, sent.running) == (("a",), True)
        assert "artifacts: b;" in sent.warnings[0]
        second = world.agent("a").claim
        assert second.key != first.key and second.stage.feedback == ("shorter",)
        await world.end("b")
        assert world.live == ["a"]
        await world.end("a", commit="2" * 40, usage={"cost": 2})
        assert world.live == ["c"]
        result = (await world.step(plan, "a")).result
        assert (result.earlier, result.usage) == ((asks.Landing("1" * 40),), {"cost": 3})


@pytest.mark.parametrize(("dependents", "runs"), [(False, "b"), (True, "bc")])
async def test_a_redo_takes_up_a_plan_that_has_ended(world, autojump_clock, dependents, runs):
    async with world.supervisor():
        plan = await world.submit(CHAIN)
        for name in "abc":
            await world.end(name)
        assert (await world.ask(asks.RedoStep(plan, "b", dependents))).steps == tuple(runs)
        for name in runs:
            assert world.live == [name]
            await world.end(name)
        assert await world.state(plan) == "done"


async def test_redoing_a_failed_step_frees_those_that_it_had_skipped(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(CHAIN)
        await world.end("a", Ending.FAILED)
        before = await world.rows()
        with pytest.raises(CompassError, match="depends on a step that has not been done"):
            await world.ask(asks.RedoStep(plan, "b"))
        assert await world.rows() == before
        await world.ask(asks.RedoStep(plan, "a"))
        assert await world.steps(plan) == {"a": "running", "b": "waiting", "c": "waiting"}


async def test_with_no_server_a_revision_is_recorded_for_continue(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n")
        await world.end("a")
        api = PlanApi(world.store, supervised=False)
        assert not (await api.handle(ME, asks.ReviseStep(plan, "a", "shorter"), "id")).running
        await settled()
        assert (await world.state(plan), world.live) == ("paused", [])
        await world.submit("- a\n", continued=True)
        assert world.agent("a").claim.stage.feedback == ("shorter",)


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        (lambda plan: asks.ReviseStep(plan, "c", "x"), "is a command"),
        (lambda plan: asks.ReviseStep(plan, "a", "x"), "steer it with `prompt s-"),
        (lambda plan: asks.RedoStep(plan, "a"), "only a step that has ended"),
        (lambda plan: asks.RedoStep(plan, "t"), "is ticked"),
        (lambda plan: asks.RedoStep(plan, "c", dependents=True), "a must end first"),
        (lambda plan: asks.RejectStep(plan, "nope"), "has no step"),
    ],
)
async def test_a_decision_that_does_not_fit_is_refused(world, autojump_clock, request_, said):
    async with world.supervisor():
        plan = await world.submit("1. [x] t\n2. [ ] c\n   run: true\n3. [ ] a\n")
        await world.end("c")
        with pytest.raises(CompassError, match=said):
            await world.ask(request_(plan))


async def test_a_plans_options_go_only_to_its_owner(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(CHAIN, env={"KEY": "hush"})
        await world.end("a")
        edited, options = "1. new\n" + CHAIN, asks.PlanOptions(agent="a")
        request = asks.ReadContinuation(origins=("plan.md",), markdown=edited, options=options)
        mine, theirs = await world.ask(request), await world.ask(request, REVIEWER)
        assert (mine.plan.plan_id, mine.finished) == (plan, ("a",))
        assert (mine.options.env, theirs.options) == ({"KEY": "hush"}, None)
        assert (await world.ask(asks.ListPlans(mine=True), REVIEWER)).plans == ()


async def test_options_are_given_back_only_to_the_account_that_gave_them(world, autojump_clock):
    async def variables(who):
        found = await world.ask(asks.ReadContinuation(plan_id=plan), who)
        return found.options and found.options.env

    plan = await world.submit("- a\n", env={"KEY": "mine"})
    await world.ask(asks.CancelPlan(plan))
    assert (await variables(ME), await variables(REVIEWER)) == ({"KEY": "mine"}, None)
    options = asks.PlanOptions(agent="x", env={"KEY": "theirs"})
    given = {"markdown": "- a\n", "options": options, "continued": True, "plan_id": plan}
    await world.ask(asks.SubmitPlan(name="p", **given), REVIEWER)
    assert (await variables(ME), await variables(REVIEWER)) == (None, {"KEY": "theirs"})


@pytest.mark.parametrize(
    "request_", [lambda plan: asks.ReviseStep(plan, "a", "x"), lambda p: asks.RedoStep(p, "a")]
)
@pytest.mark.parametrize("has_begun", [False, True])
async def test_an_approval_to_start_does_not_outlast_the_work_that_it_was_given_for(
    world, autojump_clock, request_, has_begun
):
    text = "- a\n- b\n  after: a\n  approve: start\n  lock: db\n  retries: 1\n- c\n  lock: db\n"
    async with world.supervisor():
        plan = await world.submit(text)
        await world.end("a")
        await world.ask(asks.ApproveStep(plan, "b"))
        if has_begun:
            await world.end("c")
        await world.ask(request_(plan))
        await world.end("a")
        await world.end(*(("b", Ending.FAILED) if has_begun else ("c",)))
        assert (world.live, await world.waits(plan)) == ([], {"b": "approval"})


async def test_an_approval_to_start_does_not_cover_a_step_that_is_put_before_it(
    world, autojump_clock
):
    async with world.supervisor():
        plan = await world.submit("- b\n  approve: start\n  after: a\n- a\n")
        await world.end("a")
    await world.store.write(stopping.interrupt_all, "")
    await world.ask(asks.ApproveStep(plan, "b"))
    async with world.supervisor():
        await world.submit(
            "- b\n  approve: start\n  after: a\n- a\n  after: n\n- n\n", continued=True
        )
        await world.end("n")
        assert (world.live, await world.waits(plan)) == ([], {"b": "approval"})


@pytest.mark.parametrize("gate", ["start", "land"])
async def test_an_approval_that_nothing_has_acted_on_can_be_taken_back(world, autojump_clock, gate):
    async with world.supervisor():
        plan = await world.submit(f"- a\n  approve: {gate}\n")
        if gate == "land":
            await world.end("a", Wait.APPROVAL)
    await world.ask(asks.ApproveStep(plan, "a"))
    await world.ask(asks.RejectStep(plan, "a"))
    async with world.supervisor():
        await settled()
        assert (world.live, await world.steps(plan)) == ([], {"a": "failed"})


async def test_feedback_can_be_added_to_a_step_that_has_yet_to_go_on(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n  approve: land\n")
        await world.end("a", Wait.APPROVAL, kept_branch="k")
        await world.ask(asks.CancelPlan(plan))
    for text in ("one", "two"):
        await world.ask(asks.ReviseStep(plan, "a", text))
    async with world.supervisor():
        await settled()
        stage = world.agent("a").claim.stage
        assert (stage.phase, stage.feedback) == ("turn", ("one", "two"))


@pytest.mark.parametrize("change", ["asks", "lands"])
async def test_a_step_that_changes_while_it_is_read_is_described_truly(
    world, autojump_clock, monkeypatch, change
):
    """A step's row and its claim are read by two statements, and here a commit comes between."""
    async with world.supervisor():
        plan = await world.submit("- a\n  approve: land\n")
        if change == "lands":
            await world.end("a", Wait.APPROVAL)
        before = {
            (steps, "page"): await world.store.read(steps.page, plan, 0, 1),
            (claims, "of_plan"): await world.store.read(claims.of_plan, plan),
        }
        if change == "lands":
            await world.ask(asks.ApproveStep(plan, "a"))
        await world.end("a", Wait.APPROVAL if change == "asks" else Ending.DONE)

    for request in (asks.ReadSteps(plan), overview.ReadOverview(plan)):
        with monkeypatch.context() as patch:
            for (module, name), rows in before.items():  # Only the first read is from before.
                patch.setattr(module, name, lambda *_, rows=rows: patch.undo() or rows)
            [step] = (await world.ask(request)).steps
        assert step.waits_for is None or (step.state == "running" and step.result), step


@pytest.mark.parametrize("revises", [True, False])
async def test_finished_dependents_are_named_until_they_are_redone(world, autojump_clock, revises):
    async def noted():
        return [name for name in "abc" if (await world.step(plan, name)).result.notes]

    async with world.supervisor():
        plan = await world.submit(CHAIN)
        for name in "abc":
            await world.end(name)
        sent = await world.ask(
            asks.ReviseStep(plan, "a", "shorter") if revises else asks.RedoStep(plan, "a")
        )
        [warning] = sent.warnings
        assert warning.endswith(
            f": b, c; to run them again once they have ended,"
            f" use `plan redo b --dependents --plan {plan}`"
        )
        assert await world.events(plan, "plan.notice") == [("a", warning)]
        await world.end("a")
        await world.submit(CHAIN, continued=True)
        assert await noted() == ["b", "c"]
        assert (await world.ask(asks.RedoStep(plan, "b", dependents=True))).warnings == ()
        assert await noted() == []
