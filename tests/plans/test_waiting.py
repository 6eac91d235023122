"""`waiting-is-free`, and how a plan rides out its providers."""

import pytest
import trio

from compass_runner.plans.policy import providers, spending
from compass_runner.plans.stages import Phase, Wait
from compass_runner.plans.supervisor import STALE_AFTER
from compass_runner.plans.transactions import stopping
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks
from compass_runner.store import steps

from .support import bullets, settled

COMMAND = "- c\n  run: true\n"


@pytest.mark.parametrize("wait", [Wait.APPROVAL, Wait.PROVIDER, Wait.BRANCH])
async def test_waiting_is_free_the_slot_goes_to_another_step(world, autojump_clock, wait):
    async with world.supervisor(cap=1):
        plan = await world.submit("- a\n" + COMMAND)
        await world.end("a", wait)
        assert (world.live, await world.waits(plan)) == (["c"], {"a": wait})
        await trio.sleep(3 * STALE_AFTER)  # Its wait may be over, but no slot is free.
        assert world.live == ["c"]
        step = await world.step(plan, "a")
        assert (step.state, step.attempts) == ("running", 1)


async def test_waiting_is_free_a_wait_survives_a_restart_and_uses_no_retry(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n")
        await world.end("a", Wait.PROVIDER, retry_after=100)
    assert (await world.store.read(steps.get, plan, 0)).failures == 0  # Continuing resets it.
    await world.store.write(stopping.interrupt_all, "")
    async with world.supervisor():
        await world.submit("- a\n", continued=True)
        await trio.sleep(98)
        assert (world.live, await world.waits(plan)) == ([], {"a": "provider"})
        await trio.sleep(4)
        first, second = world.claims
        assert (second.container, second.session_id) == (first.container, first.session_id)
        assert (second.stage.round, second.stage.resumes, second.failures) == (1, True, 0)
        await world.end("a")
        assert await world.state(plan) == "done"


async def test_a_refusal_holds_back_only_the_steps_of_that_agent(world, autojump_clock):
    async with world.supervisor(cap=1):
        plan = await world.submit("- a\n- b\n- other\n  agent: other\n")
        await world.end("a", Wait.PROVIDER, retry_after=60)
        await world.end("other")
        assert (world.live, await world.waits(plan)) == ([], {"a": "provider", "b": "provider"})
        await trio.sleep(61)
        assert world.live == ["a"]


async def test_with_no_time_given_it_backs_off_until_the_plan_pauses(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n", wait_for_quota=100)
        began, tries = trio.current_time(), []
        while await world.state(plan) == "running":
            if world.live:
                tries.append(trio.current_time() - began)
                await world.end("a", Wait.PROVIDER)
            await trio.sleep(0.25)
        assert tries == pytest.approx([0, 5, 15, 35, 75, 100], abs=6)
        info, step = await world.info(plan), await world.step(plan, "a")
        assert (info.state, step.state) == ("paused", "ready")
        assert "--wait-for-quota" in info.reason and step.result.message == info.reason


@pytest.mark.parametrize(("patience", "retry_after"), [(0, None), (0, 1), (900, 18000)])
async def test_a_wait_that_would_be_too_long_pauses_at_once(
    world, autojump_clock, patience, retry_after
):
    async with world.supervisor():
        plan = await world.submit("- a\n", wait_for_quota=patience)
        await world.end("a", Wait.PROVIDER, retry_after=retry_after)
        assert await world.state(plan) == "paused"
        await world.submit("- a\n", continued=True)
        assert world.live == ["a"]


async def test_a_fallback_takes_over_only_while_the_first_agent_is_refused(world, autojump_clock):
    async with world.supervisor(cap=1):
        plan = await world.submit(bullets("abc"), fallback_agents=("spare",), model="big")
        await world.end("a", Wait.PROVIDER, retry_after=60)
        await world.end("a")
        await trio.sleep(61)
        await world.end("b")
        taken = [(c.step.id, c.agent, c.env.get("COMPASS_MODEL")) for c in world.claims]
        assert taken == [
            *(("a", "fake", "big"), ("a", "spare", None)),
            *(("b", "spare", None), ("c", "fake", "big")),
        ]
        assert (await world.step(plan, "a")).agent == "spare"


def test_agents_that_refuse_in_turn_do_not_keep_a_step_for_ever():
    refusals = {"a": providers.Backoff(until=901), "b": providers.Backoff(until=500)}
    assert not providers.gives_up(["a", "b"], refusals, now=899, since=0, patience=900)
    assert providers.gives_up(["a", "b"], refusals, now=900, since=0, patience=900)
    assert not providers.gives_up(["a", "b", "new"], refusals, now=900, since=0, patience=900)


async def test_a_pause_lets_approved_work_land_and_begins_no_turn(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(bullets("abc"))
        await world.end("a", Wait.APPROVAL)
        await world.end("b", Wait.PROVIDER)
        await world.end("c", Ending.BLOCKED, message="no key")
        assert await world.steps(plan) == {"a": "running", "b": "ready", "c": "ready"}
        await world.ask(asks.ApproveStep(plan, "a"))
        assert world.agent("a").claim.stage.phase == Phase.LAND
        await world.end("a")
        assert await world.state(plan) == "paused"


@pytest.mark.parametrize("wait", [Wait.APPROVAL, Wait.PROVIDER])
async def test_a_parked_step_is_cancelled_even_with_no_slot_free(world, autojump_clock, wait):
    async with world.supervisor(cap=1):
        plan = await world.submit("- a\n")
        await world.end("a", wait, usage={"cost": 1})
        await world.submit(COMMAND)
        await world.ask(asks.CancelPlan(plan))
        info = await world.info(plan)
        assert (info.state, info.spent, world.live) == ("cancelled", 1, ["c"])


async def test_an_unavailable_branch_is_reported_once(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit("- a\n")
        for _ in range(3):
            await world.end("a", Wait.BRANCH)
            await trio.sleep(9)
        assert await world.events(plan, "step.waiting") == [("a", "the branch")]


async def test_a_ready_step_says_what_it_waits_for(world, autojump_clock):
    async with world.supervisor(cap=1):
        plan = await world.submit(bullets("ab", lock="db") + "- c\n- d\n  after: a\n")
        await settled()
        assert await world.waits(plan) == {"b": "lock", "c": "slot"}


@pytest.mark.parametrize(
    ("spent", "running", "turn_cost", "has_room"),
    [
        (0, [], None, True),
        (0, [0], None, False),
        (2, [0, 0, 0], 2, True),
        (2, [0, 0, 0, 0], 2, False),
        (2, [7], 2, False),
        (0, [0] * 99, 0, True),
    ],
)
def test_parallel_turns_leave_room_under_the_cap(spent, running, turn_cost, has_room):
    assert spending.has_room(spent, 10, running, turn_cost) == has_room


async def test_a_cap_that_can_count_nothing_says_so_once(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(bullets("abc"), spend_cap=1)
        await world.end("a")
        assert world.live == ["b", "c"]
        await world.end("b")
        [(_, notice)] = await world.events(plan, "plan.notice")
        assert "--spend-cap cannot count" in notice
