"""Server-sent events."""

import json
from collections.abc import Awaitable, Callable

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

MEDIA_TYPE = "text/event-stream"
PING_SECONDS = 15

Emit = Callable[[bytes], Awaitable[None]]


def is_wanted(request: Request) -> bool:
    return request.method == "GET" and MEDIA_TYPE in request.headers.get("accept", "")


def event(data: object, *, id: int | None = None, name: str | None = None) -> bytes:
    """Return one event. Its data is JSON, which has no line break."""
    fields = {"event": name, "id": id, "data": json.dumps(data)}
    return "".join(f"{k}: {v}\n" for k, v in fields.items() if v is not None).encode() + b"\n"


class EventStream(Response):
    """Sends what `produce` emits, and a comment now and then so that no proxy sees it as idle.

    Emitting waits for the client. So nothing is queued, and a slow reader delays only itself.
    """

    def __init__(self, produce: Callable[[Emit], Awaitable[None]]) -> None:
        self._produce = produce
        self.media_type = MEDIA_TYPE
        self.init_headers({"X-Accel-Buffering": "no"})  # Or nginx would hold events back.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = trio.Lock()

        async def emit(data: bytes) -> None:
            async with sending:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        async def ping() -> None:
            while True:
                await trio.sleep(PING_SECONDS)
                await emit(b": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ping)
            await self._produce(emit)
            nursery.cancel_scope.cancel()
        await send({"type": "http.response.body"})
