"""Keeps the routes in step with the store, and gives up on runners and servers that are silent.

Every server does this for itself, and silence is timed on its own clock: no two are compared.
"""

import logging
from collections.abc import Callable, Hashable, Sequence

import trio

from ..protocol.errors import Code, CompassError
from ..store import presence, relays
from ..store.prepared import Row
from ..store.store import Store
from .router import Router

log = logging.getLogger(__name__)

_BEAT = 2
_SERVER_SILENCE = 15
# A longer gap between two looks means that the store hung, or we did, and counts only as this.
_LONGEST_GAP = 2


def _is_away(runner: Row) -> bool:
    return runner.server_id is None and not (runner.lost or runner.private)


class LivenessMonitor:
    def __init__(
        self,
        store: Store,
        router: Router,
        server_id: str,
        lost_after: float,
        relaying: Callable[[], bool],
        private: bool,
    ) -> None:
        self._store = store
        self._router = router
        self._id = server_id
        self._lost_after = lost_after
        self._relaying = relaying
        self._private = private
        self._next_beat = 0.0
        self._others: set[str] = set()
        self._judged_at = trio.current_time()
        # For how long we have seen each absent runner at its epoch, and each server at its beat.
        self._silences: dict[Hashable, float] = {}

    async def look(self) -> None:
        # Time in which we cannot see the store is nobody's silence: they could not write either.
        silences, self._silences = self._silences, {}
        try:
            runners, beats = await self._store.read(presence.survey)
            await self._follow(runners)
            await self._settle_for_the_gone(beats.keys() - {self._id})
            await self._beat(judging=not self._private and any(map(_is_away, runners)))
            self._silences = await self._judge(runners, beats, silences)
        finally:
            self._fail_overdue()

    async def _follow(self, runners: Sequence[Row]) -> None:
        wrong, moved = {}, False
        for row in runners:
            route = self._router.route(row.id)
            if row.epoch < route.epoch:  # It has enrolled here since the survey.
                continue
            if row.epoch > route.epoch:
                route.supersede(row.epoch, row.boot_id)
                if row.server_id == self._id:  # Its link is about to be attached.
                    continue
            elsewhere = route.peer is None and row.server_id not in (None, self._id)
            moved |= elsewhere and not route.elsewhere
            route.elsewhere = elsewhere
            if elsewhere:
                route.down_since = trio.current_time()
            elif (holder := self._id if route.peer else None) != row.server_id:
                wrong[row.id, row.epoch] = holder
            if row.lost and route.peer is None:
                route.calls.fail_all(CompassError(Code.UNAVAILABLE, f"runner {row.id} is lost"))
        if moved:
            self._store.changes.wake([relays.topic(self._id)])
        if wrong:
            await self._store.write(presence.correct, wrong)

    async def _settle_for_the_gone(self, others: set[str]) -> None:
        """A server may die between a session's row and its `start`. Only an enroll can tell."""
        if self._others - others:
            for runner_id in await self._store.read(presence.holding_unwritten):
                if (route := self._router.linked(runner_id)) and route.peer:
                    route.peer.evict(1012, "another server has gone; enroll again")
        self._others = others

    async def _beat(self, judging: bool) -> None:
        """A judge beats to learn that the store takes writes, without which none can enroll."""
        needed = judging or self._relaying() or any(route.peer for route in self._router)
        if needed and trio.current_time() >= self._next_beat:
            await self._store.write(presence.beat, self._id)
            self._next_beat = trio.current_time() + _BEAT

    async def _judge(
        self, runners: Sequence[Row], beats: dict[str, int], before: dict[Hashable, float]
    ) -> dict[Hashable, float]:
        now, seen = trio.current_time(), dict[Hashable, float]()
        gap, self._judged_at = min(now - self._judged_at, _LONGEST_GAP), now

        def silent_for(*key: object) -> float:
            return seen.setdefault(key, before[key] + gap if key in before else 0)

        for server_id in {*beats, *(row.server_id for row in runners)} - {None, self._id}:
            if silent_for("server", server_id, beats.get(server_id)) >= _SERVER_SILENCE:
                await self._store.write(presence.retire, server_id)
        # A `run` is no judge of a fleet. And its own runner's spool must wait for `--continue`.
        for row in () if self._private else runners:
            if _is_away(row) and silent_for("runner", row.id, row.epoch) >= self._lost_after:
                why = f"runner {row.id} was lost: it was away for {self._lost_after:g} s"
                if await self._store.write(presence.lose, row.id, row.epoch, why):
                    log.warning("%s", why)
        return seen

    def _fail_overdue(self) -> None:
        for route in self._router:
            if route.peer is None and trio.current_time() - route.down_since > self._lost_after:
                route.calls.fail_all(
                    CompassError(Code.UNAVAILABLE, f"runner {route.runner_id} is not connected")
                )
