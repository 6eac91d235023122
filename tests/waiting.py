"""For outside state that gives no event, such as another process's files."""

import inspect

import trio


async def eventually(look, seconds=30):
    """Poll `look`, sync or async, until it returns something true, and return that."""
    with trio.fail_after(seconds):
        while True:
            found = look()
            if inspect.isawaitable(found):
                found = await found
            if found:
                return found
            await trio.sleep(0.01)
