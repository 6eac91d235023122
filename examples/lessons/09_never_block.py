"""`never-block`: a scheduler must not wait for the work that it hands out.

Three plans of one step each are submitted, a second apart. There is room for four steps at once.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio
from stage import play

from compass_runner import tracing
from compass_runner.plans.api import PlanApi
from compass_runner.plans.supervisor import open_supervisor
from compass_runner.plans.work import Claim, Ending, Verdict
from compass_runner.protocol.plans import PlanOptions, StepResult, SubmitPlan
from compass_runner.server.server import open_server
from compass_runner.store.store import open_store
from compass_runner.store.tokens import Identity

SUBMITTED_AT = {"build": 0, "lint": 1, "docs": 2}
SECONDS = {"build": 10, "lint": 2, "docs": 3}

T = TypeVar("T")


async def wrong() -> dict[str, float]:
    done = {}
    ready = []
    dispatching = trio.Lock()

    async def dispatch() -> None:
        async with dispatching:  # So that no two passes claim the same step.
            step = ready.pop(0)
            with tracing.command(f"step {step}", arrived=SUBMITTED_AT[step]):
                await trio.sleep(SECONDS[step])  # The mistake: the work is inside the lock.
            done[step] = trio.current_time()

    async with trio.open_nursery() as nursery:
        for step, moment in SUBMITTED_AT.items():
            await trio.sleep_until(moment)
            ready.append(step)
            nursery.start_soon(dispatch)
    return done


async def without_a_thread(query: Callable[[], T]) -> T:
    """How the store runs its queries here. A virtual clock takes a wait on a thread for idling."""
    await trio.lowlevel.checkpoint()
    return query()


async def real() -> dict[str, float]:
    done = {}

    class Work:
        """What the supervisor gives a worker to do, in place of a container and an agent."""

        def __init__(self, claim: Claim) -> None:
            self.step = claim.step.id

        async def perform(self) -> Verdict:
            with tracing.command(f"step {self.step}", arrived=SUBMITTED_AT[self.step]):
                await trio.sleep(SECONDS[self.step])
            done[self.step] = trio.current_time()
            return Verdict(Ending.DONE, StepResult(ok=True))

        async def clean_up(self, verdict: Verdict, record: object) -> Verdict:
            return verdict

    with tempfile.TemporaryDirectory() as folder:
        async with (
            open_store(Path(folder, "lesson.db"), without_a_thread) as store,
            open_server(store),
            open_supervisor(store, Work, max_parallel=4) as supervisor,
        ):
            for step, moment in SUBMITTED_AT.items():
                await trio.sleep_until(moment)
                plan = SubmitPlan(
                    name=f"{step}.md",
                    origin=f"{step}.md",
                    markdown=f"- {step}",
                    options=PlanOptions(agent="coder"),
                )
                await PlanApi(store).handle(Identity(), plan, request_id=step)
            await trio.sleep(1)  # A drain launches nothing, so let the last step begin first.
            await supervisor.drain(60)
    return done


if __name__ == "__main__":
    done_at = play("Wrong: claim and work under one lock", wrong)
    assert done_at == {"build": 10, "lint": 12, "docs": 15}

    done_at = play("compass-runner: claim under the lock, work in a task", real)
    assert done_at == {"build": 10, "lint": 3, "docs": 5}

    print("Exercise: make dispatch start a worker and return. Which nursery must own the worker?")
    print("Then allow two steps at once, without ever waiting for a slot under the lock.")
