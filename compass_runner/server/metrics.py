"""Serves `/metrics`, which is one tenant's figures in Prometheus's text format.

Each label is a word of ours or a runner's id, which its token fixes. So a runner can add no series,
and can report false values only in its own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from attrs import Factory, define, frozen
from sqlalchemy import Connection

from ..protocol.figures import BOUNDS, Durations, ReportMetrics
from ..protocol.fleet import RunnerInfo
from ..store import scheduling
from ..store.placement import Lease
from ..store.store import Store
from .router import Router

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_RUNNER_STATES = ("connected", "draining", "away", "lost")
_STEP_STATES = ("waiting", "ready", "running", "done", "failed", "skipped", "cancelled")


@define
class _Tally:
    reconnects: Counter[str] = Factory(Counter)
    # Each runner's latest report, with the epoch of the link that it came on.
    reports: dict[str, tuple[int, ReportMetrics]] = Factory(dict)


class Metrics:
    """Counts what happens on the links of this server, for each tenant."""

    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)

    def enrolled(self, lease: Lease, again: bool) -> None:
        """Count an enroll of a runner that was known as a reconnect."""
        self._tallies[lease.tenant].reconnects[lease.runner_id] += again

    def reported(self, lease: Lease, report: ReportMetrics) -> None:
        """Keep a runner's report, unless its link has been replaced."""
        if self._is_current(lease.runner_id, lease.epoch):
            self._tallies[lease.tenant].reports[lease.runner_id] = lease.epoch, report

    def _is_current(self, runner_id: str, epoch: int) -> bool:
        route = self._router.linked(runner_id)
        return route is not None and route.epoch == epoch

    async def page(self, tenant: str) -> bytes:
        """Return the tenant's page, which includes counts read from the store."""
        runners, step_states = await self._store.read(_stored, tenant)
        tally = self._tallies[tenant]
        reports = {
            runner_id: report
            for runner_id, (epoch, report) in tally.reports.items()
            if self._is_current(runner_id, epoch)
        }
        snapshot = _Snapshot(
            dict(self._router.command_times.get(tenant, {})),
            dict(tally.reconnects),
            reports,
            runners,
            step_states,
        )
        page: bytes = await self._store.run_blocking(snapshot.render)
        return page


def _stored(db: Connection, tenant: str) -> tuple[tuple[RunnerInfo, ...], dict[str, int]]:
    return scheduling.listed(db, tenant), scheduling.step_counts(db, tenant)


@frozen(eq=False)
class _Snapshot:
    """The values for one page. A thread renders them, and also imports the library for that."""

    commands: dict[str, Durations]
    reconnects: dict[str, int]
    reports: dict[str, ReportMetrics]
    runners: tuple[RunnerInfo, ...]
    steps: dict[str, int]

    def render(self) -> bytes:
        from prometheus_client import CollectorRegistry, generate_latest

        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator["Metric"]:
        reports = self.reports.items()
        states = Counter(each.state for each in self.runners)
        yield _histogram(
            "command_seconds", "From queuing a command to its result.", "kind", self.commands
        )
        yield _histogram(
            "lock_wait_seconds",
            "Waits for a container's lock that was taken.",
            "runner",
            {name: report.lock_waits for name, report in reports},
        )
        yield _histogram(
            "slot_wait_seconds",
            "Waits for a provision slot when none was free.",
            "runner",
            {name: report.slot_waits for name, report in reports},
        )
        yield _numbers(
            "spool_backlog_entries",
            "Transcript entries that are not yet stored.",
            "runner",
            {name: report.unsent_entries for name, report in reports},
        )
        yield _numbers(
            "reconnects_total", "Enrolls of a runner that was known.", "runner", self.reconnects
        )
        yield _numbers(
            "sessions",
            "Live sessions, and steps about to start one.",
            "runner",
            {each.runner_id: each.sessions for each in self.runners},
        )
        yield _numbers("runners", "Runners.", "state", {s: states[s] for s in _RUNNER_STATES})
        yield _numbers(
            "steps", "Steps of all plans.", "state", dict.fromkeys(_STEP_STATES, 0) | self.steps
        )


def _numbers(name: str, about: str, label: str, values: dict[str, int]) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"compass_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, about: str, label: str, values: dict[str, Durations]) -> "Metric":
    from prometheus_client.core import HistogramMetricFamily

    family = HistogramMetricFamily(f"compass_{name}", about, labels=[label])
    tops = [*(str(float(top)) for top in BOUNDS), "+Inf"]
    for key, each in values.items():
        buckets = list(zip(tops, accumulate(each.counts), strict=True))
        family.add_metric([key], buckets, each.microseconds / 1e6)
    return family
