"""Runs a scenario once, with someone else choosing what happens next.

The scenario's operations wait at gates. Whenever every task is blocked, the scheduler lists what
could happen: a gate opens, a gate raises its error, a fault strikes, or the clock moves on. It asks
for one of those, does it, and lets the tasks run until all are blocked again. The same choices give
the same run, which is what lets `explore` return to any point by running the scenario again.
"""

import gc
import inspect
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from types import MethodType
from typing import Any

import outcome
import trio
import trio.testing
from attrs import Factory, define

from .gates import Gate

_TIME_PASSES = "time passes"
_PLAIN_FUNCTION = "may() takes a function that is not async, such as scope.cancel"
# These limits turn a scenario that would never end into one that fails.
_MAX_CHOICES = 200
_MAX_JUMPS = 5_000
_MAX_TASK_STEPS = 100_000
# The kinds of object through which a waiting task refers to its cancel scopes.
_HOLDERS = (Awaitable, Generator, AsyncGenerator, MethodType, AbstractContextManager, trio.Nursery)

Choose = Callable[[Sequence[str]], str]


class Stuck(Exception):
    """The scenario cannot end: it is deadlocked, or it goes on for ever.

    Each line of the message after the first says where a task waits, and ends with `FILE:LINE`.
    """


class Misuse(TypeError):
    """The scenario itself is written wrongly. That is no failing order."""


@define(eq=False)
class _Parked:
    """A task that waits at a gate until the scheduler chooses it."""

    name: str
    may_raise: Exception | None
    opened: trio.Event = Factory(trio.Event)
    fails: bool = False


class Scheduler:
    """What a scenario is given, to say which of its events may happen in any order."""

    def __init__(self) -> None:
        self._parked: list[_Parked] = []
        self._faults: list[tuple[str, Callable[[], object]]] = []
        #: The choices that have been made so far.
        self.order: list[str] = []

    async def gate(self, name: str, *, may_raise: Exception | None = None) -> None:
        """Wait until `name` is chosen. With `may_raise`, the fault "NAME fails" raises that.

        Put one wherever the real thing would take an unknown time. If the caller is cancelled, the
        gate is no longer offered.
        """
        if not isinstance(may_raise, Exception | None):
            raise Misuse(f"may_raise takes an exception, such as OSError(), not {may_raise!r}")
        parked = _Parked(name, may_raise)
        self._parked.append(parked)
        try:
            await parked.opened.wait()
        finally:
            self._parked.remove(parked)
        if parked.fails and may_raise is not None:
            raise may_raise.with_traceback(None)

    def may(self, name: str, fault: Callable[[], object]) -> None:
        """From now on, let `fault()` be called at any point, once or never.

        It must not be async. To cancel something, pass the `cancel` method of its scope.
        """
        if not callable(fault):
            raise Misuse(_PLAIN_FUNCTION)
        self._faults.append((name, fault))

    def control(self, gate: Gate, *, may_raise: Exception | None = None) -> None:
        """Park each operation that reaches a rig's `gate` here, under a name like "create web"."""
        gate._scheduled = partial(self.gate, may_raise=may_raise)


Scenario = Callable[[Scheduler], Awaitable[Any]]


class _StepCounter(trio.abc.Instrument):
    """Counts the steps of every task but the scheduler's, and reports tasks that never block."""

    def __init__(self, on_spin: Callable[[], None]) -> None:
        self._scheduler = trio.lowlevel.current_task()
        self._on_spin = on_spin
        self.steps = 0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self.steps += task is not self._scheduler
        if self.steps == _MAX_TASK_STEPS:
            self.steps = 0
            self._on_spin()


class Run:
    """One run of a scenario. Call `run` in a Trio run that has a `MockClock`."""

    def __init__(self, scenario: Scenario, choose: Choose, faults: float, timeouts: bool) -> None:
        self._scenario = scenario
        self._choose = choose
        self._faults_left = faults
        self._timeouts = timeouts
        self._scope = trio.CancelScope()
        self._ended = False
        self.scheduler = Scheduler()
        self.value: Any = None
        self.error: BaseException | None = None

    async def run(self) -> None:
        """Run the scenario to its end, and set `value` or `error`.

        An exception from the function that chooses ends the scenario, and is then raised.
        """
        self._counter = _StepCounter(self._end_spinning)
        trio.lowlevel.add_instrument(self._counter)
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._run_scenario, name="scenario")
            chosen = await outcome.acapture(self._make_choices)
            await self._unwind()
        chosen.unwrap()

    async def _run_scenario(self) -> None:
        try:
            with self._scope:
                self.value = await self._call_scenario()
        except BaseException as error:  # The failures of pytest are no `Exception`.
            self.error = self.error or error
        self._ended = True

    def _call_scenario(self) -> Awaitable[Any]:
        problem = "a scenario is an `async def` with one argument, the scheduler"
        try:
            running = self._scenario(self.scheduler)
        except TypeError as error:
            raise Misuse(f"{problem}: {error}") from None
        if not inspect.isawaitable(running):
            raise Misuse(problem)
        return running

    async def _make_choices(self) -> None:
        for _ in range(_MAX_JUMPS):
            await self._settle()
            if self._ended or self.error:
                return
            if not (self.scheduler._parked or _time_to_deadline() < math.inf):
                self._fail_as_stuck("deadlock: every task waits, and none for a gate")
                return
            options = self._options()
            if len(self.scheduler.order) == _MAX_CHOICES:
                self._fail_as_stuck(f"it has not ended after {_MAX_CHOICES} choices")
                return
            if not (self.scheduler._parked or self.scheduler._faults):
                _jump()  # Nothing else could happen, whatever the limit on faults.
                continue
            self.scheduler.order.append(name := self._choose(list(options)))
            if name not in options:
                raise ValueError(f"{name!r} was chosen, but the options are {list(options)}")
            is_fault, do = options[name]
            self._faults_left -= is_fault
            do()
        self._fail_as_stuck(f"it has not ended after the clock has moved {_MAX_JUMPS} times")

    def _options(self) -> dict[str, tuple[bool, Callable[[], object]]]:
        """Return what may happen next, by name: whether it is a fault, and how to do it."""
        scheduler, options = self.scheduler, dict[str, tuple[bool, Callable[[], object]]]()

        def offer(name: str, do: Callable[[], object], *, is_fault: bool) -> None:
            if self._faults_left or not is_fault:
                names = (name if number == 1 else f"{name} #{number}" for number in count(1))
                options[next(each for each in names if each not in options)] = is_fault, do

        def open_gate(parked: _Parked, fails: bool) -> None:
            parked.fails = fails
            parked.opened.set()

        def strike(fault: tuple[str, Callable[[], object]]) -> None:
            scheduler._faults.remove(fault)
            try:
                if inspect.iscoroutine(result := fault[1]()):
                    result.close()
                    raise Misuse(_PLAIN_FUNCTION)
            except Exception as error:
                self.error = error

        gates = sorted(scheduler._parked, key=lambda parked: parked.name)
        for parked in gates:
            offer(parked.name, partial(open_gate, parked, False), is_fault=False)
        if _time_to_deadline() < math.inf and (self._timeouts or not gates):
            offer(_TIME_PASSES, _jump, is_fault=bool(gates))
        for parked in gates:
            if parked.may_raise is not None:
                offer(f"{parked.name} fails", partial(open_gate, parked, True), is_fault=True)
        for fault in scheduler._faults:
            offer(fault[0], partial(strike, fault), is_fault=True)
        return options

    async def _settle(self) -> None:
        """Wait until every task is blocked. Another task may be waiting for that too."""
        self._counter.steps, seen = 0, -1
        while seen != self._counter.steps:
            seen = self._counter.steps
            await trio.testing.wait_all_tasks_blocked()
            await trio.lowlevel.checkpoint()

    def _fail_as_stuck(self, why: str) -> None:
        waits = "".join(f"\n  {_where(task)}" for task in _leaf_tasks(self._nursery))
        self.error = self.error or Stuck(why + waits)
        self._scope.cancel()

    async def _unwind(self) -> None:
        """End a scenario that has not ended by itself, even if it waits under a shield."""
        self._scope.cancel()
        for attempt in count():
            await self._settle()
            if self._ended:
                return
            can_wait = attempt < _MAX_CHOICES
            if can_wait and self.scheduler._parked:
                self.scheduler._parked[0].opened.set()
            elif can_wait and _time_to_deadline() < math.inf:
                _jump()
            else:
                self._remove_shields()

    def _end_spinning(self) -> None:
        self._fail_as_stuck(f"its tasks ran {_MAX_TASK_STEPS} steps, and never all waited")
        self._remove_shields()

    def _remove_shields(self) -> None:
        for scope in _cancel_scopes(self._nursery):
            scope.shield = False


def _time_to_deadline() -> float:
    return trio.lowlevel.current_statistics().seconds_to_next_deadline


def _jump() -> None:
    clock = trio.lowlevel.current_clock()
    assert isinstance(clock, trio.testing.MockClock)
    clock.jump(max(_time_to_deadline(), 0))


def _leaf_tasks(nursery: trio.Nursery) -> Iterator[trio.lowlevel.Task]:
    """Yield the tasks in and under `nursery`, but for those that only wait for their children."""
    for task in sorted(nursery.child_tasks, key=lambda task: task.name):
        frames = [frame for frame, _ in task.iter_await_frames()]
        if not any(isinstance(frame.f_locals.get("self"), trio.Nursery) for frame in frames):
            yield task
        for inner in task.child_nurseries:
            yield from _leaf_tasks(inner)


def _cancel_scopes(nursery: trio.Nursery) -> Iterator[trio.CancelScope]:
    """Yield the scopes that the tasks have entered. Only their `with` blocks refer to them."""
    found: list[object] = [nursery]
    seen = {id(nursery)}
    for each in found:
        if isinstance(each, trio.CancelScope):
            yield each
            continue
        inside = gc.get_referents(each)
        if isinstance(each, trio.Nursery):
            tasks = each.child_tasks
            inside = [each.cancel_scope, *(task.coro for task in tasks)]
            inside += [inner for task in tasks for inner in task.child_nurseries]
        new = {id(one): one for one in inside if isinstance(one, _HOLDERS) and id(one) not in seen}
        found += new.values()
        seen.update(new)


def _where(task: trio.lowlevel.Task) -> str:
    """Name a task, and the last line outside Trio at which it waits."""
    place = "in Trio"
    for frame, line in task.iter_await_frames():
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in ("trio", "contextlib"):
            place = f"in {frame.f_code.co_name}, {frame.f_code.co_filename}:{line}"
    return f"{task.name.rpartition('.')[2]} waits {place}"
