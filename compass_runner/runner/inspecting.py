"""Answers `inspect`. Trio knows which task holds what, so this only has to name those tasks."""

from collections.abc import Hashable, Mapping
from itertools import islice

import trio
from trio.lowlevel import Task

from ..core import ContainerLocks
from ..protocol.activity import MAX_LISTED, Activity, LockQueue, Work
from ..protocol.fields import Request
from .provisioner import Provisioner
from .reporting import Waits

# The command that each task is running, with the time at which it began, oldest first.
Running = Mapping[Task, tuple[Request[object], float]]
_WAITERS_LISTED = 20


def activity(
    running: Running, locks: ContainerLocks, lock_waits: Waits, provisioner: Provisioner
) -> Activity:
    """Describe this moment. There is no checkpoint here, so the parts agree with each other."""
    queues, slots = _queues(locks, lock_waits), provisioner.limit.statistics()
    waits = {task: "lock" for _, *waiting in queues.values() for task in waiting}
    waits |= dict.fromkeys(provisioner.waits.tasks, "slot")

    def describe(task: Task) -> Work:
        if task not in running:
            return Work("background", waits_for=waits.get(task))
        command, began = running[task]
        target = getattr(command, "container_name", None) or getattr(command, "session_id", None)
        return Work(command.kind, target, int(trio.current_time() - began), waits.get(task))

    slot_holders = [task for task in running if task in slots.borrowers]
    contended_first = sorted(queues.items(), key=lambda item: len(item[1]) == 1)
    return Activity(
        commands=tuple(map(describe, islice(running, MAX_LISTED))),
        total_commands=len(running),
        locks=tuple(
            LockQueue(
                str(name),
                describe(holder),
                tuple(map(describe, waiting[:_WAITERS_LISTED])),
                len(waiting),
            )
            for name, (holder, *waiting) in contended_first[:MAX_LISTED]
        ),
        total_locks=len(queues),
        slots=int(slots.total_tokens),
        slot_holders=tuple(map(describe, slot_holders[:MAX_LISTED])),
        total_waiting_for_slot=slots.tasks_waiting,
    )


def _queues(locks: ContainerLocks, waits: Waits) -> dict[Hashable, list[Task]]:
    """Return the task that holds each container's lock, and then those that wait, in order."""
    queues = {name: [lock.owner] for name, lock in locks.statistics().items() if lock.owner}
    for task, name in waits.tasks.items():
        # A task that has just been handed the lock is in `waits` until it next runs.
        if name in queues and task is not queues[name][0]:
            queues[name].append(task)
    return queues
