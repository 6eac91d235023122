"""Times a runner's waits, and tells the server its figures now and then."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import trio

from .. import tracing
from ..link.link import Link
from ..protocol.errors import CompassError
from ..protocol.figures import Durations, ReportMetrics
from .uplink import CALL_TIMEOUT

PERIOD = 5


class Waits:
    """Traces and adds up the waits for one kind of thing, and knows which tasks are waiting."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self.so_far = Durations.none()
        # This maps each waiting task, oldest first, to the container if it waits for a lock.
        self.tasks: dict[trio.lowlevel.Task, Hashable] = {}

    @contextmanager
    def timing(self, container: Hashable = None) -> Iterator[None]:
        """Count the block as one wait of the current task."""
        began, task = trio.current_time(), trio.lowlevel.current_task()
        self.tasks[task] = container
        try:
            with tracing.waiting(self._reason):
                yield
        finally:
            del self.tasks[task]
            self.so_far = self.so_far.plus(trio.current_time() - began)


async def report(link: Link, measure: Callable[[], ReportMetrics]) -> None:
    """Send the figures when they have changed, until the server refuses or ignores a report.

    That only ends the reports, since metrics are not worth dropping a link for.
    """
    sent = None
    with suppress(CompassError, trio.TooSlowError):
        while True:
            if (figures := measure()) != sent:
                with trio.fail_after(CALL_TIMEOUT):
                    await link.call(figures)
                sent = figures
            await trio.sleep(PERIOD)
