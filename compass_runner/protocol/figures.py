"""What only a runner can measure, for its server's metrics."""

from bisect import bisect_left

from attrs import frozen

from .fields import Count, Done, Request

# These are the upper bounds of the buckets, in seconds. One more bucket holds the rest.
BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
BUCKETS = len(BOUNDS) + 1


@frozen
class Durations:
    """A histogram of durations: how many fell in each bucket, and their sum."""

    counts: tuple[Count, ...]
    microseconds: Count

    def __attrs_post_init__(self) -> None:
        if len(self.counts) != BUCKETS:
            raise ValueError(f"expected {BUCKETS} counts")

    @classmethod
    def none(cls) -> "Durations":
        return cls((0,) * BUCKETS, 0)

    def plus(self, seconds: float) -> "Durations":
        """Return a histogram that also counts this duration."""
        counts = list(self.counts)
        counts[bisect_left(BOUNDS, seconds)] += 1
        return Durations(tuple(counts), self.microseconds + round(seconds * 1e6))


@frozen
class ReportMetrics(Request[Done]):
    """Report the backlog now, and the waits since the runner started.

    It needs the `metrics` feature.
    """

    kind = "report_metrics"
    unsent_entries: Count
    lock_waits: Durations
    slot_waits: Durations
