"""A step's `begin` is repeated, on another link or by another server, before it was answered.

Its session's row exists from the claim, so each enroll during the provision may release that row.
"""

import itertools

import pytest
import trio

from compass_runner.store import placement, schema

from .support import LOST_AFTER, open_fleet

FAULTS = ("redial", "move", "restart the runner", "kill the leader")


class Scene:
    """A step whose provision waits at a gate. The server `b` outlives every fault."""

    def __init__(self, fleet, a, b):
        self.fleet, self.a, self.b = fleet, a, b

    async def begin(self, node):
        self.runner = await self.fleet.runner("r1", node)
        self.gate = self.runner.hold("create")
        self.plan = await self.b.submit("echo deploy")
        await self.gate.reached()

    async def cause(self, fault):
        node = self.runner.node
        if fault == "restart the runner":
            self.runner.unplug()
            await self.runner.kill()
            await self.runner.boot()
        elif fault == "kill the leader":
            self.a.kill()
            self.b.leads = True
        elif fault == "move":
            node = self.a if node is self.b else self.b
        if fault != "kill the leader" or not node.alive:
            await self.runner.move(node if node.alive else self.b)
        await trio.sleep(15)  # By then, a claim has been taken over.

    def lose_the_answer(self):
        witness, launch = self.fleet.witness, self.fleet.witness.launch

        def once(context):
            witness.launch = launch
            self.runner.link.black_hole()
            return launch(context)

        witness.launch = once

    async def outcome(self):
        with trio.fail_after(3 * LOST_AFTER + 30):
            async for _ in self.b.client.plan_events(self.plan, follow=True):
                pass
        await trio.sleep(1)
        assert not any(row.held for row in await self.fleet.rows(schema.sessions))
        [step] = await self.b.client.plan_steps(self.plan)
        return step.state, step.attempts, self.fleet.witness.runs.total()


@pytest.fixture(params=itertools.product("ab", FAULTS), ids=" ".join)
def first_fault(request):
    return request.param


async def after(first_fault, parts):
    scene = Scene(*parts)
    await scene.begin(getattr(scene, first_fault[0]))
    await scene.cause(first_fault[1])
    return scene


@pytest.mark.slow
@pytest.mark.parametrize("second", ["redial", "move", "kill the leader"])
async def test_claim_once_a_turn_whose_answer_is_lost_runs_once(
    tmp_path, autojump_clock, first_fault, second
):
    async with open_fleet(tmp_path) as parts:
        scene = await after(first_fault, parts)
        scene.lose_the_answer()
        scene.gate.open()
        await trio.sleep(2)
        await scene.cause(second)
        await scene.cause("redial")
        assert await scene.outcome() == ("done", 1, 1)
        assert scene.runner.runner.statistics().containers == 0


@pytest.mark.slow
async def test_a_cancel_still_aborts_the_provision(tmp_path, autojump_clock, first_fault):
    async with open_fleet(tmp_path) as parts:
        scene = await after(first_fault, parts)
        await scene.b.client.cancel_plan(scene.plan)
        assert await scene.outcome() == ("cancelled", 1, 0)
        assert scene.runner.runner.statistics().provisions_running == 0


@pytest.mark.slow
async def test_the_step_moves_on_if_its_runner_is_then_lost(tmp_path, autojump_clock, first_fault):
    async with open_fleet(tmp_path) as parts:
        scene = await after(first_fault, parts)
        await scene.fleet.runner("r2", scene.b)
        scene.runner.unplug()
        await scene.runner.kill()
        assert await scene.outcome() == ("done", 2, 1)


@pytest.mark.slow
async def test_a_step_that_is_cancelled_with_no_supervisor_frees_its_place(
    tmp_path, autojump_clock
):
    async with open_fleet(tmp_path) as (fleet, a, b):
        scene = Scene(fleet, a, b)
        await scene.begin(b)
        a.kill()
        b.leads = True
        await b.client.cancel_plan(scene.plan)
        assert await scene.outcome() == ("cancelled", 1, 0)


@pytest.mark.slow
async def test_a_runner_that_returns_just_as_it_is_lost_fails_no_step(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await a.client.set_secret("KEY", "a-long-secret")
        scene = Scene(fleet, a, b)
        await scene.begin(a)
        # This is what a `begin` meets if it is queued between the loss and the return.
        await fleet.store.write(placement.drop_containers_of, "r1")
        scene.gate.open()
        assert await scene.outcome() == ("done", 2, 1)
