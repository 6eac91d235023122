"""Reads what a peer has cost, and whether it must end."""

from attrs import evolve, frozen
from sqlalchemy import Connection

from ..plans import evidence
from ..plans.transactions import spending
from ..protocol.limits import MiB
from ..store import peers, placement, plans, turns
from ..store.peers import Phase
from ..store.prepared import Row
from .parents import is_in_lifetime

OVER_CAP = "the plan has passed its spend cap"
_MOST_DENIED = 10


@frozen
class Tally:
    """What a transcript's first `entries` say about cost and denials."""

    entries: int = 0
    # These are the costs of the turns that have ended, and of the one that is running.
    ended: float | None = None
    running: float | None = None
    currency: str | None = None
    denied: tuple[str, ...] = ()

    @property
    def cost(self) -> float | None:
        if self.ended is None and self.running is None:
            return None
        return round((self.ended or 0) + (self.running or 0), 10)


def check(
    db: Connection, peer_id: str, before: Tally, silence: float
) -> tuple[Row, Tally, str | None]:
    """Return a peer's row, its new tally, and why it must end, if it must.

    It had been working in `silence` for so many seconds, unless the tally shows new entries.
    """
    peer = peers.get(db, peer_id)
    tally = count(db, peer, before)
    return peer, tally, _reason_to_end(db, peer, silence if tally == before else 0)


def count(db: Connection, peer: Row, tally: Tally) -> Tally:
    """Return the tally with the entries that have been stored since."""
    if (session := placement.find_session(db, peer.tenant, peer.id)) is None:
        return tally
    for report in evidence.turn_reports(db, peer.id, tally.entries, session.last_seq):
        tally = evolve(tally, currency=report.currency or tally.currency)
        if report.cost is not None:
            tally = evolve(tally, running=max(report.cost, tally.running or 0))
        if report.is_final:
            denied = tuple(dict.fromkeys((*tally.denied, *report.denied)))[:_MOST_DENIED]
            tally = evolve(tally, ended=tally.cost, running=None, denied=denied)
    return evolve(tally, entries=session.last_seq)


def _reason_to_end(db: Connection, peer: Row, silence: float) -> str | None:
    parent = placement.find_session(db, peer.tenant, peer.parent_id)
    if not is_in_lifetime(parent, peer.parent_base):
        return peers.PARENT_ENDED
    session = placement.find_session(db, peer.tenant, peer.id)
    if not (peer.plan_id and peer.state == Phase.STARTED and session and session.held):
        return None
    if not (running := turns.unended(db, peer.id)):  # Stopping it would save nothing.
        return None
    options = plans.options(plan := plans.get(db, peer.plan_id))
    if plan.spend_cap is not None and spending.total(db, plan.id) > plan.spend_cap:
        return OVER_CAP
    if session.size > options.max_output:
        return f"its transcript passed the limit of {options.max_output / MiB:g} MiB"
    is_silent = peer.agent != "shell" and silence >= options.stall_timeout
    if is_silent and not evidence.runs_a_tool(db, peer.tenant, peer.id, running[0]):
        return f"it was silent for {options.stall_timeout:g} s"
    return None
