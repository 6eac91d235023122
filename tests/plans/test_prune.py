import time

import pytest

from compass_runner.plans.transactions import stopping
from compass_runner.protocol import plans as asks
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.server.tenancy import Tenancy
from compass_runner.store import plans

from .support import bullets, settled


async def test_prune_deletes_all_of_an_ended_plan_and_no_other(world, autojump_clock):
    async with world.supervisor():
        await world.submit("1. a\n2. b\n")
        await world.end("a")
        await world.end("b")
        unfinished = await world.submit(bullets("c"))
        assert not await world.store.write(plans.prune_one, "default", time.time() - 60)
        assert not await world.store.write(plans.prune_one, "another", time.time() + 60)
    await world.store.write(stopping.interrupt_all, "")
    assert (await Tenancy(world.store, None).prune("default", 0)).plans == 1
    assert [each.plan_id for each in (await world.ask(asks.ListPlans())).plans] == [unfinished]
    assert {row[0] for table in await world.rows() for row in table} == {unfinished}


async def test_a_prune_that_is_cut_short_says_so(world, monkeypatch):
    def refuse(*_):
        raise CompassError(Code.UNAVAILABLE, "the disk is full")

    monkeypatch.setattr(plans, "prune_one", refuse)
    with pytest.raises(CompassError, match=r"the disk is full; prune again .* plans: 0"):
        await Tenancy(world.store, None).prune("default", 0)


async def test_only_a_plan_that_cannot_be_continued_is_abandoned(world, autojump_clock):
    async def to_abandon(scope=""):
        return list(await world.store.read(stopping.to_abandon, scope))

    async with world.supervisor():
        first = await world.submit(bullets("a"))
    await world.store.write(stopping.interrupt_all, "")
    assert await to_abandon() == []
    await world.submit(bullets("a"))
    assert (await to_abandon(), await to_abandon(scope="another")) == ([first], [])


async def test_an_abandoned_plan_is_as_old_as_its_interruption(world, autojump_clock):
    async with world.supervisor():
        plan = await world.submit(bullets("a"))
    await world.store.write(stopping.interrupt_all, "")
    await world.store.write(plans.change, plan, ended_at=time.time() - 120)
    async with world.supervisor():
        await world.store.write(stopping.abandon, plan, "it is old")
        await settled()
    assert (await world.state(plan), world.live) == ("interrupted", [])
    assert await world.store.write(plans.prune_one, "default", time.time() - 60)
