"""A plan goes on after it has failed or was interrupted, and perhaps edited."""

import pytest
import trio

from compass_runner.plans.transactions import stopping
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks
from compass_runner.protocol.errors import CompassError

from .support import bullets, settled


async def interrupted(world, text):
    async with world.supervisor():
        plan = await world.submit(text)
    await world.store.write(stopping.interrupt_all, "")
    return plan


@pytest.mark.parametrize(
    ("before", "after", "runs"),
    [
        ("- a\n- z\n", "- z\n- new\n- a\n", ["new", "z"]),
        ("- a\n  id: a\n- z\n", "- reworded\n  id: a\n- z\n", ["z"]),
        ("- a\n- z\n", "- a\n  check: true\n- z\n  retries: 1\n", ["z"]),
        ("- a\n- z\n", "- A!\n- a\n- z\n", ["a", "z"]),  # The new step has taken the made id.
        ("1. a\n2. z\n", "1. new\n2. a\n3. z\n", ["new"]),
        ("- [ ] a\n- [ ] z\n", "- [x] a\n- [x] z\n- [ ] new\n", ["new"]),
        ("- [ ] a\n- [x] b\n- [ ] z\n", "- [ ] a\n- [ ] b\n- [ ] z\n", ["b", "z"]),
    ],
)
async def test_a_finished_step_is_recognized_after_edits(
    world, autojump_clock, before, after, runs
):
    async with world.supervisor():
        plan = await world.submit(before)
        await world.end("a")
        await world.end("z", Ending.FAILED)
        assert await world.submit(after, continued=True) == plan
        assert world.live == runs


async def test_only_a_plan_that_has_stopped_is_continued(world, autojump_clock):
    with pytest.raises(CompassError, match="has not run here"):
        await world.submit("- a\n", continued=True)
    await world.submit("- a\n")
    with pytest.raises(CompassError, match="still running"):
        await world.submit("- a\n", continued=True)


async def test_an_interrupted_step_is_taken_up_unless_it_was_edited(world, autojump_clock):
    await interrupted(world, bullets("ab"))
    for _ in range(2):  # The edit is not forgotten if the next run dies too.
        await world.store.write(stopping.interrupt_all, "")
        await world.submit("- b\n- a\n  And more.\n", continued=True)
    async with world.supervisor():
        await settled()
        assert (sorted(world.begun), world.live) == (["a", "a", "b"], ["a", "b"])


async def test_an_interrupted_step_that_is_ticked_does_not_run(world, autojump_clock):
    plan = await interrupted(world, "1. [ ] a\n2. [ ] b\n")
    async with world.supervisor():
        await world.submit("1. [x] a\n2. [ ] b\n", continued=True)
        assert await world.steps(plan) == {"a": "done", "b": "running"}
        assert world.live == ["b"]


async def test_a_step_put_before_an_interrupted_one_holds_back_the_later_ones(
    world, autojump_clock
):
    await interrupted(world, "1. a\n1. b\n")
    async with world.supervisor():
        await world.submit("1. new\n1. a\n1. b\n", continued=True)
        await world.end("a")
        assert world.live == ["new"]
        await world.end("new")
        assert world.live == ["b"]


async def test_an_interrupted_step_is_skipped_if_a_new_one_before_it_fails(world, autojump_clock):
    plan = await interrupted(world, "1. a\n")
    async with world.supervisor():
        await world.submit("1. new\n1. a\n", continued=True)
        await world.end("new", Ending.FAILED)
        await world.end("a", Ending.INTERRUPTED)
        assert await world.steps(plan) == {"new": "failed", "a": "skipped"}


@pytest.mark.parametrize("kill", [False, True], ids=["cancel", "kill"])
async def test_a_turn_that_a_halt_has_ended_does_not_fail_its_step(world, autojump_clock, kill):
    async with world.supervisor():
        plan = await world.submit("- a\n")
    # The process ends before its worker has stored any verdict.
    await world.ask(asks.KillStep(plan, "a") if kill else asks.CancelPlan(plan))
    await world.end("a", Ending.FAILED)
    for _ in range(2):
        await world.store.write(stopping.interrupt_all, "")
        await world.submit("- a\n", continued=True)
    async with world.supervisor():
        await settled()
        assert (world.begun, await world.steps(plan)) == (["a", "a"], {"a": "running"})


async def test_a_step_that_was_being_cancelled_runs_again(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n")
        world.agent("a").stoppable = stopped = trio.Event()
        await world.ask(asks.CancelPlan(plan))
    await world.store.write(stopping.interrupt_all, "")
    stopped.set()
    async with world.supervisor():
        await world.submit("- a\n", continued=True)
        assert (world.begun, world.live) == (["a", "a"], ["a"])


async def test_a_cycle_through_a_ticked_step_holds_nothing_up(world, autojump_clock):
    async with world.supervisor():
        await world.submit("- [x] a\n  after: b\n- [ ] b\n  after: a\n")
        assert world.live == ["b"]


async def test_of_two_steps_with_one_text_the_one_that_was_deleted_is_told_by_its_neighbours(
    world, autojump_clock
):
    async with world.supervisor():
        await world.submit("1. a\n1. test\n1. b\n1. test\n")
        for step in ("a", "test", "b"):
            await world.end(step)
        await world.end(*world.live, Ending.FAILED)
        await world.submit("1. a\n1. b\n1. test\n", continued=True)
        assert world.live == ["test"]


async def test_a_copy_of_a_finished_step_that_is_added_at_the_end_is_the_new_one(
    world, autojump_clock
):
    async with world.supervisor():
        await world.submit("1. a\n1. test\n")
        await world.end("a")
        await world.end("test")
        await world.submit("1. a\n   retries: 1\n1. test\n1. b\n1. test\n", continued=True)
        assert world.live == ["b"]


async def test_prompts_whose_process_has_ended_are_abandoned(world, autojump_clock):
    request = asks.SubmitPlan(name="p", prompts=("a", "b"), options=asks.PlanOptions(agent="fake"))
    async with world.supervisor(cap=1):
        plan = (await world.ask(request)).plan_id
    await world.store.write(stopping.interrupt_all, "")
    [(found, why)] = (await world.store.read(stopping.to_abandon, "")).items()
    async with world.supervisor():
        await world.store.write(stopping.abandon, found, why)
        await settled()
    assert (await world.state(plan), world.live) == ("interrupted", [])
    assert await world.steps(plan) == {"1": "cancelled", "2": "cancelled"}


async def test_a_finished_task_is_recognized_after_its_tool_renumbers_it(world, autojump_clock):
    async with world.supervisor():
        await world.submit("- [ ] T001 Make it\n- [ ] T002 Test it\n")
        await world.end("T001")
        await world.end("T002", Ending.FAILED)
        edited = "- [ ] T001 Design it\n- [ ] T002 Make it\n- [ ] T003 Test it\n"
        plan = await world.submit(edited, continued=True)
        assert await world.steps(plan) == {"T001": "running", "T002": "done", "T003": "waiting"}


async def test_an_edit_that_changes_the_dialect_needs_the_flag(world, autojump_clock):
    text = "- [ ] T001 Make it\n- [ ] T002 Test it\n"
    async with world.supervisor():
        plan = await world.submit(text)
        await world.end("T001")
        await world.end("T002", Ending.FAILED)
        text += "  retries: 1\n"
        with pytest.raises(CompassError, match="pass --dialect speckit"):
            await world.submit(text, continued=True)
        await world.submit(text, continued=True, dialect="speckit")
        assert (world.live, (await world.info(plan)).dialect) == (["T002"], "speckit")


@pytest.mark.parametrize("check", [None, "old"])
async def test_a_finished_step_is_described_as_it_ran(world, autojump_clock, check):
    async def after_continuing(text, **options):
        await world.submit(text, continued=True, **options)
        step = await world.step(plan, "a")
        return step.check, [f"`plan redo a --plan {plan}`" in each for each in step.result.notes]

    first = bullets("a", check=check) if check else bullets("a")
    async with world.supervisor():
        plan = await world.submit(first)
        await world.end("a", checked=bool(check))
        for _ in range(2):
            assert await after_continuing(bullets("a", check="new")) == (check, [True])
        assert await after_continuing(first, check="default") == (check, [])
        assert await after_continuing("- [x] a\n  check: new\n") == (check, [])
        await after_continuing(bullets("a", check="new"))
        await world.ask(asks.RedoStep(plan, "a"))
        step = await world.step(plan, "a")
        assert (step.check, step.result.checked, step.result.notes) == ("new", False, ())
