"""Sorts a plan's events by the step that they are about."""

from collections.abc import AsyncIterable, Container

from ...protocol.plans import PlanEvent

DECISIONS = tuple(
    f"step.{kind}"
    for kind in ("approved", "rejected", "answered", "revised", "redone", "steered", "killing")
)


async def by_step(
    events: AsyncIterable[PlanEvent], kinds: Container[str] | None = None
) -> dict[str, list[PlanEvent]]:
    """Return each step's events, or those of some `kinds`, under the id that the step has now.

    An event names a step by the id that it had at the time. A run of `step.renamed` events applies
    all at once, since two steps may have swapped their ids.
    """
    found: dict[str, list[PlanEvent]] = {}
    renamed: dict[str, list[PlanEvent]] = {}
    async for event in events:
        wanted = [event] if kinds is None or event.kind in kinds else []
        if event.kind == "step.renamed":
            renamed[str(event.step)] = found.pop(str(event.message), []) + wanted
            continue
        found.update(renamed)
        renamed.clear()
        if event.step is not None and wanted:
            found.setdefault(event.step, []).append(event)
    return {step: its for step, its in (found | renamed).items() if its}
