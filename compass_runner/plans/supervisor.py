"""The supervisor claims steps, gives each a worker, and never waits for one.

`never-block`
    The dispatch lock covers only the claim. All that can be slow is in a worker's task.
`max-parallel`
    The claim counts what runs and takes what fits, in one transaction. A worker's last write
    wakes the next pass, and shares its transaction. The tick is only a fallback.
`waiting-is-free`
    A worker that would have to wait parks its claim and ends. A later pass gives it a new one.
`bounded-drain`
    Each worker has its own cancel scopes, and one nursery joins them all.
`errors-are-events`
    Whatever a worker raises is logged and stored, and fails only its step.
`claim-once`
    A heartbeat keeps claims fresh, and the reaper gives stale ones a new worker, which reattaches.
"""

import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from attrs import Factory, define

from .._nursery import open_service_nursery
from ..link.calls import new_id
from ..protocol.errors import CompassError, as_refusal
from ..protocol.plans import StepResult
from ..server.duties import TICK, repeat
from ..store import claims, plans
from ..store.removals import Removal
from ..store.store import Store
from .remover import Remover
from .stages import Suspension
from .states import Halt
from .transactions import claiming, finishing, loading, parking, stopping
from .work import Claim, Ending, StepWork, Verdict

log = logging.getLogger(__name__)

# A claim is stale once it has gone this many seconds without being renewed.
STALE_AFTER = 10
# How many seconds a worker's last write is shielded from cancellation.
_LAST_WRITE = 5
_HALTS = {
    Halt.KILLED: (Ending.KILLED, "it was killed"),
    Halt.CANCELLED: (Ending.CANCELLED, "it was stopped with its plan"),
    Halt.EDITED: (Ending.INTERRUPTED, "it was edited while it was interrupted"),
    Halt.STOPPED: (Ending.INTERRUPTED, "it was being stopped when its plan was interrupted"),
    Halt.PAUSED: (Ending.BLOCKED, "its plan has paused"),
    Halt.REJECTED: (Ending.KILLED, "it was rejected"),
}


@define
class _Worker:
    claim: Claim
    halt: Halt | None
    # Cancelling this stops the step. Its worker goes on, to clean up and store how it ended.
    step: trio.CancelScope = Factory(trio.CancelScope)
    # Cancelling this ends the worker, and leaves the agent to whoever has the claim next.
    whole: trio.CancelScope = Factory(trio.CancelScope)
    done: trio.Event = Factory(trio.Event)


class Supervisor:
    """Runs the steps of one scope's plans. Use `open_supervisor` to make one."""

    def __init__(
        self,
        store: Store,
        begin: Callable[[Claim], StepWork],
        nursery: trio.Nursery,
        max_parallel: int,
        scope: str,
        place: claiming.Place | None,
        remover: Remover | None,
        leads: Callable[[], bool],
    ) -> None:
        self._store = store
        self._begin = begin
        self._nursery = nursery
        self._max_parallel = max_parallel
        self._scope = scope
        self._place = place
        self._remover = remover
        self._leads = leads
        self._id = new_id()
        self._dispatching = trio.Lock()
        self._draining = False
        # This is true if the last tick found that we lead, and that no plan is running.
        self._idle = False
        self._workers: dict[str, _Worker] = {}
        # Maps each claim of another supervisor to its heartbeat count, and when we first saw that.
        self._beats: dict[str, tuple[int, float]] = {}
        self._deadlines: dict[stopping.RunId, float] = {}
        self._epoch = time.time() - trio.current_time()

    def _now(self) -> float:
        """Return the time of day, as stored waits need it, but without the wall clock's jumps."""
        return self._epoch + trio.current_time()

    async def dispatch(self) -> int:
        """Make one pass: launch the steps that fit, and stop those that have a halt.

        Returns how many it has launched, and waits for none of them. If this is cancelled, steps
        may be left claimed with no worker, and the next `tick` gives them one.
        """
        async with self._dispatching:
            cap = self._max_parallel if self._claims_steps() else 0
            if not (cap or self._workers):
                return 0
            claimed, halts = await self._store.write(
                claiming.claim, self._scope, self._id, cap, self._now(), self._place
            )
            for claim in claimed:
                self._launch(claim, halts.get(claim.token))
        for token, halt in halts.items():
            if worker := self._workers.get(token):
                worker.halt = halt
                worker.step.cancel()
        return len(claimed)

    def dispatch_interval(self) -> float:
        """Return the seconds until a pass that nothing has announced, such as for a parked step."""
        return math.inf if self._idle else TICK

    def _claims_steps(self) -> bool:
        return self._leads() and not self._draining

    def _launch(self, claim: Claim, halt: Halt | None = None) -> None:
        worker = self._workers[claim.token] = _Worker(claim, halt)
        self._nursery.start_soon(self._work, worker)

    async def _work(self, worker: _Worker) -> None:
        """Run one worker. No error leaves this, since that would cancel all the others."""
        removal = None
        try:
            with worker.whole:
                removal = await self._run_attempt(worker)
        except Exception as error:  # By here, the scope has taken `Cancelled` out of any group.
            # The agent may still run, so the claim stays, and the reaper comes back to it.
            await self._report(worker.claim, error)
            if not worker.whole.cancel_called:
                with trio.CancelScope() as worker.whole:
                    await trio.sleep(STALE_AFTER)
        if self._workers.get(worker.claim.token) is worker:  # A parked claim may have its next.
            del self._workers[worker.claim.token]
        worker.done.set()
        if removal is not None and self._remover is not None:
            await self._remover.remove(removal, can_wait=lambda: bool(self._workers))

    async def _run_attempt(self, worker: _Worker) -> Removal | None:
        """Do the step and store how it ended. Return the removal that was stored with that."""
        claim = worker.claim
        work = self._begin(claim)
        verdict = claim.verdict or await self._perform(worker, work)
        if isinstance(verdict, Suspension):
            with trio.move_on_after(_LAST_WRITE, shield=True):
                await self._store.write(parking.park, claim, self._id, verdict, self._now())
            return None
        # Sessions are about to be stopped, so make sure that they are not another's by now. After
        # a turn that has ended well, only a check could be.
        stops_work = verdict.ending != Ending.DONE or claim.step.check is not None
        if stops_work and not await self._store.write(finishing.confirm, claim.token, self._id):
            return None
        verdict, removal = await work.clean_up(verdict)
        with trio.move_on_after(_LAST_WRITE, shield=True):
            return removal if await self._finish(claim, verdict, removal) else None
        return None

    async def _finish(self, claim: Claim, verdict: Verdict, removal: Removal | None) -> bool:
        """Make a worker's last write, and have a pass fill its slot."""
        if not self._claims_steps():
            return await self._store.write(
                finishing.finish, claim.token, self._id, verdict, removal
            )
        # The write is queued before the pass can run, so the pass's own write takes it along.
        self._store.changes.wake([plans.WORK])
        return await self._store.write_later(
            finishing.finish, claim.token, self._id, verdict, removal, wake=False
        )

    async def _perform(self, worker: _Worker, work: StepWork) -> Verdict | Suspension:
        """Return the work's verdict, or one that describes its error or its halt."""
        if worker.halt is None:
            with worker.step:
                try:
                    return await work.perform()
                except Exception as error:
                    message = await self._report(worker.claim, error)
                    return Verdict(Ending.FAILED, StepResult(ok=False, message=message))
        assert worker.halt is not None
        ending, message = _HALTS[worker.halt]
        return Verdict(ending, StepResult(ok=False, message=message))

    async def _report(self, claim: Claim, error: Exception) -> str:
        """Log an error, store it as an event if the store can be reached, and return its text."""
        message = as_refusal(error, f"step {claim.step.id}").message
        log.info("step %s of %s: %s", claim.step.id, claim.plan_id, message)
        with suppress(CompassError):  # The store may be what has failed.
            await self._store.write(finishing.report_error, claim, self._id, message)
        return message

    async def tick(self) -> None:
        """Renew our claims. As the leader, also enforce deadlines and take over stale claims."""
        await self._heartbeat()
        await self._check_idle()
        if self._leads() and not self._idle:
            await self._count_down()
            await self._reap()
        else:  # What we saw as leader says nothing of the time since.
            self._beats, self._deadlines = {}, {}

    async def _check_idle(self) -> None:
        """Find out whether any plan is running, and start a pass if one has begun to.

        This must poll. Nothing announces that we have taken over from another server, or on SQLite
        that another process has submitted a plan.
        """
        may_be_idle = self._leads() and not self._workers
        idle = may_be_idle and not await self._store.read(plans.running_in, self._scope)
        if self._idle and not idle:
            self._store.changes.wake([plans.WORK])
        self._idle = idle

    async def sweep(self) -> None:
        """As the leader, begin the removals that were left over, and can now be done."""
        if self._remover is not None and self._claims_steps():
            await self._remover.sweep(self._scope, self._nursery)

    async def _count_down(self) -> None:
        known, now = self._deadlines, trio.current_time()
        ours = {run: deadline - now for run, deadline in known.items()}
        left = await self._store.write(stopping.count_down, self._scope, ours)
        now = trio.current_time()
        self._deadlines = {run: known.get(run, now + seconds) for run, seconds in left.items()}

    async def _heartbeat(self) -> None:
        """Renew our workers' claims, and cancel each worker whose claim is now another's."""
        if workers := dict(self._workers):
            ours = await self._store.write(claims.renew, self._id, list(workers))
            for token in workers.keys() - ours:
                workers[token].whole.cancel()

    async def _reap(self) -> None:
        """Launch a worker for each claim that has none, or whose owner has stopped renewing it."""
        async with self._dispatching:
            held, now = await self._store.read(claims.held, self._scope), trio.current_time()
            seen, self._beats = self._beats, {}
            for row in held:
                is_idle = row.parked is not None and row.owner is None
                if row.token in self._workers or is_idle or self._draining:
                    continue
                # Beats are counted, not dated, so no two machines' clocks are ever compared.
                beat, since = seen.get(row.token, (row.beat, now))
                since = since if beat == row.beat else now
                if row.owner not in (None, self._id) and now - since < STALE_AFTER:
                    self._beats[row.token] = (row.beat, since)
                elif taken := await self._store.write(
                    loading.take_over, row.token, row.beat, self._id
                ):
                    self._launch(*taken)

    async def drain(self, seconds: float) -> None:
        """Claim no more, give workers this long to end, and return after their last writes.

        The remaining workers are cancelled and their claims released. Their agents keep running,
        for the next supervisor to reattach to. If this is cancelled, the claims are not released,
        and the next supervisor takes them once they are stale.
        """
        self._draining = True
        with trio.move_on_after(seconds):
            async with self._dispatching:  # A pass under way may yet launch some.
                pass
            await self._all_done()
        with trio.move_on_after(2 * _LAST_WRITE), suppress(CompassError):
            async with self._dispatching:
                for worker in self._workers.values():
                    worker.whole.cancel()
            await self._all_done()
            await self._store.write(claims.release_claims, self._id)

    async def _all_done(self) -> None:
        for worker in list(self._workers.values()):
            await worker.done.wait()


@asynccontextmanager
async def open_supervisor(
    store: Store,
    begin: Callable[[Claim], StepWork],
    *,
    max_parallel: int,
    scope: str = "",
    place: claiming.Place | None = None,
    remover: Remover | None = None,
    leads: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Supervisor]:
    """Run the plans of a scope. Leaving the block cancels every worker, so `drain` first.

    `begin` makes the work for each claim. `place` finds each step a runner, in the transaction that
    claims it, and `remover` removes its container. While `leads` returns false, the supervisor
    claims nothing, and only lets its own workers finish.
    """
    # A cancellation kills a local runner's agents at once. A supervisor that went on working would
    # count that against their steps. The store outlives it, so a worker's last write still lands.
    async with open_service_nursery(shield=False) as nursery:
        supervisor = Supervisor(store, begin, nursery, max_parallel, scope, place, remover, leads)
        dispatch = partial(repeat, store, interval=supervisor.dispatch_interval)
        nursery.start_soon(dispatch, supervisor.dispatch, plans.WORK, "runners")
        nursery.start_soon(repeat, store, supervisor.tick, plans.CONTINUED)
        nursery.start_soon(repeat, store, supervisor.sweep, "runners")
        yield supervisor
