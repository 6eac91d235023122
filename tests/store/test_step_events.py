"""Finding one step's events among its plan's."""

from compass_runner.cli.views.history import by_step
from compass_runner.plans.api import PlanApi
from compass_runner.protocol.plans import SubmitPlan
from compass_runner.store import events
from compass_runner.store.events import event
from compass_runner.store.tokens import Identity


async def test_a_step_keeps_its_events_through_renames_as_in_plan_logs(store):
    asked = SubmitPlan(name="p", markdown="- run: true")
    plan = (await PlanApi(store).handle(Identity(), asked, "id")).plan_id
    ids = ("a", "A", "b", "a_", "ab", "é")
    for renames in ({}, {"a": "b", "b": "a"}, {"é": "a_"}, {}):
        renamed = [event("step.renamed", *pair) for pair in renames.items()]
        marks = [event("step.done", each, '"step": "a"') for each in ids if each != "é" or renames]
        await store.write(events.add, plan, event("plan.continued"), *renamed, *marks)

    async def everything():
        for each in await store.read(events.page, plan, 0):
            yield each

    expected = await by_step(everything())
    for step in ids:
        assert list(await store.read(events.of_step, plan, step, 99)) == expected[step], step
    assert list(await store.read(events.of_step, plan, "a", 3)) == expected["a"][-3:]
    for after in range(expected["a"][-1].seq + 1):
        later = [each for each in expected["a"] if each.seq > after]
        assert list(await store.read(events.of_step, plan, "a", after=after)) == later
