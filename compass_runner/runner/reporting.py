"""Times a runner's waits, and tells the server its figures now and then."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from ..link.link import Link
from ..protocol.errors import CompassError
from ..protocol.figures import Durations, ReportMetrics
from .uplink import CALL_TIMEOUT

PERIOD = 5


class Waits:
    """Adds up how long one kind of wait has taken. `tasks` are those that are in it now."""

    def __init__(self) -> None:
        self.so_far = Durations.none()
        self.tasks: set[trio.lowlevel.Task] = set()

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = trio.current_time()
        self.tasks.add(task := trio.lowlevel.current_task())
        try:
            yield
        finally:
            self.tasks.remove(task)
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
