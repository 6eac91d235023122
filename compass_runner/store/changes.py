"""Wakes the tasks that wait for something in the store to change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import trio
from sqlalchemy import Connection

# On SQLite, nothing announces another process's change. So waiters read again this often.
BACKSTOP = 0.5


def announce(db: Connection, topic: str) -> None:
    """Wake the topic's watchers once this transaction has committed."""
    db.info["topics"].add(topic)


class Watch:
    """One task's subscription to some topics."""

    def __init__(self) -> None:
        self.changed = trio.Event()

    async def wait(self, at_most: float = BACKSTOP) -> None:
        """Return after a change since the last wait, or after `at_most` seconds with none."""
        with trio.move_on_after(at_most):
            await self.changed.wait()
        self.changed = trio.Event()


class Changes:
    """The watches of one process, by topic."""

    def __init__(self) -> None:
        self._watches: dict[str, set[Watch]] = {}

    @contextmanager
    def watch(self, *topics: str) -> Iterator[Watch]:
        """Watch these topics. Enter this before the first read, so that no change is missed."""
        watch = Watch()
        for topic in topics:
            self._watches.setdefault(topic, set()).add(watch)
        try:
            yield watch
        finally:
            for topic in topics:
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]

    def wake(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for watch in self._watches.get(topic, ()):
                watch.changed.set()

    def wake_all(self) -> None:
        self.wake(self._watches)
