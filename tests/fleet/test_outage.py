"""A client whose server has lost its database."""

import trio

from compass_runner.protocol.errors import Code

from .support import open_fleet, refusal


async def test_a_client_follows_its_plan_through_an_outage(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", a)
        plan = await b.submit("true")
        b.store.failing = ("read", "write")

        async def recover():
            await trio.sleep(20)
            b.store.failing = ()

        fleet.nursery.start_soon(recover)
        assert await b.finish(plan) == ["r1"]


async def test_a_client_gives_up_on_an_outage_that_lasts(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (_, _, b):
        b.store.failing = ("read", "write")
        with trio.fail_after(90):
            assert (await refusal(b.client.list_plans())).code == Code.UNAVAILABLE
