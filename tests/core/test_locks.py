import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner import tracing
from compass_runner.core import ContainerLocks, ProvisionLimit
from compass_runner.testing import run_seeded


@pytest.mark.parametrize("seed", range(20))
def test_trios_lock_is_fair_which_arrival_order_relies_on(seed):
    async def main():
        lock, asked, entered = trio.Lock(), [], []

        async def take(name):
            for turn in range(3):  # A task that has just released the lock goes to the back.
                asked.append((name, turn))
                async with lock:
                    entered.append((name, turn))

        async with trio.open_nursery() as nursery:
            for name in "abcdef":
                nursery.start_soon(take, name)
        assert entered == asked

    run_seeded(main, seed)


async def test_a_cancelled_wait_leaves_no_lock_and_no_slot():
    locks, limit = ContainerLocks(), ProvisionLimit(1)

    async def provision(name):
        async with locks.hold(name), limit.slot():
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        for name in "aab":
            nursery.start_soon(provision, name)
        await wait_all_tasks_blocked()
        assert (len(locks), limit.in_use, limit.full) == (2, 1, True)
        nursery.cancel_scope.cancel()
    assert (len(locks), limit.in_use, limit.full) == (0, 0, False)


async def test_waits_are_traced_by_default(autojump_clock):
    locks, limit = ContainerLocks(), ProvisionLimit(1)

    async def provision(name):
        with tracing.command(name):
            async with locks.hold(name), limit.slot():
                await trio.sleep(1)

    with tracing.record() as trace:
        async with trio.open_nursery() as nursery:
            for name in "aab":
                nursery.start_soon(provision, name)
                await wait_all_tasks_blocked()
    waits = [[(wait.reason, wait.ended) for wait in span.waits] for span in trace.spans]
    assert waits == [[], [("lock", 1), ("slot", 2)], [("slot", 1)]]


async def test_commands_wait_only_for_their_own_container_and_a_slot(autojump_clock):
    locks, limit, ended = ContainerLocks(), ProvisionLimit(2), {}

    async def provision(name):
        async with locks.hold(name[0]), limit.slot():
            await trio.sleep(10)
        ended[name] = trio.current_time()

    async with trio.open_nursery() as nursery:
        for name in "a1", "a2", "b1", "c1":
            nursery.start_soon(provision, name)
            await wait_all_tasks_blocked()
    assert ended == {"a1": 10, "b1": 10, "a2": 20, "c1": 20}
