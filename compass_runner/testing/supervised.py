"""The real plan supervisor on a real SQLite store, with a function in place of each step's work."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from .fake_disk import without_a_thread

# How many seconds the steps get to end when the block is left.
_DRAIN = 3600


@asynccontextmanager
async def open_supervisor_rig(
    perform: Callable[[str], Awaitable[object]], *, max_parallel: int = 4
) -> AsyncIterator[Callable[[str], Awaitable[None]]]:
    """Run a supervisor that does each step with `await perform(name)`, and yield `submit`.

    `await submit(name)` submits a plan that has one step. Leaving the block waits for the steps
    that have begun, and begins no more. If `perform` raises, the step fails as a real one would,
    and the error is raised again on leaving. It uses no thread, so it runs on a virtual clock.
    """
    # These load the database, which the rest of the kit does not need.
    from ..plans.api import PlanApi
    from ..plans.supervisor import open_supervisor
    from ..plans.work import Claim, Ending, Verdict
    from ..protocol.plans import PlanOptions, StepResult, SubmitPlan
    from ..server.server import open_server
    from ..store.store import open_store
    from ..store.tokens import Identity

    errors: list[Exception] = []

    class Work:
        """The work of one claimed step, which the test's function does."""

        def __init__(self, claim: Claim) -> None:
            self._name = claim.step.id

        async def perform(self) -> Verdict:
            try:
                await perform(self._name)
            except Exception as error:
                errors.append(error)
                raise
            return Verdict(Ending.DONE, StepResult(ok=True))

        async def clean_up(self, verdict: Verdict) -> tuple[Verdict, None]:
            return verdict, None

    async def submit(name: str) -> None:
        file, options = f"{name}.md", PlanOptions(agent="coder")
        plan = SubmitPlan(name=file, origin=file, markdown=f"- {name}", options=options)
        await PlanApi(store).handle(Identity(), plan, request_id=name)

    with tempfile.TemporaryDirectory(prefix="compass-rig-") as folder:
        async with (
            open_store(Path(folder, "plans.db"), without_a_thread) as store,
            open_server(store),
            open_supervisor(store, Work, max_parallel=max_parallel) as supervisor,
        ):
            yield submit
            await supervisor.drain(_DRAIN)
    if errors:
        raise errors[0]
