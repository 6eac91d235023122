"""Reads what a step's running turns have cost, so that a plan can stop them at its spend cap."""

from ..store import claims
from ..store.store import Store
from . import evidence
from .policy.spending import how_to_go_on, refusal
from .transactions import spending
from .work import Claim, SpendCapPassed

# An agent may report its cost just before its turn ends. Stopping that turn would save nothing.
_CONFIRMATIONS = 3


class CostMeter:
    """Meters the turns of one round."""

    def __init__(self, store: Store, claim: Claim, cap: float) -> None:
        self._store = store
        self._claim = claim
        self._cap = cap
        self._costs: dict[str, float] = {}
        self._read_through = 0
        self._times_over = 0

    async def poll(self, turn: str) -> None:
        """Store the running turn's cost. Raises `SpendCapPassed` if the total is too high."""
        store, claim = self._store, self._claim
        cost, self._read_through = await store.read(
            evidence.cost_so_far, claim.who.tenant, claim.session_id, turn, self._read_through
        )
        await self.note(turn, cost)
        total = await store.read(spending.total, claim.plan_id)
        self._times_over += total > self._cap
        if self._times_over >= _CONFIRMATIONS:
            raise self._passed(total)

    async def check_peers_not_capped(self) -> None:
        """Raise `SpendCapPassed` if the cap has kept a peer of this step from its work."""
        store, claim = self._store, self._claim
        if (row := await store.read(claims.find, claim.token)) and row.capped:
            raise self._passed(await store.read(spending.total, claim.plan_id))

    def _passed(self, total: float) -> SpendCapPassed:
        return SpendCapPassed(how_to_go_on(str(refusal(max(total, self._cap), self._cap))))

    async def note(self, turn: str, cost: float) -> None:
        """Store that a turn has cost at least this much."""
        if cost > self._costs.get(turn, 0):
            self._costs[turn] = cost
            total = sum(self._costs.values())
            await self._store.write(spending.note_running, self._claim.token, total)
