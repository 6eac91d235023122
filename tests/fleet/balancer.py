"""A TCP load balancer on loopback: each connection goes to the next server in turn."""

from collections import deque
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import trio

from compass_runner._nursery import open_service_nursery


async def _carry(source, sink, both):
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    both.cancel()


class Balancer:
    def __init__(self, port, urls):
        self.url = f"ws://127.0.0.1:{port}"
        self._ports = deque(urlsplit(url).port for url in urls)

    def withdraw(self, url):
        """A dead server's port may soon be someone else's."""
        self._ports.remove(urlsplit(url).port)

    def skip(self):
        self._ports.rotate(-1)

    async def serve(self, near):
        port = self._ports[0]
        self.skip()
        with suppress(OSError):
            far = await trio.open_tcp_stream("127.0.0.1", port)
            async with far, trio.open_nursery() as nursery:
                carry = partial(_carry, both=nursery.cancel_scope)
                nursery.start_soon(carry, near, far)
                nursery.start_soon(carry, far, near)


@asynccontextmanager
async def open_balancer(urls):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    balancer = Balancer(listener.socket.getsockname()[1], urls)
    async with listener, open_service_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, balancer.serve, [listener])
        yield balancer
