"""Real sockets, with the `websockets` package at the other end."""

from contextlib import asynccontextmanager, suppress
from threading import Thread

import pytest
import trio
from trio.to_thread import run_sync
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from compass_runner.link.dial import dial
from compass_runner.link.errors import DialFailed
from compass_runner.link.listen import Upgrade
from compass_runner.protocol.limits import MAX_MESSAGE_BYTES

from .ends import always, echo, serving

LARGEST = "é" * (MAX_MESSAGE_BYTES // 2)


@asynccontextmanager
async def their_server(subprotocols=("compass.v1",)):
    """Gives its URL, and a channel of the close codes that it has seen."""
    closed, codes = trio.open_memory_channel(1)
    token = trio.lowlevel.current_trio_token()

    def handle(socket):
        with suppress(ConnectionClosed):
            for message in socket:
                socket.send(message)
        token.run_sync_soon(closed.send_nowait, socket.protocol.close_rcvd.code)

    with serve(handle, "127.0.0.1", 0, subprotocols=subprotocols, max_size=None) as server:
        thread = Thread(target=server.serve_forever)
        thread.start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", codes
    await run_sync(thread.join)


def their_client(port):
    return connect(f"ws://127.0.0.1:{port}", subprotocols=["compass.v1"], max_size=None)


async def test_messages_come_back_and_leaving_closes_with_1000():
    async with their_server() as (url, codes):
        async with dial(url, "/", "t") as transport:
            await transport.send(["a", "", "é" * 100_000])
            assert [await transport.receive() for _ in range(3)] == ["a", "", "é" * 100_000]
        assert await codes.receive() == 1000


async def test_cancelling_closes_with_1001():
    async with their_server() as (url, codes):
        with trio.CancelScope() as scope:
            async with dial(url, "/", "t") as transport:
                scope.cancel()
                await transport.send(["never begun"])
        assert scope.cancelled_caught
        assert await codes.receive() == 1001


async def test_an_error_closes_with_1011_and_comes_out_bare_even_if_cancelled():
    async with their_server() as (url, codes):
        with pytest.raises(KeyError), trio.CancelScope() as scope:
            async with dial(url, "/", "t"):
                scope.cancel()
                raise KeyError
        assert await codes.receive() == 1011


async def test_a_server_must_agree_to_the_subprotocol():
    async with their_server(subprotocols=None) as (url, _):
        with pytest.raises(DialFailed, match=r"does not speak compass\.v1"):
            async with dial(url, "/", "t"):
                pass


async def test_the_limit_is_in_bytes():
    def talk(port):
        with their_client(port) as socket:
            socket.send(LARGEST)
            assert len(socket.recv()) == len(LARGEST)
            with pytest.raises(ConnectionClosed) as closed:
                socket.send(LARGEST + "a")
                socket.recv()
        return closed.value.rcvd.code

    async with serving(always(Upgrade(echo))) as port:
        assert await run_sync(talk, port) == 1009


async def test_shutting_down_closes_with_1001():
    def talk(port, stop):
        with their_client(port) as socket:
            assert socket.ping().wait(30)
            trio.from_thread.run_sync(stop.set)
            with pytest.raises(ConnectionClosed) as closed:
                socket.recv()
        assert closed.value.rcvd.code == 1001

    async with trio.open_nursery() as nursery, serving(always(Upgrade(echo))) as port:
        stop = trio.Event()
        nursery.start_soon(run_sync, talk, port, stop)
        await stop.wait()
