"""Repeats a call to a runner after a transient error."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .._clock import backoff
from ..protocol.errors import CompassError

T = TypeVar("T")

# How many seconds to wait after a transient error.
RETRY_DELAY = 1
_LONGEST_DELAY = 8
_TRIES = 3


def cause_of(message: str) -> str:
    """Return an error's message without the times and temporary names that differ in each try."""
    return re.sub(r"\d+|tmp_\S+", "", message)


async def pause_before_retry(failures: int = 1) -> None:
    """Wait after this many transient errors in a row."""
    await trio.sleep(backoff(failures, RETRY_DELAY, _LONGEST_DELAY))


async def retry_transient(ask: Callable[[], Awaitable[T]]) -> T:
    """Try `ask` often enough to get past a runner's restart, and then raise its last error.

    The number of tries is limited because the runner may never come back.
    """
    for _ in range(_TRIES - 1):
        try:
            return await ask()
        except CompassError as error:
            if not error.code.transient:
                raise
        await pause_before_retry()
    return await ask()
