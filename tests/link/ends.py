"""Ends of connections for the link tests: real servers, and raw peers over memory streams."""

from contextlib import asynccontextmanager

import trio
import trio.testing
import wsproto
from wsproto import events

from compass_runner.link.listen import Upgrade, serve_http

UPGRADE = (
    b"GET /v1/runner HTTP/1.1\r\nHost: here\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: compass.v1\r\n\r\n"
)


async def echo(transport):
    try:
        while True:
            await transport.send([await transport.receive()])
    except trio.EndOfChannel:
        pass


async def hang(*_):
    await trio.sleep_forever()


def always(answer):
    async def route(request):
        return answer

    return route


@asynccontextmanager
async def background(*work):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(*work)
        yield nursery
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def serving(route, tls=None):
    """`serve_http` on loopback. Gives the port."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listener.socket.getsockname()[1]
    async with background(
        serve_http, [trio.SSLListener(listener, tls) if tls else listener], route
    ):
        yield port


class MemoryListener(trio.abc.Listener):
    """Its streams have no buffer, so a write lasts until the other end has read it."""

    def __init__(self):
        self.arrivals, self._arrived = trio.open_memory_channel(1000)

    def connect(self):
        near, far = trio.testing.lockstep_stream_pair()
        self.arrivals.send_nowait(far)
        return near

    async def accept(self):
        if isinstance(arrival := await self._arrived.receive(), Exception):
            raise arrival
        return arrival

    async def aclose(self):
        await trio.lowlevel.checkpoint()


@asynccontextmanager
async def serving_in_memory(route):
    listener = MemoryListener()
    async with background(serve_http, [listener], route):
        yield listener


async def read_all(stream):
    return b"".join([data async for data in stream])


class RawPeer:
    """A websocket client that does nothing by itself, not even pong."""

    def __init__(self, stream):
        self.stream = stream
        self._framer = wsproto.Connection(wsproto.ConnectionType.CLIENT)

    async def say(self, *said):
        fresh = wsproto.Connection
        await self.stream.send_all(
            b"".join(fresh(wsproto.ConnectionType.CLIENT).send(each) for each in said)
        )

    async def hear(self):
        """The events in the next write."""
        self._framer.receive_data(await self.stream.receive_some(2**20) or None)
        return list(self._framer.events())

    async def close_code(self):
        while True:
            for event in await self.hear():
                if isinstance(event, events.CloseConnection):
                    return event.code


async def raw_peer(listener):
    stream = listener.connect()
    await stream.send_all(UPGRADE)
    assert (await stream.receive_some()).startswith(b"HTTP/1.1 101")
    return RawPeer(stream)


@asynccontextmanager
async def transport_and_peer():
    give, take = trio.open_memory_channel(1)

    async def hold(transport):
        give.send_nowait(transport)
        await trio.sleep_forever()

    async with serving_in_memory(always(Upgrade(hold))) as listener:
        peer = await raw_peer(listener)
        yield await take.receive(), peer
