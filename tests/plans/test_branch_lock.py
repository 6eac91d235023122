"""Steps that compete for one branch, with scripted checks on a virtual clock."""

import math
from collections import Counter
from itertools import chain, repeat

import pytest
import trio

from compass_runner.plans.landing import GRACE, BranchLock, land_in_turn
from compass_runner.protocol.workspaces import Merged, Merging


class Branch:
    """Like a real branch, it takes only a merge with its present tip."""

    def __init__(self):
        self.lock = BranchLock()
        self.landed_at = {}
        self.checks = Counter()

    async def step(self, name, checks, push=0, has_check=True):
        """`checks` has the seconds that each merge and check takes. The last one repeats."""
        seconds, onto = chain(checks, repeat(checks[-1])), None

        async def merge_and_check():
            nonlocal onto
            onto = len(self.landed_at)
            self.checks[name] += 1
            await trio.sleep(next(seconds))
            return Merged(Merging.MERGED)

        async def land():
            await trio.sleep(push)
            if onto != len(self.landed_at):
                return None
            self.landed_at[name] = trio.current_time()
            return name

        assert await land_in_turn(self.lock, merge_and_check, land, has_check=has_check) == name


@pytest.mark.parametrize("seconds", [0.1, 3600])
async def test_twenty_steps_need_at_most_two_checks_each(autojump_clock, seconds):
    branch = Branch()
    async with trio.open_nursery() as nursery:
        for name in range(1, 21):
            nursery.start_soon(branch.step, name, [seconds, 1.5 * seconds])
    assert sorted(branch.checks.values()) == [1] + [2] * 19


@pytest.mark.parametrize(("checks", "needed"), [([60], 2), ([10, 90], 4)])
async def test_a_stream_of_quick_steps_does_not_starve_a_slow_check(autojump_clock, checks, needed):
    branch = Branch()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(branch.step, "slow", checks)
        for name in range(1, 200):
            await trio.sleep(3)
            nursery.start_soon(branch.step, name, [0.1])
        assert "slow" in branch.landed_at
    assert branch.checks["slow"] == needed


@pytest.mark.parametrize(
    "hang",
    [([2, math.inf], 0, True), ([math.inf], 0, False), ([2], math.inf, True)],
    ids=["check", "merge", "push"],
)
async def test_never_block_a_step_that_hangs_loses_the_branch_lock(autojump_clock, hang):
    branch = Branch()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(branch.step, "first", [1])
        await trio.sleep(0.5)
        nursery.start_soon(branch.step, "hung", *hang)
        await trio.sleep(3)
        with trio.move_on_after(GRACE + 2 * 2 + 1):
            await branch.step("last", [1])
        nursery.cancel_scope.cancel()
    assert list(branch.landed_at) == ["first", "last"]


async def test_a_step_that_lost_the_lock_does_not_land_under_the_next_holder(autojump_clock):
    branch = Branch()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(branch.step, "late", [GRACE + 1], 0, False)
        await trio.sleep(1)
        await branch.step("next", [3], has_check=False)
    assert (list(branch.landed_at), branch.checks) == (["next", "late"], {"next": 1, "late": 2})


async def test_a_waiter_that_is_cancelled_leaves_the_lock_with_its_holder(autojump_clock):
    lock = BranchLock()
    async with lock.hold(10) as held:
        with trio.move_on_after(5):
            async with lock.hold(10):
                pytest.fail("the lock was held")
        await trio.sleep(60)
        assert held()
