"""Particular races, end to end."""

import pytest
import trio

from compass_runner.testing import run_seeded

from ..store.support import refused, row
from .cluster import open_cluster


@pytest.mark.parametrize("container", ["a", "b", "c"], ids=["same", "neighbour", "other-runner"])
def test_bind_after_accept_a_refused_resume_leaves_no_hole(empty_database, container):
    async def scenario():
        async with open_cluster(empty_database) as cluster:
            client = cluster.client
            session = await client.start("a")
            turn = await client.prompt(session, "echo before; sleep 2; echo after")
            await trio.sleep(1)
            before = await row(cluster.store, session)
            assert before.last_seq == 3
            with refused("ALREADY_RUNNING"):
                await client.resume(session, container=container)
            assert await row(cluster.store, session) == before
            assert cluster.seen["bind_lifetime"] == 0
            assert (await client.wait(session, turn)).exit_code == 0
            entries = [each async for each in client.transcript(session)]
            assert [each.seq for each in entries] == [1, 2, 3, 4, 5]
            assert [each.data["text"] for each in entries[2:4]] == ["before\n", "after\n"]

    run_seeded(scenario)


def test_a_move_that_overtakes_the_last_acknowledgement_sets_nothing_aside(empty_database, caplog):
    async def scenario():
        async with open_cluster(empty_database) as cluster:
            session = await cluster.client.start("a")
            await cluster.uploaded()
            cluster.lose_reply("commit_transcript", 2)
            await cluster.client.stop(session)
            await cluster.client.resume(session, container="c")
            assert not cluster.server.runners.is_linked("r1")
            await cluster.uploaded()
            assert not [path for path in cluster.harnesses["r1"].spool.rglob("*") if path.is_file()]
            assert not caplog.records

    run_seeded(scenario)
