"""The receive loop of both doors: one task for each request, begun in arrival order."""

from collections import deque
from collections.abc import Awaitable, Callable

import trio

from ..link.errors import Overloaded
from ..link.link import Link
from ..protocol.errors import as_refusal
from ..protocol.frames import Asked
from ..protocol.limits import MAX_UNANSWERED

# What a handler returns when it has queued its own reply.
REPLIED = object()


async def answer_requests(
    link: Link, nursery: trio.Nursery, handle: Callable[[Asked], Awaitable[object]]
) -> None:
    arrived: deque[Asked] = deque()
    unfinished = 0

    async def answer_oldest() -> None:
        nonlocal unfinished
        asked = arrived.popleft()
        try:
            result = await handle(asked)
        except Exception as error:
            result = as_refusal(error, asked.body.kind)
        finally:
            unfinished -= 1
        if result is not REPLIED:
            link.reply(asked, result)

    async for arrivals in link:
        for arrival in arrivals:
            if unfinished >= 2 * MAX_UNANSWERED:
                link.fail(Overloaded(f"the peer has {unfinished} requests unanswered"))
            elif isinstance(arrival, Asked):
                unfinished += 1
                arrived.append(arrival)
                nursery.start_soon(answer_oldest)
