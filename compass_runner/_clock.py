"""Measures time limits that survive a pause of this process, and pauses between retries."""

from collections.abc import Awaitable, Callable

import trio

_LONGEST = 0.5
_LATE = 0.25


async def timed_wait(wait: Callable[[], Awaitable[object]], at_most: float) -> float:
    """Wait for `wait`, but only briefly, and return the seconds that count against a limit.

    After a SIGSTOP, every timer is overdue at once, and would fire before we have seen what our
    child processes did in the meantime. So a long wait is made of short ones, and one that ends
    late counts for nothing.
    """
    allowed, began = min(at_most, _LONGEST), trio.current_time()
    with trio.move_on_after(allowed) as scope:
        await wait()
    took = trio.current_time() - began
    if took > allowed + _LATE:
        return 0
    return max(took, allowed) if scope.cancelled_caught else took


def backoff(failures: int, first: float, longest: float) -> float:
    """Return the pause after this many failures in a row. It doubles from `first` to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 32), longest)
