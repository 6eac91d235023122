import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families
from trio.testing import wait_all_tasks_blocked

from compass_runner.core import ContainerLocks
from compass_runner.link.listen import HttpRequest
from compass_runner.protocol.figures import BUCKETS, Durations, ReportMetrics
from compass_runner.runner.reporting import PERIOD, Waits, report
from compass_runner.server.endpoints import Endpoints
from compass_runner.store.tokens import Identity

from ..server.support import world  # noqa: F401
from ..store.support import database, empty_database, store  # noqa: F401

NO_WAITS = {"counts": [0] * BUCKETS, "microseconds": 0}
FIGURES = {"unsent_entries": 7, "lock_waits": NO_WAITS, "slot_waits": NO_WAITS}


def samples(text):
    """Each value, by its name and then its labels' values."""
    return {
        (each.name.removeprefix("compass_"), *each.labels.values()): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


async def get(server, identity):
    endpoints = Endpoints(server)
    token = identity and endpoints.invite(identity)
    return await endpoints.route(HttpRequest("GET", "/x/metrics", token))


async def scrape(server, tenant="default"):
    return samples((await get(server, Identity(tenant))).body.decode())


@pytest.mark.parametrize("who", [None, Identity(runner_id="r1")])
async def test_it_needs_a_client_token(world, who):  # noqa: F811
    assert (await get(world.server, who)).status == 401


async def test_a_tenant_sees_its_own_figures_alone(world, autojump_clock):  # noqa: F811
    await world.runner()
    runner = await world.runner()
    await world.session(runner)
    waits = {"counts": [1, 0, 2, 0, 0, 0, 0, 0, 0, 1], "microseconds": 400_000_000}
    await runner.call("report_metrics", **FIGURES | {"lock_waits": waits})
    assert {
        ("command_seconds_count", "start"): 1,
        ("reconnects_total", "r1"): 1,
        ("spool_backlog_entries", "r1"): 7,
        ("lock_wait_seconds_count", "r1"): 4,
        ("lock_wait_seconds_sum", "r1"): 400,
        ("sessions", "r1"): 1,
        ("runners", "connected"): 1,
    }.items() <= (await scrape(world.server)).items()
    others = await scrape(world.server, "other")
    assert {key[0] for key in others} == {"runners", "steps"}
    assert not any(others.values())


async def test_a_report_is_checked_and_ends_with_its_link(world, autojump_clock):  # noqa: F811
    runner = await world.runner()
    await runner.call("report_metrics", **FIGURES)
    for bad in {"unsent_entries": -1}, {"slot_waits": NO_WAITS | {"counts": [0] * 99}}:
        reply = await runner.call("report_metrics", **FIGURES | bad)
        assert reply["error"]["code"] == "INVALID_ARGUMENT"
    assert (await scrape(world.server))["spool_backlog_entries", "r1"] == 7
    await runner.transport.close(1000, "")
    await trio.sleep(3)
    found = await scrape(world.server)
    assert ("spool_backlog_entries", "r1") not in found
    assert found["runners", "away"] == 1


async def test_a_runner_reports_only_changes(nursery, autojump_clock):
    sent, backlog = [], 0

    class Link:
        async def call(self, body):
            sent.append(body.unsent_entries)

    none = Durations.none()
    nursery.start_soon(report, Link(), lambda: ReportMetrics(backlog, none, none))
    await trio.sleep(10 * PERIOD)
    backlog = 3
    await trio.sleep(10 * PERIOD)
    assert sent == [0, 3]


async def test_only_a_lock_that_was_taken_counts_as_a_wait(autojump_clock):
    waits = Waits("lock")
    locks = ContainerLocks(time_wait=waits.timing)

    async def hold():
        async with locks.hold("web"):
            await trio.sleep(2)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hold)
        await wait_all_tasks_blocked()
        nursery.start_soon(hold)
    assert waits.so_far == Durations((0, 0, 0, 0, 0, 1, 0, 0, 0, 0), 2_000_000)
