"""Drawn graphs, endings, kills and restarts, against a model of what must run."""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from compass_runner.plans.transactions import submitting
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.steps import Plan, PlanStep

from .support import ME, Agent, open_world, verdict

DELAYS = st.sampled_from([0, 0, 0.3, 1, 2.5])
ENDINGS = st.sampled_from([Ending.DONE] * 4 + [Ending.FAILED, Ending.INTERRUPTED, None])


@st.composite
def graphs(draw):
    """A plan, its own cap, and for each step how long its first attempts take and how they end."""
    steps, joins, names, endings = [], {}, [], {}
    for number in range(draw(st.integers(1, 7))):
        after = tuple(draw(st.lists(st.sampled_from(names), max_size=3))) if names else ()
        if after and draw(st.booleans()):
            joins[join := f"#{number}"] = after
            names.append(join)
            after = (join,)
        name, ticked = f"s{number}", draw(st.integers(0, 5)) == 5
        retries = draw(st.integers(0, 2))
        steps.append(
            PlanStep(id=name, title=name, text=name, after=after, retries=retries, ticked=ticked)
        )
        names.append(name)
        endings[name] = draw(st.lists(st.tuples(DELAYS, ENDINGS), min_size=1, max_size=3))
    plan = Plan(steps=tuple(draw(st.permutations(steps))), joins=joins)
    return plan, draw(st.none() | st.integers(1, 2)), endings


def needs(plan, name):
    """The unticked steps that this one waits for, through any joins."""
    steps = {step.id: step for step in plan.steps}
    found = set()
    for each in plan.joins.get(name) or steps[name].after:
        if each in plan.joins:
            found |= needs(plan, each)
        elif not steps[each].ticked:
            found.add(each)
    return found


class Model:
    def __init__(self, drawn, cap):
        self.plans = {f"p{number}": each for number, each in enumerate(drawn)}
        self.cap = cap
        self.agents, self.done, self.killed, self.broken = {}, set(), set(), []
        self.attempts, self.failures = Counter(), Counter()

    def begin(self, claim):
        if claim.token not in self.agents:
            self.agents[claim.token] = Agent(claim, self._start(claim))
        return Attempt(self, self.agents[claim.token])

    def _start(self, claim):
        (plan, own_cap, endings), name = self.plans[claim.plan_id], claim.step.id
        key = claim.plan_id, name
        live = [(a.claim.plan_id, a.claim.step.id) for a in self.agents.values() if a.live]
        rules = {
            "cap": len(live) < self.cap,
            "own cap": sum(each == claim.plan_id for each, _ in live) < (own_cap or self.cap),
            "order": all((claim.plan_id, each) in self.done for each in needs(plan, name)),
            "once": key not in {*self.done, *live} and not claim.step.ticked,
            "retries": self.failures[key] <= claim.step.retries,
        }
        # An assertion here would only become an event.
        self.broken += [(rule, key) for rule, holds in rules.items() if not holds]
        delay, ending = [*endings[name], (0, Ending.DONE)][self.attempts[key]]
        self.attempts[key] += 1
        return trio.current_time() + delay, ending

    def expected(self, plan_id, step):
        key = plan_id, step.id
        if step.ticked or key in self.done:
            return "done"
        if key in self.killed or self.failures[key] > step.retries:
            return "failed"
        waited = needs(self.plans[plan_id][0], step.id)
        return "skipped" if any((plan_id, each) not in self.done for each in waited) else "unrun"


class Attempt:
    def __init__(self, model, agent):
        self.model, self.agent = model, agent

    async def perform(self):
        ends_at, ending = self.agent.outcome
        await trio.sleep_until(ends_at)
        if ending is None:
            raise OSError("boom")
        return verdict(ending)

    async def clean_up(self, verdict):
        await trio.sleep(0.2)
        if self.agent.live:
            self.agent.live = False
            key = self.agent.claim.plan_id, self.agent.claim.step.id
            self.model.failures[key] += verdict.ending == Ending.FAILED
            if verdict.ending == Ending.DONE:
                self.model.done.add(key)
        return verdict, None


async def play(database, model, disruptions):
    async with open_world(database) as world:
        for plan_id, (plan, own_cap, _) in model.plans.items():
            options = asks.PlanOptions(max_parallel=own_cap)
            asked = asks.SubmitPlan(name=plan_id, markdown="", options=options)
            await world.store.write(submitting.create, ME, plan_id, "", asked, plan)
        for delay, disruption in disruptions:
            async with world.supervisor(model.cap, model.begin) as supervisor:
                await trio.sleep(delay)
                live = [agent.claim for agent in model.agents.values() if agent.live]
                if disruption == "kill" and live:
                    with suppress(CompassError):
                        await world.ask(asks.KillStep(live[0].plan_id, live[0].step.id))
                        model.killed.add((live[0].plan_id, live[0].step.id))
                if disruption != "crash":
                    await supervisor.drain(delay)
        async with (
            world.supervisor(model.cap, model.begin),
            world.supervisor(model.cap, model.begin),
        ):
            for plan_id in model.plans:
                seen = 0
                while (page := await world.ask(asks.ReadEvents(plan_id, seen, wait=True))).running:
                    seen += len(page.events)
        assert model.broken == []
        assert not any(agent.live for agent in model.agents.values())
        for plan_id, (plan, _, _) in model.plans.items():
            states = await world.steps(plan_id)
            assert states == {step.id: model.expected(plan_id, step) for step in plan.steps}
            ended = "failed" if "failed" in states.values() else "done"
            assert await world.events(plan_id, "plan.ended") == [(None, ended)]


@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.slow)])
def test_order_and_cap_hold_and_every_plan_ends(empty_database, examples):
    @settings(max_examples=examples)
    @given(
        st.lists(graphs(), min_size=1, max_size=3),
        st.integers(1, 4),
        st.lists(st.tuples(DELAYS, st.sampled_from(["crash", "drain", "kill"])), max_size=4),
        st.random_module(),
    )
    def check(drawn, cap, disruptions, _):
        with tempfile.TemporaryDirectory() as folder:
            database = Path(shutil.copy(empty_database, folder))
            clock = MockClock(autojump_threshold=0)
            trio.run(play, database, Model(drawn, cap), disruptions, clock=clock)

    check()
