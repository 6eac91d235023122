"""Repeats background work for as long as a server runs."""

import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from ..protocol.errors import as_refusal
from ..store.store import Store

log = logging.getLogger(__name__)

TICK = 1


async def repeat(
    store: Store,
    duty: Callable[[], Awaitable[object]],
    *topics: str,
    interval: Callable[[], float] = lambda: TICK,
    throttle: bool = False,
) -> NoReturn:
    """Call `duty` whenever one of the topics is announced, or `interval()` seconds pass with none.

    This runs until it is cancelled. An exception from the duty is logged, but not again while the
    same type of exception recurs. With `throttle`, the duty takes at most half of the time.
    """
    failing: type[Exception] | None = None
    with store.changes.watch(*topics) as watch:
        while True:
            began = trio.current_time()
            try:
                await duty()
                failing = None
            except Exception as error:
                if type(error) is not failing:
                    log.error("%s", as_refusal(error, duty.__qualname__).message)
                failing = type(error)
            if throttle:
                await trio.sleep(min(trio.current_time() - began, TICK))
            await watch.wait(interval())
