"""Draws the live tasks, and who holds or awaits each lock and slot. It uses Trio's public API."""

import gc
import inspect
from collections.abc import Iterator
from types import AsyncGeneratorType

import trio
from trio.lowlevel import Task

from compass_runner.core import ContainerLocks, Ledger
from compass_runner.testing import Scheduler

Shared = trio.Lock | trio.StrictFIFOLock | trio.CapacityLimiter
OTHER_WAITS = {
    trio.Event: "an event",
    trio.MemoryReceiveChannel: "a message",
    trio.Nursery: "its children",
    Ledger: "the first run of the same request",
}


def draw() -> str:
    """Return a picture of the tasks under the current one. Call it while they are all blocked."""
    top = trio.lowlevel.current_task()
    tasks = list(descendants(top))
    names = names_of_shared(tasks)
    # A real runner has some twenty tasks of its own, which would hide the few that matter.
    involved = {task for task in tasks if isinstance(awaited(task), str | Shared)}
    involved |= set(filter(runs_a_command, tasks))
    involved |= {task for each in names for task in holders(each)}
    shown = set(tasks) if len(tasks) < 10 else involved
    lines = ["Tasks", *tree(top, shown, names, "  ")]
    if hidden := len(tasks) - len(lines) + 1:
        lines.append(f"  (and {hidden} that are idle, or only wait for these)")
    if names:
        lines.append("Locks and slots")
    for each, name in sorted(names.items(), key=lambda item: item[1]):
        waiting = [task for task in tasks if awaited(task) is each]
        if isinstance(each, trio.CapacityLimiter):
            name += f" ({each.borrowed_tokens} of {each.total_tokens} slots)"
        queue = f"; awaited by {listed(waiting)}" if waiting else ""
        lines.append(f"  {name}: held by {listed(holders(each))}{queue}")
    return "\n".join(lines)


def children(task: Task) -> list[Task]:
    found = (each for nursery in task.child_nurseries for each in nursery.child_tasks)
    return sorted(found, key=lambda each: (label(each), describe(awaited(each), {})))


def descendants(task: Task) -> Iterator[Task]:
    for child in children(task):
        yield child
        yield from descendants(child)


def tree(task: Task, shown: set[Task], names: dict[Shared, str], indent: str) -> Iterator[str]:
    below = list(nearest(task, shown))
    for child in below:
        branch, further = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
        yield f"{indent}{branch}{label(child)}: {describe(awaited(child), names)}"
        yield from tree(child, shown, names, indent + further)


def nearest(task: Task, shown: set[Task]) -> Iterator[Task]:
    """Yield the first shown task on each path down from this one."""
    for child in children(task):
        yield from [child] if child in shown or child.name == "scenario" else nearest(child, shown)


def local_variables(task: Task) -> Iterator[dict[str, object]]:
    return (frame.f_locals for frame, _ in task.iter_await_frames())


def runs_a_command(task: Task) -> bool:
    return task.name.endswith("_run_oldest")


def label(task: Task) -> str:
    """Return a task's name. A task of the dispatcher is named after its command."""
    for variables in local_variables(task):
        if runs_a_command(task) and "command" in variables:
            command = getattr(variables["command"], "body", variables["command"])
            target = getattr(command, "container_name", getattr(command, "session_id", None))
            return (
                f"{command.kind} {target or ''}".strip()
                if hasattr(command, "kind")
                else str(command)
            )
    return task.name.rpartition(".")[2].lstrip("_")


def listed(tasks: list[Task]) -> str:
    return ", ".join(sorted(map(label, tasks)))


def awaited(task: Task) -> object:
    """Return the name of the gate at which a task waits, or else the object that it waits on."""
    for variables in local_variables(task):
        owner = variables.get("self")
        if isinstance(owner, Scheduler):
            return variables["name"]
        if isinstance(owner, Ledger) and "execution" in variables:
            continue  # This is the first run itself, so it waits for something further in.
        if isinstance(owner, (Shared, *OTHER_WAITS)):
            return owner
    codes = (frame.f_code for frame, _ in task.iter_await_frames())
    return trio.sleep if trio.sleep_until.__code__ in codes else None


def describe(wait: object, names: dict[Shared, str]) -> str:
    if isinstance(wait, str):
        return f'waits for you to choose "{wait}"'
    if isinstance(wait, Shared):
        return f"waits for {names.get(wait, 'a lock')}"
    return (
        "sleeps"
        if wait is trio.sleep
        else f"waits for {OTHER_WAITS.get(type(wait), 'another task')}"
    )


def holders(shared: Shared) -> list[Task]:
    if isinstance(shared, trio.CapacityLimiter):
        return [each for each in shared.statistics().borrowers if isinstance(each, Task)]
    return [owner] if (owner := shared.statistics().owner) else []


def names_of_shared(tasks: list[Task]) -> dict[Shared, str]:
    """Find each lock and limiter that one of `tasks` holds, and name it after its variable."""
    # Only their types are looked at, since `isinstance` raises for a weak proxy that is dead.
    everything = gc.get_objects()
    held = [each for each in everything if issubclass(type(each), Shared)]
    held = [each for each in held if set(holders(each)).intersection(tasks)]
    names = {
        each: "the limiter" if isinstance(each, trio.CapacityLimiter) else "a lock" for each in held
    }
    for variables in (each for task in tasks for each in local_variables(task)):
        for name, value in variables.items():
            inside = value.items() if type(value) is dict else ()
            for found, text in [
                (value, name),
                *((each, f"{name}[{key!r}]") for key, each in inside),
            ]:
                if isinstance(found, Shared) and found in names and name != "self":
                    names[found] = text
        # The runner has a second lock for a container that it is deleting.
        if (lock := getattr(variables.get("unfinished"), "lock", None)) in names:
            names[lock] = f"the lock for deleting {variables['name']}"
        if (lock := getattr(variables.get("self"), "_spawning", None)) in names:
            names[lock] = "the lock for spawning"
    # The lock of a container is known by the call of `hold` that has taken it.
    hold = inspect.unwrap(ContainerLocks.hold).__code__
    for each in everything:
        if type(each) is AsyncGeneratorType and each.ag_code is hold and each.ag_frame:
            variables = each.ag_frame.f_locals
            if (lock := variables["shared"].lock) in names:
                names[lock] = f"the lock of {variables['container']}"
    return names
