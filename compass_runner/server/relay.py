"""Carries commands to runners whose links other servers hold, through rows in the store.

The server that has the command posts it as a row. The server that has the link takes the row,
passes the command on, and writes the reply into the row. The first server reads the reply and
deletes the row. Every server plays both parts, in one loop.

A command stays in its route until it is answered, by whichever way. If its runner moves to another
server meanwhile, it is sent there too, and the runner's ledger runs it once.
"""

import itertools
import json
from contextlib import suppress
from typing import Any

import trio

from ..link.calls import Pending
from ..protocol import frames
from ..protocol.errors import CompassError
from ..store import relays
from ..store.prepared import Row
from ..store.store import Store
from .duties import TICK, repeat
from .router import Route, Router

_FIRST_INTERVAL = 0.02


class Relay:
    def __init__(self, store: Store, router: Router, server_id: str) -> None:
        self._store = store
        self._router = router
        self._id = server_id
        self._interval: float = TICK
        self._numbers = itertools.count(1)
        self._posted: dict[Pending[Any], int] = {}
        # These are the commands that we are passing on, each with its reply once that has come.
        self._taken: dict[relays.Key, str | None] = {}

    @property
    def in_use(self) -> bool:
        """Return whether this server has posted a command that is unanswered."""
        return bool(self._posted)

    async def run(self) -> None:
        """Relay in both directions until cancelled. An outage of the store is waited out."""
        topics = relays.topic(self._id), "runners"
        async with trio.open_nursery() as nursery:

            async def relay() -> None:
                with suppress(CompassError):  # The store is away, which is logged elsewhere.
                    await self._take(nursery)
                    # On SQLite nobody tells us of a reply, so look often at first.
                    posted = await self._exchange()
                    self._interval = _FIRST_INTERVAL if posted else min(self._interval * 1.5, TICK)

            await repeat(self._store, relay, *topics, interval=lambda: self._interval)

    async def _take(self, nursery: trio.Nursery) -> None:
        """Begin to pass on the new commands that others have posted for our runners."""
        if not any(route.connected for route in self._router):
            return
        rows = await self._store.read(relays.inbound, self._id, set(self._taken))
        # All are decided at once, or a link that attached midway would get the later ones first.
        for row, route in [(row, self._router.linked(row.runner_id)) for row in rows]:
            if route is not None:
                self._taken[row.origin, row.seq] = None
                await nursery.start(self._pass_on, route, row)

    async def _pass_on(self, route: Route, row: Row, task_status: trio.TaskStatus[None]) -> None:
        asked = frames.read(json.loads(row.frame), frames.RUNNER)
        assert isinstance(asked, frames.Asked | frames.Malformed)
        task_status.started()  # The next is queued behind this one: there is no checkpoint between.
        kind, outcome = "error", object()
        try:
            if isinstance(asked, frames.Malformed):  # A newer release has posted it.
                raise asked.error
            if row.boot_id != route.boot_id:
                raise route.restarted()
            kind = asked.body.kind
            outcome = await self._router.call(route.runner_id, asked.body, asked.id)
        except CompassError as error:
            outcome = error
        self._taken[row.origin, row.seq] = frames.write_reply("request_id", asked.id, kind, outcome)
        self._store.changes.wake([relays.topic(self._id)])

    async def _exchange(self) -> bool:
        """Read replies, post commands, and write replies. Returns whether anything was posted."""
        stored = await self._store.read(relays.outbound, self._id) if self._posted else {}
        posts, waiting = [], {}
        for route in self._router:
            for request_id, pending in route.calls.items() if route.connected is None else ():
                if not (route.elsewhere or pending in self._posted):
                    continue
                seq = self._posted.get(pending) or next(self._numbers)
                if reply := stored.get(seq):
                    route.calls.resolve(frames.Answered(request_id, json.loads(reply)))
                    continue
                waiting[pending] = seq
                if seq not in stored:
                    post = {"runner_id": route.runner_id, "boot_id": route.boot_id}
                    posts.append({"seq": seq, "frame": pending.frame, **post})
        withdrawn = stored.keys() - waiting.values()
        replies = {key: reply for key, reply in self._taken.items() if reply}
        self._posted |= waiting  # This comes first, as a write that fails may still be stored.
        if posts or withdrawn or replies:
            await self._store.write(relays.exchange, self._id, posts, withdrawn, replies)
        self._posted = waiting
        for key in replies:
            del self._taken[key]
        return bool(posts)
