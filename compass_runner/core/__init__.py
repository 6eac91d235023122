"""The reference design, for any connection and any kind of command.

    A nursery-scoped receive loop starts one child task per command and cancels everything through
    a cancel scope that carries a send-failure cause, with memory-channel result delivery,
    per-container `trio.Lock` objects and a `CapacityLimiter` for provisions.

A peer sends commands over a connection. Most of them act on a container, which can be any named
thing, and a provision is the slow command that builds one. Read the modules in this order:

`dispatcher`
    The nursery, the task per command, the cancel scope with its cause, and the result channel.
`locks`
    The `trio.Lock` per container, and the `trio.CapacityLimiter` for provisions.
`ledger`
    How a command that is sent twice runs once.

A dispatcher lasts as long as one connection. The locks, the limit and the ledger belong to its
handler and outlive it, because a peer reconnects and sends its unanswered commands again. They fit
together like this::

    ledger, locks, limit = Ledger(), ContainerLocks(), ProvisionLimit(8)

    async def handle(command):
        async def provision():
            async with locks.hold(command.container), limit.slot():
                return await build(command.container)

        return await ledger.once(command.id, command, provision)

    await Dispatcher(connection).run(handle, on_error=error_result)

Both ends of compass-runner's own connections run this code. It imports Trio, attrs and
`compass_runner.tracing`, which only records waits, and it makes no call that is particular to
Linux. `examples/own_commands.py` puts it behind a real websocket.
"""

from .dispatcher import BacklogExceeded, CauseScope, Connection, Dispatcher
from .ledger import IdReused, Ledger
from .locks import ContainerLocks, ProvisionLimit

__all__ = [
    "BacklogExceeded",
    "CauseScope",
    "Connection",
    "ContainerLocks",
    "Dispatcher",
    "IdReused",
    "Ledger",
    "ProvisionLimit",
]
