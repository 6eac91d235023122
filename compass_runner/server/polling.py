"""Lets a client's read wait for news, so that following something takes few requests."""

import math
from collections.abc import Callable
from typing import TypeVar

import trio
from sqlalchemy import Connection

from ..store.changes import BACKSTOP
from ..store.store import Store

T = TypeVar("T")
_LONG_POLL = 20


async def long_poll(
    store: Store,
    topic: str | tuple[str, ...],
    query: Callable[[Connection], T],
    *,
    until: Callable[[T], bool],
    seconds: float = math.inf,
) -> T:
    """Read again after each change of the topic, and return the first result that passes `until`.

    If none does within `seconds`, or at most `_LONG_POLL`, the latest result is returned.
    """
    give_up = trio.current_time() + min(seconds, _LONG_POLL)
    with store.changes.watch(*([topic] if isinstance(topic, str) else topic)) as watch:
        while True:
            result = await store.read(query)
            if until(result) or trio.current_time() >= give_up:
                return result
            await watch.wait(min(max(give_up - trio.current_time(), 0), BACKSTOP))
