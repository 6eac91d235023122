"""`services-last`: a nursery for tasks that serve a block of code, and outlive it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_service_nursery(*, shield: bool = True) -> AsyncIterator[trio.Nursery]:
    """Give a nursery whose tasks are cancelled when the block has ended, and no sooner.

    A cancellation from outside reaches a plain nursery's body and its tasks at once. The body's
    shielded clean-up, such as a last write, would then wait for a service that has already gone.
    So these tasks are shielded from outside, and only the end of the block cancels them. Pass
    `shield=False` for a task that must learn of the cancellation while the block is still ending.

    An exception from the block comes out bare, as the caller of `async with open_something()`
    expects. A task's crash cancels the block and comes out in an exception group.
    """
    scope = trio.CancelScope(shield=shield)
    # A nursery's tasks are in the scopes that surround its `async with`. So another task opens it
    # inside `scope`, and sends it here. Opening it here would shield the caller's block too.
    send_nursery, receive_nursery = trio.open_memory_channel[trio.Nursery](1)

    async def host() -> None:
        with scope:
            async with trio.open_nursery() as services:
                send_nursery.send_nowait(services)
                await trio.sleep_forever()

    raised = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host)
            try:
                services = await receive_nursery.receive()
                # Without the shield, an outer cancellation may have closed `services` already.
                # Raise `Cancelled` here, or the block's `start_soon` would raise `RuntimeError`.
                await trio.lowlevel.checkpoint_if_cancelled()
                yield services
            except BaseException as error:
                raised = error
                raise
            finally:
                scope.cancel()
    except BaseExceptionGroup as group:
        if [each for each in group.exceptions if not isinstance(each, trio.Cancelled)] != [raised]:
            raise
    if raised is not None:
        raise raised
