import time

import pytest
from sqlalchemy import func, select

from compass_runner.store import archive, schema, sessions

from .support import begin, commit, enroll, entry, row, stored


@pytest.fixture
async def lease(store):
    lease, _, _ = await enroll(store)
    await begin(store, lease)
    return lease


def count(db, table):
    return db.scalar(select(func.count()).select_from(table))


async def test_a_page_is_bounded_but_never_empty(store, lease):
    sizes = [100_000, 100_000, 100_000, 500_000]
    await commit(store, lease, *(entry(n, text="x" * size) for n, size in enumerate(sizes, 1)))
    pages = [await store.read(archive.page, "s", after, 4) for after in (0, 2, 3, 4)]
    assert [[each.entry_seq for each in page] for page in pages] == [[1, 2], [3], [4], []]


async def test_a_checkpoint_archives_what_is_before_it(store, lease):
    await commit(store, lease, entry(1), entry(2), entry(3, checkpoint=True), entry(4))
    assert (await row(store)).archived_seq == 2
    assert await store.read(count, schema.entries) == 2


async def test_reading_from_anywhere_joins_segments_and_tail(store, lease):
    written = [entry(n, text=f"é\0\n{n}", checkpoint=n % 4 == 0) for n in range(1, 15)]
    for each in written:
        await commit(store, lease, each)
    assert await store.read(count, schema.segments) == 3
    expected = [(each.entry_seq, each.entry_json, each.checkpoint) for each in written]
    for after in range(16):
        found = await stored(store, after=after)
        assert [(e.entry_seq, e.entry_json, e.checkpoint) for e in found] == expected[after:]


async def test_a_long_tail_is_archived_without_a_checkpoint(store, lease):
    written = [entry(n, text=str(n % 10) * 100_000) for n in range(1, 51)]
    await commit(store, lease, *written)
    assert (await row(store)).tail_size <= 4 * 2**20
    assert [each.entry_json for each in await stored(store)] == [e.entry_json for e in written]


async def test_a_repeat_is_known_after_its_entry_is_archived(store, lease):
    await commit(store, lease, entry(1), entry(2, checkpoint=True))
    await commit(store, lease, entry(1))
    assert (await row(store)).last_seq == 2


async def test_prune_deletes_all_of_an_old_session(store, lease):
    prompt = entry(1, "prompt", turn_id="t")
    await commit(store, lease, prompt, entry(2, "lifetime_end", checkpoint=True))
    assert await store.write(sessions.prune_some, "default", time.time() + 1) == 1
    for name in ("sessions", "entries", "entry_keys", "segments", "turns"):
        assert await store.read(count, schema.metadata.tables[name]) == 0


async def test_prune_spares_the_held_the_recent_and_other_tenants(store, lease):
    assert await store.write(sessions.prune_some, "default", time.time() + 1) == 0
    await commit(store, lease, entry(1, "lifetime_end"))
    assert await store.write(sessions.prune_some, "default", time.time() - 60) == 0
    assert await store.write(sessions.prune_some, "other", time.time() + 1) == 0


async def test_reading_backwards_from_anywhere_joins_tail_and_segments(store, lease):
    sizes = [0, 0, 0, 300_000, 0, 200_000, 200_000, 0, 0]
    for n, size in enumerate(sizes, 1):
        await commit(store, lease, entry(n, text="x" * size, checkpoint=n in (3, 6)))
    for last in range(10):
        found = []
        while page := await store.read(archive.page_ending_at, "s", last - len(found)):
            assert len(page) == 1 or sum(len(each.entry_json) for each in page) < 300_000
            found = page + found
        assert found == (await stored(store))[:last]
