"""The supervisor's invariants, and what can stop a plan or a step."""

import pytest
import trio

from compass_runner.plans.supervisor import STALE_AFTER
from compass_runner.plans.transactions import claiming, finishing, loading
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.server.duties import TICK
from compass_runner.store import claims
from compass_runner.store.scheduling import NoRunner
from compass_runner.store.tokens import Identity

from .support import FakeWork, Stalling, bullets, open_world, settled, verdict


async def test_never_block_a_slow_step_delays_no_pass_and_no_submission(world, autojump_clock):
    await world.submit(bullets("a"))
    async with world.supervisor() as supervisor:
        with trio.move_on_after(TICK / 2) as patience:
            await supervisor.dispatch()
            assert await supervisor.dispatch() == 0
            await world.submit(bullets("b"))
        assert not patience.cancelled_caught
        assert world.live == ["a", "b"]


async def test_max_parallel_two_of_five_run_and_a_freed_slot_needs_no_tick(world, autojump_clock):
    async with world.supervisor(cap=2):
        plan = await world.submit(bullets("abcde"))
        for live in ("ab", "bc", "cd", "de", "e"):
            assert world.live == list(live)
            await world.end(live[0])
        assert await world.state(plan) == "done"


async def test_max_parallel_holds_across_plans_and_supervisors(world, autojump_clock):
    async with world.supervisor(cap=3), world.supervisor(cap=3):
        await world.submit(bullets("abc"), max_parallel=1)
        await world.submit(bullets("xyz"))
        await trio.sleep(3 * TICK)
        assert world.live == ["a", "x", "y"]


async def test_max_parallel_a_slot_goes_to_the_plan_with_the_fewest(world, autojump_clock):
    async with world.supervisor(cap=2):
        await world.submit(bullets("abcd"))
        await world.submit(bullets("xy"))
        await world.end("a")
        await world.end("x")
        assert world.live == ["b", "y"]


async def test_max_parallel_a_stream_of_new_plans_starves_no_old_one(world, autojump_clock):
    async with world.supervisor(cap=1):
        old = await world.submit(bullets("abc"))
        for name in "stuvwx":
            await world.submit(bullets(name))
            await world.end(*world.live)
        assert await world.state(old) == "done"
        assert world.begun[:5] == list("absct")


async def test_bounded_drain_returns_after_the_last_write(world, autojump_clock):
    async with world.supervisor(cap=1) as supervisor, trio.open_nursery() as nursery:
        plan = await world.submit(bullets("ab"))

        @nursery.start_soon
        async def soon():
            await trio.sleep(3)
            await world.end("a")

        await supervisor.drain(60)
        assert await world.steps(plan) == {"a": "done", "b": "ready"}


async def test_bounded_drain_hands_a_slow_step_to_the_next_supervisor(world, autojump_clock):
    async with world.supervisor() as supervisor:
        await world.submit(bullets("a"))
        with trio.move_on_after(6) as patience:
            await supervisor.drain(5)
        assert not patience.cancelled_caught
    async with world.supervisor():
        await settled()
        assert [claim.inherited for claim in world.claims] == [False, True]
        assert world.begun == world.live == ["a"]


async def test_bounded_drain_releases_what_a_pass_under_way_claims(world, autojump_clock):
    async def write(query, *args):
        await trio.sleep(1 if query is claiming.claim else 0)
        return await world.store.write(query, *args)

    await world.submit(bullets("a"))
    link = Stalling(world.store)
    link.write = write
    async with world.supervisor(store=link) as supervisor:
        await settled()
        await supervisor.drain(0)
        assert [claim.owner for claim in await world.store.read(claims.held, "")] == [None]


async def test_bounded_drain_still_obeys_a_cancel(world, autojump_clock):
    async with world.supervisor() as supervisor, trio.open_nursery() as nursery:
        plan = await world.submit(bullets("a"))
        nursery.start_soon(supervisor.drain, 60)
        await settled()
        await world.ask(asks.CancelPlan(plan))
        assert world.live == []


async def test_bounded_drain_a_kill_stops_one_step_for_good(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(bullets("ab", retries=2) + "# Then\n- c\n")
        await world.ask(asks.KillStep(plan, "a"))
        assert await world.steps(plan) == {"a": "failed", "b": "running", "c": "skipped"}
        assert world.live == ["b"]
        for step, words in (("a", "is failed, not running"), ("z", "has no step")):
            with pytest.raises(CompassError, match=words):
                await world.ask(asks.KillStep(plan, step))


async def test_a_step_killed_while_it_is_cleaned_up_is_not_tried_again(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(bullets("a", retries=2))
        world.agent("a").stoppable = stopped = trio.Event()
        await world.end("a", Ending.FAILED)
        await world.ask(asks.KillStep(plan, "a"))
        stopped.set()
        await settled()
        assert await world.steps(plan) == {"a": "failed"}


async def test_errors_are_events_and_the_other_steps_go_on(world, autojump_clock):
    async with world.supervisor(cap=2):
        plan = await world.submit(bullets("abc"))
        await world.end("a", ValueError("boom"))
        [(step, message)] = await world.events(plan, "worker.dispatch_error") or [(None, "")]
        assert step == "a" and "boom" in message
        assert await world.steps(plan) == {"a": "failed", "b": "running", "c": "running"}


async def test_errors_are_events_even_in_a_cancelled_worker(world, autojump_clock):
    class Clumsy(FakeWork):
        async def perform(self):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                try:
                    await trio.sleep_forever()
                except trio.Cancelled as cancelled:
                    raise BaseExceptionGroup("both", [OSError("boom"), cancelled]) from None

    async with world.supervisor(begin=lambda claim: Clumsy(None)) as supervisor:
        plan = await world.submit(bullets("a"))
        await supervisor.drain(0)
    assert len(await world.events(plan, "worker.dispatch_error")) == 1


async def test_claim_once_no_retry_until_the_agent_is_confirmed_stopped(world, autojump_clock):
    class Unreachable:
        async def wait(self):
            raise CompassError(Code.UNAVAILABLE, "no runner")

    async with world.supervisor(cap=1):
        plan = await world.submit(bullets("ab", retries=1))
        first = world.agent("a")
        first.stoppable = Unreachable()
        await world.end("a", Ending.FAILED, output="3 tests failed")
        await trio.sleep(3 * STALE_AFTER)
        assert world.begun == ["a"]
        assert ("a", "no runner") in await world.events(plan, "worker.dispatch_error")
        first.stoppable = None
        await trio.sleep(2 * STALE_AFTER)
        assert (world.begun, world.live) == (["a", "a"], ["a"])
        assert world.claims[-1].stage.failure.output == "3 tests failed"


async def test_claim_once_only_a_claim_with_no_heartbeat_is_taken_over(world, autojump_clock):
    plan = await world.submit(bullets("a"))
    async with trio.open_nursery() as nursery:

        @nursery.start_soon
        async def first():
            async with world.supervisor():
                await trio.sleep(3 * STALE_AFTER)

        await settled()
        async with world.supervisor(), world.supervisor():
            await trio.sleep(3.5 * STALE_AFTER)
            assert len(world.claims) == 1
            await trio.sleep(STALE_AFTER)
            assert len(world.claims) == 2
            assert world.claims[0].session_id == world.claims[1].session_id
            await world.end("a")
    assert await world.state(plan) == "done"


@pytest.mark.parametrize("outcome", [verdict(), verdict(Ending.FAILED), OSError("boom")])
async def test_claim_once_a_worker_that_lost_its_claim_changes_nothing(
    world, autojump_clock, outcome
):
    class Patient(FakeWork):
        async def perform(self):
            await trio.sleep_forever()

    link = Stalling(world.store)
    async with world.supervisor(store=link):
        await world.submit(bullets("a", check="true"))
        link.stuck = trio.Event()
        async with world.supervisor(begin=Patient):
            await trio.sleep(2 * STALE_AFTER)
            before = await world.rows()
            await world.end("a", outcome)
            assert world.live == ["a"]
            assert await world.rows() == before


async def test_claim_once_a_late_finish_changes_nothing(world, autojump_clock):
    await world.submit(bullets("a"))
    [claim], _ = await world.store.write(claiming.claim, "", "old", 1, 0)
    assert await world.store.write(loading.take_over, claim.token, 0, "new")
    assert not await world.store.write(loading.take_over, claim.token, 0, "third")
    before = await world.rows()
    await world.store.write(finishing.finish, claim.token, "old", verdict())
    assert await world.rows() == before


async def test_a_deadline_comes_no_sooner_with_two_supervisors(world, autojump_clock):
    async with world.supervisor(), world.supervisor():
        plan = await world.submit("1. a\n2. b\n", deadline=20)
        await trio.sleep(19.9)
        assert world.live == ["a"]
        await trio.sleep(3 * TICK)
        info = await world.info(plan)
        assert (info.state, info.reason, world.live) == ("failed", "it ran past its deadline", [])
        await world.submit("1. a\n2. b\n", deadline=20, continued=True)
        await trio.sleep(5)
        assert world.live == ["a"]


async def test_a_spend_cap_is_an_event_and_not_a_failure(world, autojump_clock):
    async with world.supervisor(cap=2):
        plan = await world.submit(bullets("abc"), spend_cap=1)
        assert world.live == ["a"]  # Nothing says yet what a turn costs.
        await world.end("a", usage={"cost": 0.5})
        assert world.live == ["b"]  # Two more turns would pass the cap.
        await world.end("b", usage={"cost": 1.5})
        assert [step for step, _ in await world.events(plan, "plan.spend_refused")] == ["c"]
        info = await world.info(plan)
        assert (info.state, info.spent, info.steps) == ("paused", 2, {"done": 2, "ready": 1})
        await world.submit(bullets("abc"), spend_cap=3, continued=True)
        assert world.live == ["c"]


async def test_a_blocked_step_pauses_its_plan_and_fails_nothing(world, autojump_clock):
    async with world.supervisor(cap=2):
        plan = await world.submit(bullets("abc"))
        await world.end("a", Ending.BLOCKED, message="the key was refused")
        assert world.live == ["b"]
        await world.end("b")
        info = await world.info(plan)
        assert (info.state, info.reason) == ("paused", "the key was refused")
        assert info.steps == {"done": 1, "ready": 2}


async def test_cancel_stops_one_plan(world, autojump_clock):
    async with world.supervisor(cap=2):
        plan = await world.submit(bullets("abcd") + "# Then\n- e\n")
        await world.end("a")
        await world.submit(bullets("x"))
        await world.ask(asks.CancelPlan(plan))
        info = await world.info(plan)
        assert (info.state, info.steps) == ("cancelled", {"done": 1, "cancelled": 4})
        assert world.live == ["x"]


async def test_another_tenants_plan_is_like_an_unknown_one(world, autojump_clock):
    outsider = Identity("other", "other")

    async def refusal(request):
        with pytest.raises(CompassError) as caught:
            await world.ask(request, outsider)
        return str(caught.value).replace(request.plan_id, "PLAN")

    async with world.supervisor():
        plan = await world.submit(bullets("a"))
        kinds = (asks.ListPlans, asks.ReadSteps, asks.ReadEvents, asks.CancelPlan)
        for ask in (*kinds, lambda plan: asks.KillStep(plan, "a")):
            assert await refusal(ask(plan)) == await refusal(ask("p-unknown"))
        assert (await world.ask(asks.ListPlans(), outsider)).plans == ()
        assert world.live == ["a"]


async def test_a_repeated_submission_makes_one_plan_and_another_text_is_refused(
    world, autojump_clock
):
    def submit(text):
        request = asks.SubmitPlan(name="plan.md", markdown=f"- a\n  run: {text}\n")
        return world.ask(request, request_id="once")

    assert await submit("true") == await submit("true")
    with pytest.raises(CompassError, match="INVALID_ARGUMENT"):
        await submit("false")


async def test_a_retry_that_is_interrupted_still_hears_how_the_step_failed(world, autojump_clock):
    async with world.supervisor():
        await world.submit(bullets("a", retries=1))
        await world.end("a", Ending.FAILED, message="its check failed", output="3 tests failed")
        await world.end("a", Ending.INTERRUPTED, message="the runner died")
        failure = world.claims[-1].stage.failure
        assert (failure.message, failure.output) == ("its check failed", "3 tests failed")


async def test_services_last_a_workers_last_write_is_stored_under_an_outer_cancel(
    database, autojump_clock
):
    class CancelledAtTheEnd(FakeWork):
        async def perform(self):
            return verdict()

        async def clean_up(self, verdict):
            with trio.CancelScope(shield=True):
                everything.cancel()
                await trio.sleep(1)  # By now, every task that the cancellation can reach has ended.
            return verdict, None

    with trio.CancelScope() as everything:
        async with open_world(database) as world:
            plan = await world.submit(bullets("a"))
            async with world.supervisor(begin=CancelledAtTheEnd):
                await trio.sleep_forever()
    assert everything.cancelled_caught
    async with open_world(database) as world:
        assert (await world.state(plan), await world.steps(plan)) == ("done", {"a": "done"})


async def test_a_cancelled_supervisor_claims_nothing_while_its_block_cleans_up(
    world, autojump_clock
):
    with trio.CancelScope() as everything:
        async with world.supervisor():
            everything.cancel()
            with trio.CancelScope(shield=True):
                plan = await world.submit(bullets("a"))
                await trio.sleep(5)
                assert await world.steps(plan) == {"a": "ready"}


async def test_a_pass_asks_once_for_a_runner_that_many_plans_wait_for(world, autojump_clock):
    asked = []

    def place(db, who, name, needs):
        asked.append(needs.labels)
        raise NoRunner(f"no runner has {needs.labels[0]}")

    waiting = {await world.submit(bullets("a"), labels=(label,)): label for label in "xxyx"}
    await world.store.write(claiming.claim, "", "owner", 4, 0, place)
    assert asked == [("x",), ("y",)]
    for plan, label in waiting.items():
        assert await world.events(plan, "step.waiting") == [("a", f"no runner has {label}")]
