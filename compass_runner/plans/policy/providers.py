"""Who takes a step's turn while providers refuse, how long it waits, and when it gives up.

A refusal belongs to an agent within one plan, so that the plan's other steps wait too and do not
each find out for themselves. Times are seconds since the epoch.
"""

from collections.abc import Collection, Mapping, Sequence

from attrs import evolve, frozen

from ..._clock import backoff
from ...protocol.plans import PlanOptions

_FIRST_DELAY, _LONGEST_DELAY = 5, 300
_SHORTEST_DELAY = 1
# A refusal that comes this long after the last wait has ended begins a new backoff.
_FORGOTTEN_AFTER = 600


@frozen
class Backoff:
    """An agent gets no turn before `until`. `tries` counts its waits in a row."""

    until: float
    tries: int = 1


Backoffs = Mapping[str, Backoff]


def read_refusals(stored: Mapping[str, Sequence[float]] | None) -> dict[str, Backoff]:
    return {agent: Backoff(until, int(tries)) for agent, (until, tries) in (stored or {}).items()}


def stored_refusals(refusals: Backoffs) -> dict[str, list[float]]:
    return {agent: [each.until, each.tries] for agent, each in refusals.items()}


def candidates(
    agent: str, options: PlanOptions, offered: Collection[str] | None = None
) -> list[str]:
    """Return who may do a step of this agent, best first. `offered` are a runner's agents."""
    fallbacks = options.fallback_agents if agent == options.agent else ()
    return [each for each in (agent, *fallbacks) if offered is None or each in offered] or [agent]


def first_free(agents: Sequence[str], refusals: Backoffs, now: float) -> str | None:
    """Return the first agent that may be given a turn, or None if all must wait."""
    return next((a for a in agents if a not in refusals or refusals[a].until <= now), None)


def after_refusal(
    old: Backoff | None, now: float, retry_after: float | None, deadline: float
) -> Backoff:
    """Return the agent's wait. A backoff of our own ends by the step's `deadline`."""
    if old is not None and now < old.until:  # This turn began before that refusal was known.
        return evolve(old, until=max(old.until, now + (retry_after or 0)))
    tries = old.tries + 1 if old and now - old.until < _FORGOTTEN_AFTER else 1
    if retry_after is None:
        retry_after = min(backoff(tries, _FIRST_DELAY, _LONGEST_DELAY), deadline - now)
        return Backoff(now + max(retry_after, _SHORTEST_DELAY), tries)
    return Backoff(now + max(retry_after, _SHORTEST_DELAY), tries)


def next_try(agents: Sequence[str], refusals: Backoffs, now: float) -> float:
    """Return when the first of these agents may be given a turn."""
    return max(now, min(refusals[a].until if a in refusals else now for a in agents))


def gives_up(
    agents: Sequence[str], refusals: Backoffs, now: float, since: float, patience: float
) -> bool:
    """Return whether a step that has been refused `since` then should pause its plan.

    It does not wait in vain for a provider that has named a time beyond its `patience`.
    """
    if any(a not in refusals or refusals[a].until < since for a in agents):
        return False  # This one has not refused yet.
    deadline = since + patience
    return now >= deadline or next_try(agents, refusals, now) > deadline + _SHORTEST_DELAY
