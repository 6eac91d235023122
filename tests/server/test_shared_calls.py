from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner._nursery import open_service_nursery
from compass_runner.server import shared_calls
from compass_runner.server.shared_calls import SharedCalls

from ..store.support import refused


@pytest.fixture
async def shared(nursery):
    nursery.start_soon((shared := SharedCalls()).run)
    return shared


async def count(runs, seconds=10):
    runs.append(None)
    await trio.sleep(seconds)
    return len(runs)


async def test_work_outlives_its_caller_and_a_repeat_joins_it(shared, autojump_clock):
    work = partial(count, [])
    with trio.move_on_after(1):
        await shared.join("key", None, work)
    with refused("INVALID_ARGUMENT", "another request"):
        await shared.join("key", "other", work)
    assert await shared.join("key", None, work) == 1
    assert trio.current_time() == 10


@pytest.mark.parametrize(("record", "second"), [(True, 1), (False, 2)])
async def test_only_a_recorded_result_answers_a_later_call(shared, autojump_clock, record, second):
    join = partial(shared.join, "key", None, partial(count, []), record_if=lambda _: record)
    assert [await join(), await join()] == [1, second]


async def test_a_repeat_that_gives_up_leaves_no_task(shared, autojump_clock):
    tasks = set()
    for _ in range(3):
        with trio.move_on_after(1):
            await shared.join("key", None, trio.sleep_forever)
        await wait_all_tasks_blocked()
        tasks.add(trio.lowlevel.current_statistics().tasks_living)
    assert len(tasks) == 1


async def test_a_full_server_refuses_new_work_and_takes_repeats(
    shared, autojump_clock, monkeypatch
):
    monkeypatch.setattr(shared_calls, "MAX_UNANSWERED", 1)
    work = partial(count, [])
    with trio.move_on_after(1):
        await shared.join("first", None, work)
    with refused("RESOURCE_EXHAUSTED"):
        await shared.join("second", None, work)
    assert await shared.join("first", None, work) == 1


async def test_calls_fail_at_shutdown_and_after_it(autojump_clock):
    shared = SharedCalls()

    async def call():
        with refused("UNAVAILABLE", "shutting down"):
            await shared.join("key", None, trio.sleep_forever)

    async with trio.open_nursery() as callers, open_service_nursery() as services:
        services.start_soon(shared.run)
        callers.start_soon(call)
        await wait_all_tasks_blocked()
    await call()


async def test_only_the_newest_results_are_recorded(shared, autojump_clock, monkeypatch):
    monkeypatch.setattr(shared_calls, "MAX_UNANSWERED", 2)
    work = partial(count, [])
    results = [await shared.join(key, None, work, record_if=bool) for key in "abcba"]
    assert results == [1, 2, 3, 2, 4]


async def test_a_wait_ends_with_the_work_and_starts_none(shared, autojump_clock):
    await shared.wait("key")
    with trio.move_on_after(1):
        await shared.join("key", None, partial(count, []))
    await shared.wait("key")
    assert trio.current_time() == 10
