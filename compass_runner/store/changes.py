"""Wakes the tasks that wait for something in the store to change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import trio
from sqlalchemy import Connection

# On SQLite, nothing announces another process's change. So waiters read again this often.
BACKSTOP = 0.5


# Each topic that has changed, with what its watchers in this process are told.
News = dict[str, object]


def announce(db: Connection, topic: str, news: object = None) -> None:
    """Wake the topic's watchers once this transaction has committed.

    Those in this process also get `news`, which may save them a read.
    """
    db.info["topics"][topic] = news


class Watch:
    """One task's subscription to some topics."""

    def __init__(self) -> None:
        self.changed = trio.Event()
        self.news: object = None

    async def wait(self, at_most: float = BACKSTOP) -> None:
        """Return after a change since the last wait, or after `at_most` seconds with none."""
        with trio.move_on_after(at_most):
            await self.changed.wait()
        self.clear()

    def clear(self) -> None:
        """Forget the changes so far. Call this just before a read that will see them."""
        self.changed = trio.Event()

    def take_news(self) -> object:
        """Return the news of the latest change, once. It is None if that change came with none."""
        news, self.news = self.news, None
        return news


class Changes:
    """The watches of one process, by topic."""

    def __init__(self) -> None:
        self._watches: dict[str, set[Watch]] = {}

    @contextmanager
    def watch(self, *topics: str) -> Iterator[Watch]:
        """Watch these topics. Enter this before the first read, so that no change is missed."""
        watch = Watch()
        for topic in set(topics):
            self._watches.setdefault(topic, set()).add(watch)
        try:
            yield watch
        finally:
            for topic in set(topics):
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]

    def deliver(self, changed: News) -> None:
        for topic, news in changed.items():
            for watch in self._watches.get(topic, ()):
                watch.news = news
                watch.changed.set()

    def wake(self, topics: Iterable[str]) -> None:
        self.deliver(dict.fromkeys(topics))

    def wake_all(self) -> None:
        self.wake(self._watches)
