"""Keeps a link up by dialling again, with exponential backoff, whenever it ends."""

import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import trio

from .._clock import backoff
from .errors import LinkError, Replaced, TokenRefused
from .transport import Transport

log = logging.getLogger(__name__)

Dial = Callable[[], AbstractAsyncContextManager[Transport]]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
# A server that accepts and then closes at once must not reset the backoff.
_STABLE_AFTER = 5


async def redial(dial: Dial, serve: Callable[[Transport], Awaitable[None]]) -> NoReturn:
    """Dial, call `serve` with the transport, and repeat after a pause, until cancelled.

    Raises `TokenRefused` or `Replaced`, since dialling again would not help. Any other `LinkError`
    is logged and retried, and any other exception passes through.
    """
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
        # Only the 1st, 2nd, 4th… failure is logged, so a long outage logs little.
        if failures.bit_count() == 1:
            log.warning("%s; dialling again (attempt %d)", why, failures)
        # Jitter keeps a fleet from reconnecting all at once.
        await trio.sleep(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE) * random.uniform(0.5, 1))
