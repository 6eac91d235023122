"""`services-last`."""

import pytest
import trio

from compass_runner._nursery import open_service_nursery
from compass_runner.store import tokens
from compass_runner.store.store import open_store


async def inline(work):
    await trio.lowlevel.checkpoint()
    return work()


async def test_services_last_a_shielded_last_write_is_stored(tmp_path, autojump_clock):
    with trio.CancelScope() as outer:
        async with open_store(tmp_path / "db", inline) as store:
            try:
                outer.cancel()
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(5, shield=True) as last_write:
                    await store.write(tokens.add_tenant, "late")
    assert outer.cancelled_caught
    assert not last_write.cancelled_caught


async def test_services_last_the_blocks_exception_outlives_a_cancellation():
    with pytest.raises(KeyError), trio.CancelScope() as outer:
        async with open_service_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            outer.cancel()
            raise KeyError


async def test_services_end_innermost_first_under_a_cancellation():
    ended = []

    async def serve(name):
        try:
            await trio.sleep_forever()
        finally:
            ended.append(name)

    with trio.CancelScope() as outer:
        async with open_service_nursery() as first, open_service_nursery() as second:
            first.start_soon(serve, "first")
            second.start_soon(serve, "second")
            outer.cancel()
            with trio.move_on_after(5, shield=True):
                await trio.testing.wait_all_tasks_blocked()
            ended.append("block")
    assert ended == ["block", "second", "first"]


async def test_entering_under_a_cancellation_does_not_hang():
    with trio.CancelScope() as outer:
        outer.cancel()
        async with open_service_nursery():
            pytest.fail("the block was entered")
    assert outer.cancelled_caught


async def test_a_crash_of_a_service_and_the_blocks_exception_both_come_out():
    async def crash():
        raise OSError

    with pytest.RaisesGroup(OSError, KeyError, flatten_subgroups=True):
        async with open_service_nursery() as nursery:
            nursery.start_soon(crash)
            try:
                await trio.sleep_forever()
            finally:
                raise KeyError


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, KeyError])
async def test_whatever_the_block_raises_comes_out_bare(kind):
    with pytest.raises(kind):
        async with open_service_nursery(), open_service_nursery():
            raise kind
