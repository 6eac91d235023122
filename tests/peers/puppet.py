"""An agent whose turns the test ends, and whose gateway the test calls in its place."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio

from compass_runner.agents.interface import Outcome


class HeldTurn:
    def __init__(self, context, turn):
        self.context, self.id, self.text = context, turn.id, turn.text
        self.session = context.env["COMPASS_SESSION"]
        self.url = context.env.get("COMPASS_GATEWAY_URL")
        self.token = context.env.get("COMPASS_GATEWAY_TOKEN")
        self.workspace = context.container.workspace
        self.ended, self.outcome = trio.Event(), Outcome()

    def spend(self, cost):
        self.context.recorder.record("usage", turn_id=self.id, turn_cost=cost, currency="USD")

    def end(self, said="Done.", cost=None, stop_reason="end_turn"):
        self.context.recorder.record("message", turn_id=self.id, text=said)
        extra = {"usage": {"cost": cost}, "currency": "USD"} if cost else {}
        self.outcome = Outcome(stop_reason, extra=extra)
        self.ended.set()


class Puppet:
    """Several runners may share one. `live` has the sessions that it is launched for now."""

    def __init__(self):
        self.turns, self.live = [], set()
        self._taken, self._arrival = set(), trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def launch(self, context):
        async def take_turn(turn):
            self.turns.append(held := HeldTurn(context, turn))
            self._arrival.unpark_all()
            await held.ended.wait()
            return held.outcome

        self.live.add(session := context.env["COMPASS_SESSION"])
        try:
            yield SimpleNamespace(take_turn=take_turn)
        finally:
            self.live.discard(session)

    async def turn(self, text):
        """The next turn whose prompt has this text."""
        with trio.fail_after(100):
            while True:
                for each in self.turns:
                    if text in each.text and each not in self._taken:
                        self._taken.add(each)
                        return each
                await self._arrival.park()

    def count(self, text):
        return sum(text in each.text for each in self.turns)
