"""Our end of a JSON-RPC 2.0 connection with one message on each line. It does no I/O."""

import json
import re
from collections import deque
from collections.abc import Callable
from itertools import count

import trio
from attrs import Factory, define

from ...protocol.errors import CompassError
from .shapes import Json, as_object, as_text

MAX_LINE = 8 * 1024 * 1024  # Characters.
METHOD_NOT_FOUND, INVALID_REQUEST = -32601, -32600
# This many requests and replies may wait before reading pauses. One more read can add to them.
_BACKLOG = 64
_HEAD = re.compile(r'\s*\{(?:\s*"jsonrpc"\s*:\s*"2.0"\s*,)?\s*"id"\s*:\s*(\d{1,18}|"[\w.-]*")\s*,')


class RpcError(Exception):
    """The agent answered with an error."""

    def __init__(self, error: Json) -> None:
        self.code = error.get("code")
        data = error.get("data")
        self.data = as_object(data)
        details = data.values() if isinstance(data, dict) else [data]
        words = filter(None, map(as_text, [error.get("message"), *details]))
        super().__init__(": ".join(dict.fromkeys(words)) or "it gave no reason")


@define
class Call:
    """A request to the agent, and its answer once that has come."""

    done: trio.Event = Factory(trio.Event)
    result: Json = Factory(dict)
    error: Exception | None = None

    async def answer(self) -> Json:
        """Wait for the result. If this is cancelled, it can be awaited again.

        Raises `RpcError`, or `CompassError` if the agent has gone.
        """
        await self.done.wait()
        if self.error is not None:
            raise self.error
        return self.result


class RpcEndpoint:
    """Parses the agent's stdout, for which it is the `TextSink`, and queues lines for its stdin."""

    def __init__(
        self, on_notification: Callable[[str, Json], None], on_other_line: Callable[[str], None]
    ) -> None:
        self.failure: CompassError | None = None
        self.failed = trio.Event()
        self._on_notification = on_notification
        self._on_other_line = on_other_line
        self._ids = count(1)
        self._calls: dict[int, Call] = {}
        self._outbox: deque[bytes] = deque()
        self._requests: deque[Json] = deque()
        self._changed = trio.lowlevel.ParkingLot()
        self._line: list[str] = []
        self._length = 0

    def call(self, method: str, params: Json) -> Call:
        """Queue a request. Raises `CompassError` if the agent has gone."""
        if self.failure is not None:
            raise self.failure
        self._calls[number := next(self._ids)] = call = Call()
        self.send(id=number, method=method, params=params)
        return call

    def send(self, **message: object) -> None:
        """Queue a message. Another task writes it, so a cancellation never leaves half a line."""
        self._outbox.append(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self._changed.unpark_all()

    def fail(self, failure: CompassError) -> None:
        """Fail every call, now and later. The first cause is kept."""
        self.failure = self.failure or failure
        self.failed.set()
        while self._calls:
            _, call = self._calls.popitem()
            call.error = self.failure
            call.done.set()

    async def next_to_send(self) -> bytes:
        while not self._outbox:
            await self._changed.park()
        self._changed.unpark_all()
        return self._outbox.popleft()

    async def next_request(self) -> Json:
        while not self._requests:
            await self._changed.park()
        self._changed.unpark_all()
        return self._requests.popleft()

    async def room(self) -> None:
        """Wait while too many messages are queued."""
        while len(self._outbox) + len(self._requests) > _BACKLOG:
            await self._changed.park()

    def write(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            self._extend(end)
            self.close()
        self._extend(rest)

    def close(self) -> None:
        line, length = "".join(self._line), self._length
        self._line, self._length = [], 0
        if length > MAX_LINE:
            self._refuse(line)
        elif line.strip():
            self._receive(line)

    def _extend(self, text: str) -> None:
        if self._length <= MAX_LINE:
            self._line.append(text)
            self._length += len(text)

    def _refuse(self, start: str) -> None:
        problem = f"a message of more than {MAX_LINE:,} characters was dropped"
        self._on_other_line(f"[{problem}]")
        # Whoever waits for it, at either end, must not wait for ever.
        if head := _HEAD.match(start):
            name = head[1].strip('"') if head[1].startswith('"') else int(head[1])
            error = {"code": INVALID_REQUEST, "message": problem}
            if start[head.end() :].lstrip().startswith(('"result"', '"error"')):
                self._settle({"id": name, "error": error})
            else:
                self.send(id=name, error=error)

    def _receive(self, line: str) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        match message:
            case {"method": str(), "id": str() | int()}:
                self._requests.append(message)
                self._changed.unpark_all()
            case {"method": str(method)}:
                self._on_notification(method, as_object(message.get("params")))
            case {"id": int(number)} if number in self._calls and {"result", "error"} & {*message}:
                self._settle(message)
            case _:
                self._on_other_line(line)

    def _settle(self, reply: Json) -> None:
        if call := self._calls.pop(reply["id"], None):
            if (error := reply.get("error")) is not None:
                call.error = RpcError(error if isinstance(error, dict) else {"message": error})
            call.result = as_object(reply.get("result"))
            call.done.set()
