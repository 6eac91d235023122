"""Runs a scenario in every order of its gates and faults, and reports the shortest that fails.

A running program cannot be copied. So to try another choice at some point, `explore` runs the
scenario again from its start, repeats the choices up to that point, and then makes the other one.
After that it always takes the first option, and notes the rest for later runs. Those that differ
earliest are run first.
"""

import heapq
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import trio
from attrs import frozen

from ..protocol.errors import first_of
from .scheduler import Choose, Misuse, Run, Scenario
from .seeded import run_seeded


@frozen
class Exploration:
    """How many `orders` passed, counting each once for every seed, and whether that was all."""

    orders: int
    complete: bool


class FailingOrder(AssertionError):
    """The scenario fails if things happen in this `order`. Its `error` is what it raised."""

    def __init__(self, run: Run, seed: int, scenario: Scenario) -> None:
        assert run.error is not None
        self.order, self.seed, self.error = list(run.scheduler.order), seed, first_of(run.error)
        steps = "".join(f"\n  {number}. {name}" for number, name in enumerate(self.order, 1))
        name = getattr(scenario, "__name__", "scenario")
        super().__init__(
            f"{type(self.error).__name__}: {self.error}\n"
            + (f"It fails in this order:{steps}\n" if steps else "It fails before any choice.\n")
            + f"To run that again: replay({name}, {self.order!r}, seed={seed})"
        )
        self.__cause__ = run.error


def explore(
    scenario: Scenario,
    *,
    faults: int = 1,
    timeouts: bool = False,
    seeds: int = 2,
    max_orders: int = 10_000,
) -> Exploration:
    """Run `await scenario(scheduler)` in every order of its gates, with up to `faults` faults.

    Raises `FailingOrder` for the shortest order in which it raises, deadlocks or does not end. With
    `timeouts`, one fault is that the clock moves on while a gate is shut. Each order is run under
    `seeds` orders of the tasks that wake together. It warns if it stops at `max_orders` runs.

    Call it outside Trio. The scenario must make all its state anew, and use no thread or real I/O.
    """
    if faults < 0 or seeds < 1 or max_orders < 1:
        raise ValueError("faults must be 0 or more, and seeds and max_orders 1 or more")
    # Each is the number of choices to repeat, the seed and those choices.
    pending = [(0, seed, list[str]()) for seed in range(seeds)]
    shortest: FailingOrder | None = None
    orders = 0

    def is_worth_going_on() -> bool:
        return bool(pending) and not (shortest and pending[0][0] >= len(shortest.order))

    while is_worth_going_on() and orders < max_orders:
        _, seed, prefix = heapq.heappop(pending)
        offered: list[Sequence[str]] = []
        run = _run(scenario, _choose_prefix(prefix, offered), seed, faults, timeouts)
        orders += 1
        order = run.scheduler.order
        if order[: len(prefix)] != prefix:
            raise ValueError(f"it ended after {order}, where it went on before; {_DIFFERENT}")
        if run.error and (not shortest or len(order) < len(shortest.order)):
            shortest = FailingOrder(run, seed, scenario)
        for at in range(len(prefix), len(order)):
            for other in offered[at][1:]:
                heapq.heappush(pending, (at + 1, seed, [*order[:at], other]))
    if shortest:
        if is_worth_going_on():
            shortest.add_note(f"The search stopped after {orders} orders. A shorter one may fail.")
        raise shortest
    if pending:
        advice = "gate fewer operations, or raise max_orders"
        warnings.warn(
            f"explore stopped after {orders} orders, and more remain; {advice}", stacklevel=2
        )
    return Exploration(orders, complete=not pending)


def replay(scenario: Scenario, order: Iterable[str] | Choose, *, seed: int = 0) -> Any:
    """Run the scenario once in this order, and return its value. Raises `FailingOrder`.

    When `order` runs out, the first option is taken each time. It may also be a function, which is
    given the options whenever every task is blocked, and returns one of them. It is offered no
    timeouts.
    """
    if isinstance(order, str):
        raise TypeError(f"replay() takes a list of choices, such as [{order!r}]")
    choices = [] if callable(order) else list(order)
    choose = order if callable(order) else _choose_prefix(choices, [])
    run = _run(scenario, choose, seed, math.inf, timeouts=not callable(order))
    if run.error:
        raise FailingOrder(run, seed, scenario)
    if unused := choices[len(run.scheduler.order) :]:
        raise ValueError(f"the scenario ended before {unused[0]!r}")
    return run.value


_DIFFERENT = "the scenario or the code has changed, or it keeps state or draws random numbers"


def _choose_prefix(prefix: Sequence[str], offered: list[Sequence[str]]) -> Choose:
    """Make the choices of `prefix`, and then take the first option. Note all in `offered`."""

    def choose(options: Sequence[str]) -> str:
        choice = prefix[len(offered)] if len(offered) < len(prefix) else options[0]
        if choice not in options:
            raise ValueError(
                f"choice {len(offered) + 1} is {choice!r}, not in {options}; {_DIFFERENT}"
            )
        offered.append(options)
        return choice

    return choose


def _run(scenario: Scenario, choose: Choose, seed: int, faults: float, timeouts: bool) -> Run:
    run = Run(scenario, choose, faults, timeouts)
    try:
        run_seeded(run.run, seed)
    except trio.TrioInternalError as error:  # A system task of the scenario's has raised.
        run.error = error.__cause__ or error
    if run.error:
        stop = first_of(run.error)
        # That name is what `pytest.skip` raises, and this module does not need pytest.
        if (
            isinstance(stop, KeyboardInterrupt | SystemExit | Misuse)
            or type(stop).__name__ == "Skipped"
        ):
            raise stop
    return run
