import json

import pytest

from compass_runner.protocol.api import TurnEnd
from compass_runner.protocol.calls import NewEntry
from compass_runner.protocol.commands import SessionStatus, State
from compass_runner.store import placement, turns
from compass_runner.store.tokens import Identity

from .support import begin, commit, enroll, entry, refused, row, stored, types

LIVE = (SessionStatus("s", "c", State.READY),)


@pytest.fixture
async def lease(store):
    lease, _, _ = await enroll(store)
    await begin(store, lease)
    return lease


async def test_a_new_lifetime_is_numbered_after_the_stored_entries(store, lease):
    await commit(store, lease, entry(1), entry(2, "lifetime_end"))
    await store.write(placement.bind, lease, "c", "s")
    await commit(store, lease, entry(1, "note", life="b"))
    assert [each.entry_seq for each in await stored(store)] == [1, 2, 3]
    assert await types(store) == ["output", "lifetime_end", "note"]


async def test_a_batch_that_overlaps_stores_only_what_is_new(store, lease):
    await commit(store, lease, entry(1), entry(2))
    await commit(store, lease, entry(2), entry(3))
    assert (await row(store)).last_seq == 3


async def test_keys_are_checked_before_the_base_is_added(store, lease):
    old = entry(1), entry(2, "lifetime_end")
    await commit(store, lease, *old)
    await store.write(placement.bind, lease, "c", "s")
    await commit(store, lease, *old)
    session = await row(store)
    assert (session.last_seq, session.held) == (2, True)


@pytest.mark.parametrize(
    "bad",
    [
        [entry(3)],
        [entry(1, life="b")],
        [NewEntry(2, "{", "k", False)],
        [NewEntry(2, "[]", "k", False)],
        [NewEntry(2, '{"type": 1}', "k", False)],
        [entry(2, "lifetime_end"), entry(3)],
    ],
    ids=["hole", "repeat", "not-json", "not-an-object", "no-type", "after-the-end"],
)
async def test_a_bad_entry_stores_none_of_its_batch(store, lease, bad):
    with refused("INVALID_ARGUMENT", "entry_seq"):
        await commit(store, lease, entry(1), *bad)
    await commit(store, lease, entry(1))
    assert await types(store) == ["output"]


async def test_a_late_write_from_a_replaced_link_changes_nothing(store, lease):
    await commit(store, lease, entry(1))
    await enroll(store, sessions=LIVE)
    before = await row(store)
    with refused("UNAVAILABLE"):
        await store.write(placement.bind, lease, "c", "s")
    with refused("UNAVAILABLE"):
        await commit(store, lease, entry(2))
    assert await row(store) == before


async def test_one_lifetime_another_runner_binds_only_after_the_end_is_stored(store, lease):
    other, _, _ = await enroll(store, "r2", containers=("d",))
    await commit(store, lease, entry(1))
    before = await row(store)
    with refused("PERMISSION_DENIED"):
        await store.write(placement.bind, other, "d", "s")
    assert await row(store) == before
    await commit(store, lease, entry(2, "lifetime_end"))
    await store.write(placement.bind, other, "d", "s")
    assert (await row(store)).runner_id == "r2"
    with refused("PERMISSION_DENIED"):
        await commit(store, lease, entry(1, life="late"))


async def test_a_runner_that_a_session_has_left_may_only_repeat_itself(store, lease):
    other, _, _ = await enroll(store, "r2", containers=("d",))
    old = entry(1), entry(2, "lifetime_end")
    await commit(store, lease, *old)
    await store.write(placement.bind, other, "d", "s")
    before = await row(store)
    await commit(store, lease, *old)
    for offered in [(), (*old, entry(3))]:
        with refused("PERMISSION_DENIED"):
            await commit(store, lease, *offered)
    assert await row(store) == before


async def test_a_runner_may_commit_after_its_container_is_removed(store, lease):
    await store.write(placement.drop_container, "default", "c", "r1")
    await commit(store, lease, entry(1, "lifetime_end"))
    assert not (await row(store)).held


async def test_an_ended_lifetime_takes_repeats_but_nothing_new(store, lease):
    await commit(store, lease, entry(1, "lifetime_end"))
    await commit(store, lease, entry(1, "lifetime_end"))
    with refused("PERMISSION_DENIED"):
        await commit(store, lease, entry(2))


async def test_a_container_keeps_its_first_place(store, lease):
    await store.write(placement.place_container, Identity(), "c", "r2")
    assert (await store.read(placement.find_container, "default", "c")).runner_id == "r1"


async def test_reconcile_writes_the_ends_that_a_lost_session_lacks(store, lease):
    done = entry(2, "turn_end", turn_id="done", stop_reason="end_turn", exit_code=0)
    running = entry(3, "prompt", turn_id="running")
    await commit(store, lease, entry(1, "prompt", turn_id="done"), done, running)
    await store.write(turns.note_accepted, "default", "s", "queued")
    await enroll(store, boot="b2")
    assert (await types(store))[3:] == ["lost", "turn_end", "turn_end", "lifetime_end"]
    ends = [json.loads(each.entry_json) for each in (await stored(store))[4:6]]
    assert [end["cause"] for end in ends] == ["runner", "runner"]
    assert turns.outcome(await store.read(turns.find, "s", "done")) == TurnEnd("end_turn", 0)
    assert turns.outcome(await store.read(turns.find, "s", "queued")).stop_reason == "error"
    session = await row(store)
    assert (session.held, session.errored) == (False, True)


@pytest.mark.parametrize(
    "hello",
    [
        {"sessions": LIVE, "spooled": ()},
        {"boot": "b2", "spooled": ("s",)},
        {"starting": {"s"}, "spooled": ()},
        {},
    ],
    ids=["live", "spooled", "starting", "same-process-and-spool-unknown"],
)
async def test_reconcile_leaves_a_session_that_may_still_write(store, lease, hello):
    await commit(store, lease, entry(1))
    newer, known, disowned = await enroll(store, **hello)
    assert (known, disowned) == (True, ())
    await commit(store, newer, entry(2))
    assert await types(store) == ["output", "output"]


async def test_reconcile_disowns_a_live_session_that_is_not_held(store, lease):
    await commit(store, lease, entry(1))
    await enroll(store, boot="b2")
    _, _, disowned = await enroll(store, boot="b1", sessions=LIVE)
    assert disowned == ("s",)


async def test_reconcile_takes_back_a_new_session_that_started_after_its_release(store, lease):
    await enroll(store, spooled=())
    assert not (await row(store)).held
    assert (await enroll(store, "r2", sessions=LIVE))[2] == ("s",)
    assert (await enroll(store, sessions=LIVE, spooled=("s",)))[2] == ()
    session = await row(store)
    assert (session.held, session.errored) == (True, False)
