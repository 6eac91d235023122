"""What trio-websocket does when left alone. If one of these fails, a workaround can go."""

from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from trio_websocket import wrap_client_stream, wrap_server_stream
from wsproto.events import Ping, TextMessage
from wsproto.utilities import LocalProtocolError

from .ends import UPGRADE, RawPeer


@asynccontextmanager
async def bare(head=UPGRADE, **options):
    near, far = trio.testing.lockstep_stream_pair()

    async def greet():
        await far.send_all(head)
        await far.receive_some()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(greet)
        request = await wrap_server_stream(nursery, near, **options)
        yield await request.accept(), RawPeer(far), nursery
        nursery.cancel_scope.cancel()


async def hangs(work, *args):
    with trio.move_on_after(3600) as scope:
        await work(*args)
    return scope.cancelled_caught


async def test_the_handshake_hangs_on_an_end_of_stream(autojump_clock):
    near, far = trio.testing.memory_stream_pair()
    await far.send_eof()
    async with trio.open_nursery() as nursery:
        assert await hangs(wrap_client_stream, nursery, near, "h", "/")


async def test_it_never_pings(autojump_clock):
    async with bare() as (_, peer, _):
        assert await hangs(peer.hear)


async def test_a_full_queue_stops_pongs(autojump_clock):
    async with bare() as (_, peer, _):
        await peer.say(TextMessage("a"), TextMessage("b"), Ping())
        assert await hangs(peer.hear)


async def test_a_pong_holds_the_reader_behind_a_write(autojump_clock):
    async with bare() as (socket, peer, nursery):
        nursery.start_soon(socket.send_message, "unread")
        await trio.testing.wait_all_tasks_blocked()
        await peer.say(Ping(), TextMessage("a"))
        assert await hangs(socket.get_message)


async def test_the_size_limit_counts_characters():
    async with bare(max_message_size=4) as (socket, peer, _):
        await peer.say(TextMessage("éééé"))
        assert await socket.get_message() == "éééé"


async def test_a_send_goes_ahead_after_a_cancelled_one(autojump_clock):
    async with bare() as (socket, peer, nursery):
        assert await hangs(socket.send_message, "first")
        # This stream keeps the tail of a cancelled write, which a socket would never have got.
        assert await peer.stream.receive_some() == b"\x81\x05first"
        nursery.start_soon(socket.send_message, "second")
        assert await peer.stream.receive_some() == b"\x81\x06second"


async def test_a_ping_during_a_close_crashes_the_reader(autojump_clock):
    with pytest.RaisesGroup(LocalProtocolError):
        async with bare() as (socket, peer, nursery):
            nursery.start_soon(socket.aclose)
            await peer.close_code()
            await peer.say(Ping())
            await trio.sleep(1)


async def test_a_host_that_is_not_ascii_crashes_the_reader():
    with pytest.RaisesGroup(UnicodeError):
        async with bare(UPGRADE.replace(b"here", "hére".encode())):
            pass
