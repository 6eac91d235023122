"""How open pages share their refreshes, on a virtual clock."""

from functools import partial

import pytest
import trio

from compass_runner.store.changes import Changes
from compass_runner.web.pages.live import LiveViews
from compass_runner.web.pages.view import Loaded


class Page:
    def __init__(self, views, key="page", cost=0.005):
        self.views, self.key, self.cost = views, key, cost
        self.value, self.loads = 0, 0

    async def load(self):
        self.loads += 1
        value = self.value
        await trio.sleep(self.cost)
        return Loaded({"value": value}, (self.key,))

    def change(self, *, announced=True):
        self.value += 1
        self.views.changes.wake([self.key] * announced)

    def follow(self):
        async def render(context):
            return str(context["value"]).encode()

        return self.views.follow(self.key, self.load, render)

    async def watch(self, seen, task_status=trio.TASK_STATUS_IGNORED):
        with trio.CancelScope() as scope, self.follow() as follower:
            task_status.started(scope)
            while True:
                seen.append(int(await follower.next_event()))


@pytest.fixture
def page():
    return Page(LiveViews(Changes(), trio.current_time))


async def test_a_hundred_followers_share_each_load(page, nursery, autojump_clock):
    seen = [[] for _ in range(100)]
    for each in seen:
        nursery.start_soon(page.watch, each)
    await trio.sleep(0.9)
    page.loads = 0
    page.change()
    await trio.sleep(0.9)
    assert (seen, page.loads) == ([[0, 1]] * 100, 1)


async def test_one_that_stops_reading_delays_nobody_and_then_skips(page, nursery, autojump_clock):
    seen = []
    with page.follow() as stalled:
        assert await stalled.next_event() == b"0"
        await nursery.start(page.watch, seen)
        for _ in range(3):
            await trio.sleep(0.5)
            page.change()
        await trio.sleep(0.5)
        assert (seen, await stalled.next_event()) == ([0, 1, 2, 3], b"3")


@pytest.mark.parametrize("delay", [0, 0.001, 0.1, 0.253, 0.3, 0.6])
async def test_no_change_is_lost_when_the_one_that_loads_leaves(
    page, nursery, autojump_clock, delay
):
    leader, seen = await nursery.start(page.watch, []), []
    await nursery.start(page.watch, seen)
    await trio.sleep(delay)
    page.change()
    await trio.sleep(0.002)
    leader.cancel()
    await trio.sleep(0.6)  # That is too soon for it to look unasked.
    assert seen[-1] == 1


async def test_a_change_that_nobody_announces_is_found(page, nursery, autojump_clock):
    first, newcomer = [], []
    await nursery.start(page.watch, first)
    await trio.sleep(0.9)
    page.change(announced=False)
    await trio.sleep(1.1)
    page.change(announced=False)
    await nursery.start(page.watch, newcomer)
    await trio.sleep(0.3)
    assert (first, newcomer) == ([0, 1, 2], [2])


async def test_many_views_keep_to_the_budget_and_leave_nothing(autojump_clock):
    views = LiveViews(Changes(), trio.current_time)
    pages = [Page(views, str(number)) for number in range(100)]
    with trio.move_on_after(120):
        async with trio.open_nursery() as nursery:
            for page in pages:
                nursery.start_soon(partial(page.watch, []))
            while True:
                await trio.sleep(0.1)
                for page in pages:
                    page.change()
    loads = [page.loads - 1 for page in pages]  # The cost of the first is not known beforehand.
    assert min(loads) >= 10
    assert sum(loads) * 0.005 <= 0.05 * (120 + 5) + 0.005
    assert not views._views and not views.changes._watches


async def test_a_newcomer_does_not_queue_and_those_who_leave_free_their_turns(autojump_clock):
    views, seen = LiveViews(Changes(), trio.current_time), []
    slow, quick = [Page(views, str(n), cost=2) for n in range(25)], Page(views)
    async with trio.open_nursery() as nursery:
        scopes = [await nursery.start(page.watch, []) for page in slow]
        await trio.sleep(3)
        await nursery.start(quick.watch, seen)
        await trio.sleep(0.1)
        assert seen == [0]
        for scope in scopes:
            scope.cancel()
        quick.change()
        await trio.sleep(3)
        assert seen == [0, 1]
        nursery.cancel_scope.cancel()
