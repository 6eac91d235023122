"""What a short step asks of the link and the store. A virtual clock makes the counts exact."""

from collections import Counter

import trio

from compass_runner.link.calls import Calls
from compass_runner.store.database import Database

from ..fleet.support import open_fleet

STEPS = 40


async def test_a_short_step_takes_three_round_trips_and_two_transactions(
    tmp_path, autojump_clock, monkeypatch
):
    counts = Counter()

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(self, first, *args, **kwargs):
            counts[name(first)] += 1
            return original(self, first, *args, **kwargs)

        monkeypatch.setattr(owner, method, counted)

    async with open_fleet(tmp_path) as (fleet, a, _):
        await fleet.runner("r1", a, linger=1)
        count(Calls, "submit", lambda body: body.kind)
        count(Database, "write", lambda query: "transaction")
        count(Database, "read", lambda query: "read")
        plan = await a.submit(markdown="1. run: true\n" * STEPS)
        async for _ in a.client.plan_events(plan, follow=True):
            pass
        each = {kind: round(number / STEPS) for kind, number in counts.items()}
    assert +Counter(each) == {"begin": 1, "commit_transcript": 1, "remove": 1, "transaction": 2}


async def test_an_idle_server_writes_nothing_and_finds_an_unannounced_plan(
    tmp_path, autojump_clock, monkeypatch
):
    async with open_fleet(tmp_path) as (fleet, a, _):
        await trio.sleep(2)
        queries = a.store.queries = []
        await trio.sleep(5)
        assert {kind for kind, _ in queries} == {"read"}
        await fleet.runner("r1", a)
        await trio.sleep(2)
        with monkeypatch.context() as patch:  # This is how another process writes to SQLite.
            patch.setattr(fleet.store.changes, "deliver", lambda news: None)
            plan = await a.submit("true")
        assert await a.finish(plan) == ["r1"]
