"""A nursery for tasks that serve a block of code."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_service_nursery() -> AsyncIterator[trio.Nursery]:
    """Its tasks are cancelled when the block ends, and the block's own error comes out bare.

    The caller of `async with open_something()` expects to catch what it raised inside, not an
    exception group from a nursery it cannot see. A task's crash still makes a group.
    """
    raised = None
    async with trio.open_nursery() as nursery:
        try:
            yield nursery
        except Exception as error:
            raised = error
        nursery.cancel_scope.cancel()
    if raised is not None:
        raise raised
