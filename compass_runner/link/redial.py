"""Keeps a link up: dial, serve, wait a while, dial again."""

import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import trio

from .errors import LinkError, Replaced, TokenRefused
from .transport import Transport

log = logging.getLogger(__name__)

Dial = Callable[[], AbstractAsyncContextManager[Transport]]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
# A server that accepts and then closes at once must not reset the backoff.
_STABLE_AFTER = 5


async def redial(dial: Dial, serve: Callable[[Transport], Awaitable[None]]) -> NoReturn:
    """Runs until cancelled, or until the server says that coming back is no use."""
    failures = 0
    while True:
        connected_at = None
        try:
            async with dial() as transport:
                connected_at = trio.current_time()
                await serve(transport)
            why = "the server closed the link"
        except (TokenRefused, Replaced):
            raise
        except LinkError as error:
            why = str(error)
        if connected_at is not None and trio.current_time() - connected_at >= _STABLE_AFTER:
            failures = 0
        failures += 1
        if failures.bit_count() == 1:  # The 1st, 2nd, 4th…, so a long outage logs little.
            log.warning("%s; dialling again (attempt %d)", why, failures)
        # Jitter keeps a fleet from coming back in step.
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
        await trio.sleep(pause * random.uniform(0.5, 1))
