"""Keeps open pages up to date, at a cost that does not grow with their number.

Each tenant has one `LiveViews`, in which those who show the same URL share a `_SharedView`. That
has no task of its own. Whichever follower needs a newer version takes the lock, waits for a change
and renders, and the others find that version when their turn comes. Each sends outside the lock, so
one that stops reading delays nobody, and when it reads again it gets only the newest version.

A tenant's views draw on one budget of processor time, so when many change at once they are
refreshed less often. A load for a new follower does not wait for that, as a whole page does not.
"""

import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager

import trio

from ...store.changes import Changes, Watch
from .view import Context, Loaded

Load = Callable[[], Awaitable[Loaded]]
Render = Callable[[Context], Awaitable[bytes]]

_SHORTEST_PAUSE = 0.25
# Refreshing takes at most this share of the server's time.
_SHARE = 0.05
# The unused share of so many seconds can be spent at once, so that a few pages never wait.
_SAVED_SECONDS = 5
# On SQLite, nothing announces another process's changes. Looking for them takes this share.
_POLLING_SHARE = 0.005
_POLL_SECONDS = 1, 30
# What is measured includes other tasks' work, so a load that waits is charged at most this.
_HIGHEST_COST = 0.1
_COST_OF_A_SEND = 0.0003


class LiveViews:
    def __init__(self, changes: Changes, cpu_time: Callable[[], float] = time.process_time) -> None:
        self.changes = changes
        self.cpu_time = cpu_time
        self._turns = trio.Lock()
        self._views: dict[Hashable, _SharedView] = {}
        self._free_at = float("-inf")

    @contextmanager
    def follow(self, key: Hashable, load: Load, render: Render) -> Iterator["Follower"]:
        """Follow the view with this key. The first follower's functions serve them all."""
        if (view := self._views.get(key)) is None:
            view = self._views[key] = _SharedView(self, load, render)
        view.followers += 1
        view.refresh_now()  # A newcomer must not be sent an older version than it shows.
        try:
            yield Follower(view)
        finally:
            view.followers -= 1
            if not view.followers:
                self._views.pop(key).watching.close()

    def poll_seconds(self, cost: float) -> float:
        """Return how long a view waits for an announcement before it looks anyway."""
        shortest, longest = _POLL_SECONDS
        return min(max(cost * len(self._views) / _POLLING_SHARE, shortest), longest)

    async def wait_for_turn(self, cost: float) -> None:
        """Wait until the budget allows a refresh that takes this long."""
        async with self._turns:
            await trio.sleep_until(self._free_at)
            self._free_at = max(self._free_at, trio.current_time() - _SAVED_SECONDS) + cost / _SHARE


class _SharedView:
    def __init__(self, views: LiveViews, load: Load, render: Render) -> None:
        self._views = views
        self._load = load
        self._render = render
        self._lock = trio.Lock()
        self._loaded: Loaded | None = None
        self._cost = 0.0
        self._not_before = float("-inf")
        self._watch: Watch | None = None
        # The topics may have changed between the last load and the start of the watch.
        self._watched_late = False
        self._delay_scope = trio.CancelScope()
        self.followers = 0
        self.watching = ExitStack()
        # This counts the loads. Most find no change, and leave `event` as it is.
        self.version = 0
        self.event = b""

    def refresh_now(self) -> None:
        """Have the next load begin without waiting for a change, or for the budget."""
        self._delay_scope.cancel()

    async def wait_until_after(self, version: int) -> None:
        if self.version == version:
            async with self._lock:
                if self.version == version:
                    try:
                        await self._wait_until_due()
                        await self._refresh()
                    except BaseException:
                        self.refresh_now()  # The next follower takes over.
                        raise

    async def _wait_until_due(self) -> None:
        await trio.sleep_until(self._not_before)
        try:
            with self._delay_scope:
                if self._watch is not None and not self._watched_late:
                    await self._watch.wait(self._views.poll_seconds(self._cost))
                await self._views.wait_for_turn(self._cost)
        finally:
            self._delay_scope = trio.CancelScope()

    async def _refresh(self) -> None:
        if self._watch is not None:
            self._watch.clear()
        began, before = self._views.cpu_time(), self._loaded
        loaded, cost_of_sends = await self._load(), 0.0
        if before is None or loaded.context != before.context:
            self.event = await self._render(loaded.context)
            cost_of_sends = self.followers * _COST_OF_A_SEND
        self._watched_late = False
        if before is None or loaded.topics != before.topics:
            self.watching.close()
            self._watch, self._watched_late = None, bool(loaded.topics)
            if loaded.topics is not None:
                self._watch = self.watching.enter_context(self._views.changes.watch(*loaded.topics))
        self._loaded, self.version = loaded, self.version + 1
        self._cost = min(self._views.cpu_time() - began, _HIGHEST_COST) + cost_of_sends
        self._not_before = trio.current_time() + _SHORTEST_PAUSE


class Follower:
    """One browser's place in a view."""

    def __init__(self, view: _SharedView) -> None:
        self._view = view
        self._version = view.version
        self._sent = b""

    async def next_event(self) -> bytes:
        """Wait until the page differs from what this returned last. Raises what loading does."""
        while True:
            await self._view.wait_until_after(self._version)
            self._version = self._view.version
            if self._view.event != self._sent:
                self._sent = self._view.event
                return self._sent
