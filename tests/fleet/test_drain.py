"""Emptying a runner, and giving it work again."""

import pytest

from compass_runner.protocol.errors import Code

from .support import open_fleet, refusal, until


async def test_work_runs_to_its_end_and_sessions_wake_elsewhere(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", b)
        idle, busy = await a.session("idle"), await a.session("busy")
        turn, plan = await a.client.prompt(busy, "sleep 3"), await a.submit("sleep 4")
        await until(lambda: fleet.witness.runs.total() == 2)
        await fleet.runner("r2", a, max_sessions=2)
        await a.client.drain("r1")
        assert not fleet.witness.live.total()
        assert (await a.client.wait(busy, turn)).ok
        assert await a.finish(plan) == ["r1"]
        assert await b.states() == {"r1": "draining", "r2": "connected"}
        assert (await b.say(idle, "true")).ok
        assert await b.where(idle) == "r2"


async def test_a_drain_outlasts_a_reconnect_until_it_is_undone(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", b)
        session = await a.session("c")
        await a.client.drain("r1")
        await r1.move(a)
        plan, why = await a.submit("true"), "every runner that fits is draining"
        assert await until(lambda: a.told(plan, "step.waiting")) == [why]
        assert (await refusal(a.client.resume(session))).message == why
        await b.client.undrain("r1")
        assert await a.finish(plan) == ["r1"]
        assert (await a.say(session, "true")).ok


@pytest.mark.slow
async def test_a_drain_of_a_silent_runner_ends_once_it_is_lost(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", b)
        await a.session("c")
        r1.unplug()
        await a.client.drain("r1")
        assert await a.states() == {"r1": "lost"}
        assert (await refusal(a.client.drain("r9"))).code == Code.NOT_FOUND
