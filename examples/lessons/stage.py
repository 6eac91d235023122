"""What the lessons share: play a scenario on a virtual clock, and draw what happened."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from compass_runner import timeline, tracing
from compass_runner.testing import run_seeded

T = TypeVar("T")


def play(title: str, scenario: Callable[[], Awaitable[T]], *, seed: int = 0) -> T:
    """Print the scenario's timeline and its outcome, and return the outcome.

    The clock starts at 0 and jumps whenever every task is blocked. `seed` fixes the order of tasks.
    """

    async def recorded() -> tuple[T, str]:
        with tracing.record() as trace:
            outcome = await scenario()
        return outcome, timeline.draw(trace.spans, width=80)

    outcome, picture = run_seeded(recorded, seed)
    print(f"== {title} ==\n{picture.rstrip()}\n-> {describe(outcome)}\n")
    return outcome


def describe(outcome: object) -> str:
    match outcome:
        case dict():
            return "; ".join(f"{name}: {describe(value)}" for name, value in outcome.items())
        case list():
            return ", ".join(map(describe, outcome)) or "nothing"
        case float():
            return f"{outcome:g} s"
        case None:
            return "never"
        case _:
            return str(outcome)
