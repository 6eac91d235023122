import time

from compass_runner.plans.transactions import stopping
from compass_runner.protocol import plans as asks
from compass_runner.server.tenancy import Tenancy
from compass_runner.store import plans

from .support import bullets


async def test_prune_deletes_all_of_an_ended_plan_and_no_other(world, autojump_clock):
    async with world.supervisor():
        await world.submit("1. a\n2. b\n")
        await world.end("a")
        await world.end("b")
        unfinished = await world.submit(bullets("c"))
        assert not await world.store.write(plans.prune_one, "default", time.time() - 60)
        assert not await world.store.write(plans.prune_one, "another", time.time() + 60)
    await world.store.write(stopping.interrupt_all, "")
    await Tenancy(world.store, None).prune("default", 0)
    assert [each.plan_id for each in (await world.ask(asks.ListPlans())).plans] == [unfinished]
    assert {row[0] for table in await world.rows() for row in table} == {unfinished}
