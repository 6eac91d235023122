"""What trio-websocket does when left alone. If one of these fails, a workaround can go."""

import inspect
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from trio_websocket import (
    ConnectionClosed,
    ConnectionRejected,
    wrap_client_stream,
    wrap_server_stream,
)
from wsproto.events import Ping, TextMessage
from wsproto.utilities import LocalProtocolError

from .ends import UPGRADE, RawPeer, background, read_all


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


async def dial_and_get(answer):
    near, far = trio.testing.memory_stream_pair()
    await far.send_all(answer)
    await far.send_eof()
    async with trio.open_nursery() as nursery:
        await wrap_client_stream(nursery, near, "h", "/")


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 401 No\r\n\r\nrevoked"])
async def test_the_handshake_hangs_on_an_end_of_stream(autojump_clock, answer):
    assert await hangs(dial_and_get, answer)


async def test_a_refusal_is_kept_whatever_its_size():
    with pytest.RaisesGroup(ConnectionRejected) as caught:
        await dial_and_get(b"HTTP/1.1 502 No\r\nContent-Length: 500000\r\n\r\n" + bytes(500_000))
    assert len(caught.value.exceptions[0].body) == 500_000


async def test_plain_http_never_reaches_the_handler(autojump_clock):
    near, far = trio.testing.memory_stream_pair()
    await far.send_all(b"GET /healthz HTTP/1.1\r\nHost: here\r\n\r\n")
    async with trio.open_nursery() as nursery:
        assert await hangs(wrap_server_stream, nursery, near)
    assert (await read_all(far)).startswith(b"HTTP/1.1 400")


def test_the_wrappers_take_no_wsproto_connection():
    """Any new parameter may be a way to pass our `Framing`, or an extension."""
    shared = {"nursery", "stream", "message_queue_size", "max_message_size", "receive_buffer_size"}
    request = {"host", "resource", "subprotocols", "extra_headers"}
    assert set(inspect.signature(wrap_server_stream).parameters) == shared
    assert set(inspect.signature(wrap_client_stream).parameters) == shared | request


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


async def test_the_size_limit_ignores_headers_and_empty_fragments(autojump_clock):
    async with bare(max_message_size=4) as (socket, peer, _):
        await peer.say(TextMessage("", message_finished=False))
        await peer.stream.send_all(b"\x00\x80\0\0\0\0" * 1000)
        await peer.stream.send_all(b"\x80\xff" + (2**40).to_bytes(8) + bytes(4))
        assert await hangs(peer.hear)
        assert len(socket._message_parts) > 1000


async def test_a_bad_frame_gets_no_close_frame():
    async with bare() as (_, peer, _):
        await peer.stream.send_all(b"\x83\x80\0\0\0\0")
        assert await read_all(peer.stream) == b""


async def test_each_message_sent_takes_a_tick():
    async def write_at_once(data):
        pass

    async with bare() as (socket, _, _):
        socket._stream.send_all = write_at_once
        with trio.testing.assert_checkpoints():
            await socket.send_message("a")


async def test_closing_drops_messages_and_has_no_deadline(autojump_clock):
    async with bare() as (socket, peer, _), background(peer.close_code):
        await peer.say(TextMessage("arrived"))
        await trio.testing.wait_all_tasks_blocked()
        assert await hangs(socket.aclose)
        with pytest.raises(ConnectionClosed):
            await socket.get_message()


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
