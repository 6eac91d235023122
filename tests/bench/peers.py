"""What the runner is compared with. Each runs as a process of its own, and dials the driver."""

import runpy
import sys

SUBPROTOCOLS = ["compass.v1"]


def trio_echo():
    import trio
    from trio_websocket import open_websocket_url

    async def main():
        url = sys.argv[1]
        async with open_websocket_url(url, subprotocols=SUBPROTOCOLS, message_queue_size=256) as ws:
            while True:
                await ws.send_message(await ws.get_message())

    trio.run(main)


def asyncio_echo():
    import asyncio

    from websockets.asyncio.client import connect

    async def main():
        options = {"compression": None, "proxy": None, "ping_interval": None, "max_queue": 256}
        async with connect(sys.argv[1], subprotocols=SUBPROTOCOLS, **options) as ws:
            async for message in ws:
                await ws.send(message)

    asyncio.run(main())


def serial_runner():
    """The product, but its receive loop finishes each command before it reads the next."""
    import trio

    from compass_runner.core import Dispatcher

    async def run(self, handle, *, on_error, background):
        with self._scope:
            async with trio.open_nursery() as nursery:
                for task in self._write_results, *background:
                    nursery.start_soon(task)
                while (commands := await self._receive()) is not None:
                    for _ in filter(self._admit, commands):
                        await self._run_oldest(handle, on_error)
                nursery.cancel_scope.cancel()

    Dispatcher.run = run
    runpy.run_module("compass_runner", run_name="__main__")


if __name__ == "__main__":
    PEERS = {"trio-websocket": trio_echo, "websockets": asyncio_echo, "serial": serial_runner}
    PEERS[sys.argv.pop(1)]()
