"""An engine for lesson 10, in which every peer's provision hangs. You need not read this.

A session's gateway listens in its container. Here that takes no socket, so an agent can call the
real gateway on a virtual clock.
"""

import json
import math
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import trio
from trio.testing import memory_stream_pair

from compass_runner import Paths, ScriptedTurn


class MemoryEngine:
    def __init__(self) -> None:
        #: How many provisions of peers have begun, and how many of those have not ended.
        self.begun = self.hanging = 0
        self._changed = trio.lowlevel.ParkingLot()

    async def create(self, name: str, borrowed: Path | None = None) -> "MemoryContainer":
        if name.startswith("peer-"):
            self.begun += 1
            self._count(+1)
            try:
                await trio.sleep_forever()
            finally:
                self._count(-1)
        return MemoryContainer(name)

    async def recover(self) -> list["MemoryContainer"]:
        return []

    def _count(self, change: int) -> None:
        self.hanging += change
        self._changed.unpark_all()

    async def wait_until_hanging(self, count: int) -> None:
        """Wait until exactly this many provisions hang, or for 30 s at most."""
        with trio.move_on_after(30):
            while self.hanging != count:
                await self._changed.park()


class MemoryContainer:
    """It has no files and no processes, so it suits only a scripted agent."""

    paths = Paths(*map(PurePosixPath, ("/workspace", "/home", "/files")))
    workspace = Path("/dev/null/workspace")

    def __init__(self, name: str) -> None:
        self.name = name

    async def listen(self) -> "MemoryListener":
        self.listener = MemoryListener()
        return self.listener

    async def _do_nothing(self, *arguments: object) -> None:
        await trio.lowlevel.checkpoint()

    put = append = put_tree = commit = end_processes = destroy = _do_nothing


class MemoryListener(trio.abc.Listener):
    socket = SimpleNamespace(getsockname=lambda: ("127.0.0.1", 0))

    def __init__(self) -> None:
        self._dial, self._dialled = trio.open_memory_channel(math.inf)

    def connect(self) -> trio.abc.Stream:
        ours, theirs = memory_stream_pair()
        self._dial.send_nowait(theirs)
        return ours

    async def accept(self) -> trio.abc.Stream:
        return await self._dialled.receive()

    async def aclose(self) -> None:
        self._dialled.close()


async def call_tool(turn: ScriptedTurn, tool: str, **arguments: object) -> str:
    """Call a tool of the turn's gateway over HTTP, and return "OK" or "tool error"."""
    params = {"name": tool, "arguments": arguments}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    request = (
        "POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Authorization: Bearer {turn.env['COMPASS_GATEWAY_TOKEN']}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    )
    async with turn.context.container.listener.connect() as stream:
        await stream.send_all(request.encode())
        response = b"".join([chunk async for chunk in stream])
    result = json.loads(response.partition(b"\r\n\r\n")[2])["result"]
    return "tool error" if result["isError"] else "OK"
