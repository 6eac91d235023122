"""A look inside a runner: its commands, its containers' locks and its provision slots."""

from attrs import frozen

from .fields import Count, Request

# Each list is cut to its oldest so many.
MAX_LISTED = 100


@frozen
class Work:
    """A command that has not been answered, or a task of the runner's own."""

    kind: str
    # This is the container or session that it names, if any.
    target: str | None = None
    # This is how long ago it arrived.
    seconds: Count | None = None
    # This is `lock` or `slot` while it waits for one.
    waits_for: str | None = None


@frozen
class LockQueue:
    container_name: str
    holder: Work
    # These will get the lock in this order.
    waiting: tuple[Work, ...]
    total_waiting: Count


@frozen(kw_only=True)
class Activity:
    commands: tuple[Work, ...]
    total_commands: Count
    locks: tuple[LockQueue, ...]
    total_locks: Count
    # This is how many provisions may run at once.
    slots: Count
    slot_holders: tuple[Work, ...]
    total_waiting_for_slot: Count


@frozen
class Inspect(Request[Activity]):
    """Report what is running and what it waits for. It needs the `inspect` feature."""

    kind = "inspect"
