"""Runners that go silent, and silences that are not theirs."""

import pytest
import trio

from compass_runner.store import schema

from .support import LOST_AFTER, open_fleet, until


async def test_a_lost_runner_is_fenced_and_gives_up_its_session(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", b)
        session = await a.session("c")
        turns = [
            await a.client.prompt(session, text) for text in ("sleep 2; echo late", "sleep 99")
        ]
        await trio.sleep(1)
        r1.unplug()
        await trio.sleep(LOST_AFTER - 1)
        assert await a.states() == {"r1": "away"}
        for turn in turns:
            assert (await a.client.wait(session, turn)).stop_reason == "error"
        fenced = await a.entries(session)
        ends = ["lost", "turn_end", "turn_end", "lifetime_end"]
        assert [each["type"] for each in fenced[-4:]] == ends
        assert await b.states() == {"r1": "lost"}

        await r1.move(a)
        await until(lambda: not fleet.witness.live[session])
        aside = await until(lambda: list(r1.spool.glob("**/set-aside/*")))
        assert any(b"late" in each.read_bytes() for each in aside)
        assert await a.entries(session) == fenced
        assert await b.states() == {"r1": "connected"}
        assert (await b.say(session, "true")).ok


@pytest.mark.slow
async def test_a_session_resumes_on_another_runner(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", a, labels=("gpu",))
        session = await a.session("c", labels=["gpu"])
        await fleet.runner("plain", a)
        await fleet.runner("r2", b, labels=("gpu",), max_sessions=1)
        await a.say(session, "echo one")
        r1.unplug()
        await r1.kill()
        await trio.sleep(LOST_AFTER + 2)
        assert (await a.say(session, "echo two")).ok
        await r1.boot()
        await r1.move(b)
        assert (await b.say(session, "echo three")).ok
        assert await a.where(session) == "r2"
        said = [each["text"] for each in await a.entries(session) if each["type"] == "output"]
        assert said == ["one\n", "two\n", "three\n"]


@pytest.mark.parametrize("during", ["create", "spawn"])
@pytest.mark.slow
async def test_a_lost_runners_step_is_retried_elsewhere(tmp_path, autojump_clock, during):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", b)
        gate = r1.hold(during)
        plan = await b.submit("echo hi")
        await gate.reached()
        r1.unplug()
        await fleet.runner("r2", b)
        assert await b.finish(plan) == ["r2"]
        assert [each.attempts for each in await a.client.plan_steps(plan)] == [2]
        gate.open()
        await r1.move(a)
        await until(lambda: not fleet.witness.live.total())
        assert [each.sessions for each in await a.client.runners()] == [0, 0]


@pytest.mark.slow
async def test_a_runner_that_is_back_in_time_keeps_its_step(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", a)
        plan = await b.submit("sleep 15")
        await until(lambda: fleet.witness.runs)
        for node in (b, a):
            r1.unplug()
            await trio.sleep(LOST_AFTER - 3)
            await r1.move(node)
        await b.finish(plan)
        assert fleet.witness.runs == {"sleep 15": 1}


@pytest.mark.parametrize("fault", ["fails", "refuses writes", "hangs"])
@pytest.mark.slow
async def test_a_store_outage_loses_no_runner(tmp_path, autojump_clock, fault):
    async with open_fleet(tmp_path) as (fleet, a, b):
        r1 = await fleet.runner("r1", b)
        session = await a.session("c")
        r1.unplug()
        await trio.sleep(1)
        for node in (a, b):
            if fault == "hangs":
                node.store.hung_until = trio.current_time() + 17
            else:
                node.store.failing = ("read", "write") if fault == "fails" else ("write",)
        await trio.sleep(17)
        a.store.failing = b.store.failing = ()
        await trio.sleep(LOST_AFTER / 2)
        await r1.move(b)
        assert (await a.say(session, "true")).ok
        assert "lost" not in [each["type"] for each in await a.entries(session)]


@pytest.mark.slow
async def test_a_runs_runner_is_never_lost(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, _, _):
        run = await fleet.server(leads=True, scope="own")
        own = await fleet.runner("own", run)
        await run.session("c")
        own.unplug()
        await trio.sleep(LOST_AFTER + 3)
        assert [row.lost for row in await fleet.rows(schema.runners)] == [False]
        assert [row.held for row in await fleet.rows(schema.sessions)] == [True]
