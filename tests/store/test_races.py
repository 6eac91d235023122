"""Two servers' stores on one PostgreSQL database, with real threads and real locks."""

import threading
from functools import partial

import outcome
import pytest
import trio
from sqlalchemy import text

from compass_runner.protocol.calls import Enroll
from compass_runner.protocol.errors import CompassError
from compass_runner.server import transactions
from compass_runner.store import placement, supplies, tokens, transcripts
from compass_runner.store.database import exclusive

from ..waiting import eventually
from .support import begin, commit, enroll, entry, refused, row, stored, types

pytestmark = pytest.mark.slow

WAITING = text(
    "SELECT count(*) FROM pg_stat_activity"
    " WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


@pytest.fixture
async def lease(one):
    lease, _, _ = await enroll(one)
    await begin(one, lease)
    await commit(one, lease, entry(1))
    return lease


async def race(one, first, two, second):
    """Run `second` while `first` is done but not committed. Gives the outcome of `second`."""
    written, continue_plan, ended = threading.Event(), threading.Event(), []

    def write_and_wait(db):
        first(db)
        written.set()
        assert continue_plan.wait(30)

    async def follow():
        ended.append(await outcome.acapture(two.write, second))

    async def waits_or_has_ended():
        return ended or await one.read(lambda db: db.scalar(WAITING))

    async with trio.open_nursery() as nursery:
        try:
            nursery.start_soon(one.write, write_and_wait)
            await eventually(written.is_set)
            nursery.start_soon(follow)
            await eventually(waits_or_has_ended)
        finally:
            continue_plan.set()
    return ended[0]


def binding(lease, container="c"):
    return lambda db: placement.bind(db, lease, container, "s")


def appending(lease, *entries):
    return lambda db: transcripts.commit(db, lease, "s", entries)


def enrolling(runner):
    return lambda db: transactions.enroll(
        db, "default", Enroll(runner, "b1", (), (), ()), (), "server"
    )


async def test_a_bind_counts_the_append_that_it_overlaps(one, two, lease):
    (await race(one, appending(lease, entry(2, "lifetime_end")), two, binding(lease))).unwrap()
    assert (await row(two)).base == 2
    await commit(two, lease, entry(1, "note", life="b"))
    assert await types(two) == ["output", "lifetime_end", "note"]


async def test_an_append_sees_the_bind_that_it_overlaps(one, two, lease):
    late = await race(one, binding(lease), two, appending(lease, entry(2)))
    with refused("INVALID_ARGUMENT", "the next is 1"):
        late.unwrap()
    assert (await row(two)).last_seq == 1


async def test_of_two_runners_that_bind_at_once_one_is_refused(one, two, lease):
    other, _, _ = await enroll(two, "r2", containers=("d",))
    await commit(one, lease, entry(2, "lifetime_end"))
    late = await race(one, binding(lease), two, binding(other, "d"))
    with refused("PERMISSION_DENIED"):
        late.unwrap()
    assert (await row(two)).runner_id == "r1"


async def test_a_batch_sent_to_two_servers_at_once_is_stored_once(one, two, lease):
    batch = appending(lease, entry(2), entry(3))
    (await race(one, batch, two, batch)).unwrap()
    assert [each.entry_seq for each in await stored(two)] == [1, 2, 3]


async def test_an_append_sees_the_enroll_that_it_overlaps(one, two, lease):
    late = await race(one, enrolling("r1"), two, appending(lease, entry(2)))
    with refused("UNAVAILABLE", "superseded"):
        late.unwrap()


async def test_a_new_runner_that_enrolls_twice_at_once_gets_two_epochs(one, two):
    lease, known, _ = (await race(one, enrolling("new"), two, enrolling("new"))).unwrap()
    assert (lease.epoch, known) == (2, True)


async def test_two_tenants_cannot_take_one_runner_id_at_once(one, two):
    a, b = (
        partial(tokens.create, token=name, identity=tokens.Identity(name, runner_id="r"))
        for name in "ab"
    )
    late = await race(one, a, two, b)
    with refused("FAILED_PRECONDITION", "another tenant's"):
        late.unwrap()


async def test_gapless_however_binds_and_appends_fall(one, two, lease):
    acknowledged = [entry(1).entry_json]

    async def append(each):
        try:
            await commit(one, lease, each)
        except CompassError as error:  # The bind came first.
            assert error.code == "INVALID_ARGUMENT"
        else:
            acknowledged.append(each.entry_json)

    for life in range(100):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(append, entry(2, life=f"old{life}", text=f"last of {life}"))
            nursery.start_soon(two.write, binding(lease))
        await commit(two, lease, first := entry(1, life=life, text=f"first of {life}"))
        acknowledged.append(first.entry_json)
    found = [(each.entry_seq, each.entry_json) for each in await stored(one)]
    assert found == list(enumerate(acknowledged, 1))


async def test_the_loser_of_a_deadlock_is_run_again(one, two):
    both_hold_one, runs = threading.Barrier(2, timeout=30), []

    def cross(db, mine, theirs):
        runs.append(mine)
        exclusive(db, mine)
        if runs.count(mine) == 1:
            both_hold_one.wait()
        exclusive(db, theirs)
        tokens.add_tenant(db, mine)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(one.write, cross, "a", "b")
        nursery.start_soon(two.write, cross, "b", "a")
    assert len(runs) > 2
    assert (await one.read(supplies.versions)).keys() == {"a", "b"}
