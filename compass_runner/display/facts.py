"""Short descriptions of what a step did."""

import time

from ..protocol.peers import PeerInfo
from ..protocol.plans import FOR_A_PERSON, Landing, StepInfo, StepResult
from ..protocol.workspaces import Diffstat
from .text import duration

_TOKENS = {
    "input_tokens": "in",
    "output_tokens": "out",
    "thought_tokens": "thinking",
    "cached_read_tokens": "from cache",
    "cached_write_tokens": "to cache",
    "total_tokens": "in all",
}


def describe_state(step: StepInfo) -> str:
    """Return a step's state, or what it waits for. A finished one may be unchecked or empty."""
    if step.waits_for:
        return f"waits for {step.waits_for}"
    if step.state != "done":
        return step.state
    if step.result is None:
        return "done, ticked"
    is_empty = step.result.changed is False and not step.result.earlier
    remarks = {"unchecked": not step.result.checked, "no changes": is_empty}
    return ", ".join(["done", *(each for each, holds in remarks.items() if holds)])


def time_taken(step: StepInfo) -> str:
    """Return the time from a step's first start to its last end, or `-`."""
    end = time.time() if step.state == "running" else step.ended_at
    return "-" if step.started_at is None or end is None else duration(end - step.started_at)


def landings(result: StepResult | None) -> list[Landing]:
    """Return the commits that a step has landed, oldest first."""
    if result is None:
        return []
    return [*result.earlier, *([Landing(result.commit, result.diffstat)] if result.commit else [])]


def describe_diffstat(stat: Diffstat) -> str:
    return f"{stat.files} file{'s' * (stat.files != 1)}, +{stat.insertions} -{stat.deletions}"


def check_outcome(step: StepInfo) -> str:
    """Return `passed`, `failed`, `not run`, `none` if the step has no check, or else `-`."""
    if step.result and step.result.checked:
        return "passed"
    if step.result and step.result.check_failed:
        return "failed"
    if step.check is None:  # An older server names neither the check nor the agent.
        return "none" if step.agent else "-"
    # A step that is stopped, or that conflicts, may have passed its check before.
    return "-" if step.attempts else "not run"


def tokens(step: StepInfo) -> str:
    """Return the tokens that a step's agent has reported, which may be nothing."""
    usage = step.result.usage if step.result else {}
    return ", ".join(f"{usage[key]:,.0f} {word}" for key, word in _TOKENS.items() if usage.get(key))


def cost(step: StepInfo) -> str:
    """Return the cost that a step's agent has reported, which may be nothing."""
    result = step.result
    return money(result.usage["cost"], result.currency) if result and "cost" in result.usage else ""


def denials(step: StepInfo) -> list[str]:
    """Return what a step's agent, checks and peers were not allowed to do."""
    of_peers = [f"{what} (the peer {peer.name})" for peer in step.peers for what in peer.denied]
    return [*(step.result.denied if step.result else ()), *of_peers]


def notes(step: StepInfo) -> list[str]:
    """Return the sentences that name what the landed work of a step and its peers lacks."""
    dropped = [
        f"the peer {peer.name} ended before its result was read, so any changes of its are gone"
        for peer in step.peers
        if peer.unread and peer.state == "ended"
    ]
    return [*(step.result.notes if step.result else ()), *dropped]


def describe_peer(peer: PeerInfo) -> str:
    """Return a peer's agent, runner, state and cost, without its name."""
    state = f"{peer.state} ({peer.reason})" if peer.reason else peer.state
    return ", ".join(filter(None, [f"{peer.agent} on {peer.runner_id}", state, peer_cost(peer)]))


def peer_cost(peer: PeerInfo) -> str:
    return "" if peer.cost is None else money(peer.cost, peer.currency)


def needs_a_person(step: StepInfo) -> bool:
    return step.waits_for in FOR_A_PERSON


def money(amount: float, currency: str | None) -> str:
    number = f"{amount:.4f}".rstrip("0").rstrip(".")
    return f"{number} {currency}" if currency else number
