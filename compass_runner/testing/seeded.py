"""Runs a Trio test so that it goes the same way every time."""

import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
import trio.testing

T = TypeVar("T")


def run_seeded(test: Callable[[], Awaitable[T]], seed: int = 0) -> T:
    """Call `trio.run` on a new virtual clock, with the order of tasks fixed by `seed`."""
    # Trio has no public switch for this; these two are what its own Hypothesis support uses.
    scheduler: Any = trio._core._run
    before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = True, random.Random(seed)
    try:
        return trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = before
