"""Posts the events that people must hear of to the URL of `serve --webhook`.

The store queues each such event as it happens, so a plan never waits for a post, and a restart
loses none. A server takes an event for `_LEASE` seconds, posts it, and then either drops it from
the queue or sets the time of its next try. So servers that share a database send it once, unless
one dies between its post and that write. The events of one plan go out in order.
"""

import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._nursery import open_service_nursery
from ..link.errors import DialFailed
from ..link.post import Answer, PostUrl
from ..protocol.notifications import notification
from ..protocol.plans import PlanEvent
from ..protocol.text import span
from ..server.duties import repeat
from ..store import notifications, plans
from ..store.prepared import Row
from ..store.store import Store

log = logging.getLogger(__name__)

_AT_ONCE = 8
_POST_SECONDS, _LEASE = 10, 30
_LONGEST_DELAY, _LONGEST_RETRY_AFTER = 300, 3600
# An event is tried for this long. Events are also queued for this long after the last server with
# a webhook has stopped.
_MAX_AGE = 24 * 3600
_RENEW_EVERY = 3600
_TRIES_IF_REFUSED = 3
_DRAIN, _LAST_WRITE = 3, 2


def next_delay(answer: Answer | None, tries: int) -> float | None:
    """Return the seconds to wait after a post has failed so many times, or None to give up."""
    backoff = min(1 << min(tries - 1, 10), _LONGEST_DELAY)
    if answer is None:
        return backoff
    may_pass = answer.status >= 500 or answer.status in (408, 429)
    if not may_pass and tries >= _TRIES_IF_REFUSED:
        return None
    return max(backoff, min(answer.retry_after, _LONGEST_RETRY_AFTER))


class _Sender:
    def __init__(self, store: Store, url: PostUrl, scope: str) -> None:
        self._store = store
        self._url = url
        self._scope = scope
        self._renew_at = -math.inf
        self._sending = trio.Lock()

    async def subscribe(self) -> None:
        """Have events queued from now on. This does nothing if it was done lately."""
        if trio.current_time() >= self._renew_at:
            until = time.time() + _MAX_AGE
            await self._store.write(notifications.subscribe, self._scope, until)
            self._renew_at = trio.current_time() + _RENEW_EVERY

    async def send_due(self) -> None:
        """Post events until none is due."""
        while True:
            await self.subscribe()
            async with self._sending:
                if not (rows := await self._store.read(notifications.due, time.time(), _AT_ONCE)):
                    return
                failures: list[Exception] = []
                async with trio.open_nursery() as nursery:
                    for row in rows:
                        nursery.start_soon(self._send_or_note, row, failures)
                if failures:
                    raise failures[0]

    async def _send_or_note(self, row: Row, failures: list[Exception]) -> None:
        """An error must not cancel the other posts, which would then be repeated."""
        try:
            await self._send(row)
        except Exception as error:
            failures.append(error)

    async def _send(self, row: Row) -> None:
        store, event = self._store, PlanEvent(row.seq, **row.event)
        if not await store.write(notifications.take, row, time.time() + _LEASE):
            return
        delay: float | None = 0
        try:
            delay = await self._post(row, event)
        except Exception:
            delay = _LEASE
            raise
        finally:
            # After a cancellation, the next server need not wait for the lease to end.
            with trio.move_on_after(_LAST_WRITE, shield=True):
                if delay is None:
                    await store.write(notifications.drop, row)
                else:
                    await store.write(notifications.put_back, row, time.time() + delay)

    async def _post(self, row: Row, event: PlanEvent) -> float | None:
        """Return the seconds until the next try, or None if there is to be none."""
        what = f"the webhook at {self._url.address} did not take {event.kind} of {row.plan_id}"
        if time.time() - event.time > _MAX_AGE:
            log.warning("%s within %s; it is dropped", what, span(_MAX_AGE))
            return None
        body = notification(await self._store.read(plans.info, row.tenant, row.plan_id), event)
        answer, why = None, f"no answer in {_POST_SECONDS} s"
        with trio.move_on_after(_POST_SECONDS):
            try:
                answer = await self._url.post(body)
                why = f"it answered with HTTP {answer.status}"
            except DialFailed as error:
                why = str(error)
        if answer is not None and 200 <= answer.status < 300:
            return None
        if (delay := next_delay(answer, row.tries + 1)) is None:
            log.warning("%s: %s; it is dropped, so check --webhook", what, why)
        else:
            log.warning("%s: %s; next try in %s", what, why, span(delay))
        return delay

    async def drain(self) -> None:
        """Give the posts under way a few seconds to end, and begin no more."""
        with trio.move_on_after(_DRAIN):
            await self._sending.acquire()


@asynccontextmanager
async def open_webhook(store: Store, url: PostUrl, scope: str) -> AsyncIterator[None]:
    """Post the events of the scope's plans while the block runs. A failure is only logged."""
    sender = _Sender(store, url, scope)
    await sender.subscribe()
    async with open_service_nursery() as nursery:
        nursery.start_soon(repeat, store, sender.send_due, notifications.QUEUED)
        yield
        await sender.drain()
