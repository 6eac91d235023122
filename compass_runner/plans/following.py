"""Waits for a step's turn to end, and holds it to its limits of time, silence and output.

A turn is judged by when it ended, and not by when we heard of that. So a pause of this process
counts against no limit, and nor does a silence while the runner is away or a tool call is running.
Once the timeout has passed, only the runner's word that the turn still runs makes it late. A runner
that was sent `begin` also enforces the timeout itself, which covers a turn that is late while the
link is down.
"""

import math
from functools import partial

from sqlalchemy import Connection

from .._clock import timed_wait
from ..protocol.commands import State, Status
from ..protocol.errors import Code, CompassError
from ..protocol.limits import MiB
from ..server.runner_api import RunnerApi
from ..store import events, turns
from ..store.store import Store
from . import evidence
from .evidence import Progress
from .metering import CostMeter
from .work import Claim, ContainerLost, LimitExceeded

# A runner that has just been paused may answer once before it sees that the turn has ended.
_CONFIRMATIONS = 2
# Output wakes nobody, so a turn's size and cost are read this often.
_POLL = 0.5


async def follow(
    store: Store,
    runners: RunnerApi,
    claim: Claim,
    kind: str,
    session_id: str,
    turn: str,
    stall: float,
    meter: CostMeter | None,
) -> Progress:
    """Record an accepted turn with an event of this kind, and return once it has evidence.

    Raises `LimitExceeded`, what `meter` raises, or `ContainerLost` if the session ends first.
    Neither that nor a cancellation stops the turn.
    """
    timeout, most = claim.step.timeout or math.inf, claim.options.max_output
    time_left, silence, size = timeout, 0.0, 0
    # How often the runner has said, after the timeout, that the turn runs or that it has ended.
    confirmed = ended = 0
    with store.changes.watch(f"end:{session_id}") as watch:
        progress = await store.write_later(_note_turn, claim, kind, session_id, turn)
        while progress.evidence is None and progress.size <= most and confirmed < _CONFIRMATIONS:
            if not progress.held:
                raise ContainerLost("its session ended, and its turn never did")
            # With no link, what the agent says is waiting in its runner's spool.
            if progress.size != size or not runners.is_reachable(progress.runner_id):
                size, silence = progress.size, 0
            elif silence >= stall:
                if not await store.read(evidence.runs_a_tool, claim.who.tenant, session_id, turn):
                    fix = "if it needs longer, raise --stall-timeout"
                    raise LimitExceeded(f"its agent was silent for {stall:g} s; {fix}")
                silence = 0
            if meter is not None:
                await meter.poll(turn)
            wait = partial(watch.wait, math.inf)
            waited = await timed_wait(wait, min(time_left, _POLL) if time_left > 0 else _POLL)
            time_left, silence = time_left - waited, silence + waited
            if time_left <= 0:
                working = await is_working(runners, progress.runner_id, session_id)
                confirmed, ended = confirmed + (working is True), ended + (working is False)
                if working is False and ended == _CONFIRMATIONS:
                    storing = "its turn has ended, and its output is still being stored"
                    notice = events.event("plan.notice", claim.step.id, storing)
                    await store.write(events.add, claim.plan_id, notice)
            progress = evidence.progress_from_news(watch.take_news(), turn) or await store.read(
                evidence.read_progress, claim.who.tenant, session_id, turn
            )
    if progress.size > most:
        whose = "its check's" if kind == "step.checking" else "its"
        raise LimitExceeded(
            f"{whose} transcript passed the limit of {most / MiB:g} MiB;"
            " have it print less, or raise --max-output"
        )
    if (found := progress.evidence) is None or (found.cause == "timeout" and not found.end.ok):
        raise LimitExceeded(f"it ran past its timeout of {timeout:g} s")
    return progress


def _note_turn(db: Connection, claim: Claim, kind: str, session_id: str, turn: str) -> Progress:
    """Store that a prompt was accepted and read its progress, in one call to the store."""
    accepted = events.event(kind, claim.step.id, session_id=session_id, turn_id=turn)
    events.add(db, claim.plan_id, accepted)
    session = turns.note_accepted(db, claim.who.tenant, session_id, turn)
    if session is not None and session.held and not session.last_seq:  # As for most turns.
        return Progress(True, 0, True, session.runner_id)
    return evidence.progress_in(db, session, turn)


async def is_working(runners: RunnerApi, runner_id: str, session_id: str) -> bool | None:
    """Return whether the runner says that the session has a turn, or None if it cannot say."""
    if not runners.is_reachable(runner_id):
        return None
    try:
        found = await runners.call(runner_id, Status(session_id))
    except CompassError as error:
        return False if error.code == Code.NOT_FOUND else None
    return any(each.state == State.WORKING for each in found.statuses)
