"""Serves a command of its own through the core: `python examples/own_commands.py`.

Send {"id": "1", "oven": "left", "seconds": 3} to the URL that it prints. An oven bakes one thing at
a time, two ovens may be on at once, and an id that is sent again is baked only once.
"""

import json

import trio
from trio_websocket import ConnectionClosed, serve_websocket

from compass_runner.core import ContainerLocks, Dispatcher, Ledger, ProvisionLimit

ledger, locks, limit = Ledger(), ContainerLocks(), ProvisionLimit(2)


class JsonConnection:
    def __init__(self, websocket):
        self.websocket = websocket

    async def receive(self):
        try:
            return [await self.websocket.get_message()]
        except ConnectionClosed as closed:
            raise (trio.EndOfChannel if closed.reason.code == 1000 else closed) from None

    async def send(self, results):
        with trio.fail_after(10):
            for result in results:
                await self.websocket.send_message(json.dumps(result))


async def handle(message):
    async def bake():
        async with locks.hold(command["oven"]), limit.slot():
            await trio.sleep(command["seconds"])
            return {"id": command["id"], "baked_at": trio.current_time()}

    command = json.loads(message)
    return await ledger.once(command["id"], command, bake)


async def serve(request):
    dispatcher = Dispatcher(JsonConnection(await request.accept()))
    try:
        await dispatcher.run(handle, on_error=lambda sent, why: {"error": f"{sent!r}: {why!r}"})
    except Exception as cause:  # One connection's failure must not end the others.
        print(f"a connection failed: {cause!r}")


async def main():
    async with trio.open_nursery() as nursery:
        server = await nursery.start(serve_websocket, serve, "127.0.0.1", 0, None)
        print(f"ws://127.0.0.1:{server.port}", flush=True)


try:
    trio.run(main)
except* KeyboardInterrupt:
    print("stopped")
