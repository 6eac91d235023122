"""Keeps the routes in step with the store, and gives up on runners and servers that are silent.

Every server checks the store about once a second. It learns which runners have enrolled elsewhere,
corrects what the store says about its own links, and writes a heartbeat. It times each silence on
its own clock, so the clocks of two machines are never compared.
"""

import logging
from collections.abc import Sequence

import trio

from ..protocol.errors import Code, CompassError
from ..store import presence, relays
from ..store.runners import RunnerRecord
from ..store.store import Store
from . import policy, transactions
from .relay import Relay
from .router import Router
from .scope import Scope

log = logging.getLogger(__name__)

# Seconds between heartbeats.
_BEAT = 2


class LivenessMonitor:
    """The server calls `check` repeatedly, and never twice at once."""

    def __init__(
        self,
        store: Store,
        router: Router,
        relay: Relay,
        server_id: str,
        lost_after: float,
        scope: Scope,
    ) -> None:
        self._store = store
        self._router = router
        self._relay = relay
        self._id = server_id
        self._lost_after = lost_after
        self._scope = scope
        self._next_beat = 0.0
        self._others: set[str] = set()
        self._counted_at = trio.current_time()
        self._silences: policy.Silences = {}

    async def check(self) -> None:
        """Read the store once, and act on it. If the store fails, this raises its error."""
        # After a failure every silence begins again, since the others could not write either.
        silences, self._silences = self._silences, {}
        try:
            runners, beats = await self._store.read(presence.survey)
            await self._follow(runners)
            await self._reconcile_if_a_server_left(beats.keys() - {self._id})
            timing_runners = not self._scope.is_local and any(map(policy.is_away, runners))
            await self._beat(timing_runners)
            self._silences = await self._give_up_on_silent(runners, beats, silences)
        finally:
            self._fail_overdue()

    async def _follow(self, runners: Sequence[RunnerRecord]) -> None:
        """Update the routes from the store, and the store from the links that we really have."""
        wrong, moved = {}, False
        for row in runners:
            route = self._router.route(row.id)
            if row.epoch < route.epoch:  # It has enrolled here since the survey.
                continue
            if row.epoch > route.epoch:
                route.supersede(row.epoch, row.boot_id)
                if row.server_id == self._id:  # Its link is about to be attached.
                    continue
            elsewhere = route.connected is None and row.server_id not in (None, self._id)
            moved |= elsewhere and not route.elsewhere
            route.elsewhere = elsewhere
            if elsewhere:
                route.down_since = trio.current_time()
            elif (holder := self._id if route.connected else None) != row.server_id:
                wrong[row.id, row.epoch] = holder
            if row.lost and route.connected is None:
                route.calls.fail_all(CompassError(Code.UNAVAILABLE, f"runner {row.id} is lost"))
        if moved:
            self._store.changes.wake([relays.topic(self._id)])
        if wrong:
            await self._store.write(presence.correct, wrong)

    async def _reconcile_if_a_server_left(self, others: set[str]) -> None:
        """Make runners enroll again if they may hold a session that they have never heard of.

        A server may die between writing a session's row and sending its `start`.
        """
        if self._others - others:
            for runner_id in await self._store.read(presence.holding_unwritten):
                if (route := self._router.linked(runner_id)) and route.connected:
                    route.connected.evict(1012, "another server has gone; enroll again")
        self._others = others

    async def _beat(self, timing_runners: bool) -> None:
        """Write a heartbeat, if one is due and anything depends on it.

        While a runner is away, the heartbeat shows that the store takes writes. If it did not, the
        runner could not enroll, and must not be lost for that.
        """
        needed = (
            timing_runners or self._relay.in_use or any(route.connected for route in self._router)
        )
        if needed and trio.current_time() >= self._next_beat:
            await self._store.write(presence.beat, self._id)
            self._next_beat = trio.current_time() + _BEAT

    async def _give_up_on_silent(
        self, runners: Sequence[RunnerRecord], beats: dict[str, int], before: policy.Silences
    ) -> policy.Silences:
        """Retire the dead servers, fence the lost runners, and return the updated silences."""
        now = trio.current_time()
        elapsed, self._counted_at = now - self._counted_at, now
        silences = policy.count_silences(before, elapsed, runners, beats)
        for server_id in policy.dead_servers(silences, runners, beats) - {self._id}:
            await self._store.write(presence.retire, server_id)
        if not self._scope.is_local:
            for runner in policy.lost_runners(silences, runners, self._lost_after):
                why = f"runner {runner.id} was lost: it was away for {self._lost_after:g} s"
                if await self._store.write(transactions.lose, runner.id, runner.epoch, why):
                    log.warning("%s", why)
        return silences

    def _fail_overdue(self) -> None:
        """Fail the commands that have waited too long for a link, even if the store is away."""
        for route in self._router:
            if (
                route.connected is None
                and trio.current_time() - route.down_since > self._lost_after
            ):
                route.calls.fail_all(
                    CompassError(Code.UNAVAILABLE, f"runner {route.runner_id} is not connected")
                )
