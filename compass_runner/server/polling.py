"""Lets a client's read wait for news, so that following something takes few requests."""

from collections.abc import Callable
from typing import TypeVar

import trio
from sqlalchemy import Connection

from ..store.store import Store

T = TypeVar("T")
_LONG_POLL = 20


async def long_poll(
    store: Store, topic: str, query: Callable[[Connection], T], *, until: Callable[[T], bool]
) -> T:
    """Read again after each change of the topic, and return the first result that passes `until`.

    If none does within `_LONG_POLL` seconds, the latest result is returned.
    """
    give_up = trio.current_time() + _LONG_POLL
    with store.changes.watch(topic) as watch:
        while True:
            result = await store.read(query)
            if until(result) or trio.current_time() >= give_up:
                return result
            await watch.wait()
