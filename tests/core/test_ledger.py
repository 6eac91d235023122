from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.core import IdReused, Ledger


class Work:
    """Counts its runs, each of which waits for `release` and returns its own number."""

    def __init__(self):
        self.runs, self.release = 0, trio.Event()

    async def __call__(self):
        self.runs += 1
        await self.release.wait()
        return self.runs


async def collect(results, ledger, work, **options):
    results.append(await ledger.once("id", "command", work, **options))


async def test_repeats_during_and_after_a_run_get_its_result():
    ledger, work, results = Ledger(), Work(), []
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(collect, results, ledger, work)
        await wait_all_tasks_blocked()
        work.release.set()
    await collect(results, ledger, work)
    assert results == [1] * 4


async def test_none_is_a_result_like_any_other():
    ledger, runs = Ledger(), []

    async def work():
        runs.append("ran")

    for _ in range(2):
        assert await ledger.once("id", "command", work) is None
    assert runs == ["ran"]


async def test_an_id_with_another_command_is_refused(nursery):
    ledger, work = Ledger(), Work()
    nursery.start_soon(collect, [], ledger, work)
    for _ in "running", "recorded":
        await wait_all_tasks_blocked()
        with pytest.raises(IdReused):
            await ledger.once("id", "another", work)
        work.release.set()


async def test_a_repeat_runs_in_place_of_a_cancelled_run():
    ledger, work, results = Ledger(), Work(), []
    async with trio.open_nursery() as outer:
        async with trio.open_nursery() as first:
            first.start_soon(collect, results, ledger, work)
            await wait_all_tasks_blocked()
            outer.start_soon(collect, results, ledger, work)
            await wait_all_tasks_blocked()
            first.cancel_scope.cancel()
        work.release.set()
    assert results == [2]


async def test_an_exception_is_not_recorded():
    async def fail():
        raise OSError

    ledger = Ledger()
    with pytest.raises(OSError):
        await ledger.once("id", "command", fail)
    assert (ledger.running, ledger.recorded) == (0, 0)


async def test_a_result_that_is_not_recorded_reaches_only_the_repeats_that_wait():
    ledger, work, results = Ledger(), Work(), []
    ask = partial(collect, results, ledger, work, record_if=lambda result: False)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
        await wait_all_tasks_blocked()
        work.release.set()
    await ask()
    assert results == [1, 1, 2]


async def test_the_ledger_is_bounded_and_keeps_what_runs(nursery):
    ledger, slow, quick = Ledger(capacity=2), Work(), Work()
    quick.release.set()
    nursery.start_soon(ledger.once, "slow", None, slow)
    await wait_all_tasks_blocked()
    for request_id in "abcde":
        await ledger.once(request_id, None, quick)
    assert (ledger.running, ledger.recorded) == (1, 2)
    slow.release.set()
    assert await ledger.once("slow", None, slow) == 1
    assert (slow.runs, quick.runs) == (1, 5)
