"""The websocket transport against a raw peer, on a virtual clock."""

from contextlib import suppress

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked
from wsproto import ConnectionType
from wsproto.events import CloseConnection, Ping, Pong, TextMessage

from compass_runner.link import errors
from compass_runner.link.websocket import open_transport
from compass_runner.protocol.limits import MAX_MESSAGE_BYTES, KiB, MiB

from .ends import background, read_all, transport_and_peer


async def read_for_ever(peer, pause=0):
    while await peer.stream.receive_some(64 * KiB):  # noqa: ASYNC110
        await trio.sleep(pause)


async def test_the_messages_of_a_send_share_one_write(autojump_clock):
    async with (
        transport_and_peer() as (transport, peer),
        background(transport.send, ["a", "b", "c"]),
    ):
        assert [event.data for event in await peer.hear()] == ["a", "b", "c"]


async def test_a_stuck_send_fails_and_ends_both_directions(autojump_clock):
    async with transport_and_peer() as (transport, _):
        with pytest.raises(errors.SendFailed, match="20 s"):
            await transport.send(["a"])
        assert 20 <= trio.current_time() <= 21
        with pytest.raises(errors.SendFailed):
            await transport.receive()


async def test_a_slow_upload_is_neither_stuck_nor_silence(autojump_clock):
    async with (
        transport_and_peer() as (transport, peer),
        background(transport.keepalive) as nursery,
    ):
        nursery.start_soon(read_for_ever, peer, 15)
        await transport.send(["x" * MiB])
        assert trio.current_time() > 200


async def test_a_pong_does_not_hold_the_reader_behind_a_large_write(autojump_clock):
    async with transport_and_peer() as (transport, peer), background(transport.send, ["x" * MiB]):
        await wait_all_tasks_blocked()
        await peer.say(Ping(), TextMessage("still here"))
        assert await transport.receive() == "still here"
        assert trio.current_time() == 0


async def test_pings_are_answered_while_messages_wait(autojump_clock):
    async with transport_and_peer() as (_, peer):
        await peer.say(*[TextMessage("a")] * 50, Ping(b"hi"))
        assert await peer.hear() == [Pong(b"hi")]


async def test_pongs_for_a_peer_that_does_not_read_are_bounded(autojump_clock):
    async with transport_and_peer() as (_, peer):
        await peer.say(Ping())
        await wait_all_tasks_blocked()
        await peer.say(*[Ping()] * 1500)
        await trio.sleep(1)
        assert [len(await peer.hear()) for _ in range(2)] == [1, 1024]


async def test_reading_pauses_while_too_much_waits_and_that_is_not_silence(autojump_clock):
    async with (
        transport_and_peer() as (transport, peer),
        background(transport.keepalive) as nursery,
    ):
        nursery.start_soon(read_for_ever, peer)
        sent = 0
        with trio.move_on_after(100):
            while sent < 100:
                await peer.say(TextMessage("x" * 32 * KiB))
                sent += 1
        assert sent == 32
        for _ in range(sent):
            await transport.receive()
        assert len(await transport.receive()) == 32 * KiB  # The one that was held up.


async def test_three_silent_intervals_end_the_link(autojump_clock):
    async with transport_and_peer() as (transport, peer), background(read_for_ever, peer):
        with pytest.raises(errors.PeerSilent):
            await transport.keepalive()
        assert trio.current_time() == 30


async def test_pings_go_out_every_interval_and_any_bytes_count_as_life(autojump_clock):
    async with transport_and_peer() as (transport, peer), background(transport.keepalive):
        await peer.stream.send_all(b"\x81\xfd\0\0\0\0")
        for beat in range(1, 10):
            assert await peer.hear() == [Ping()]
            assert trio.current_time() == 10 * beat
            await peer.stream.send_all(b"x")


async def test_being_suspended_is_not_the_peers_silence(autojump_clock):
    async with transport_and_peer() as (transport, peer), background(transport.keepalive):
        await wait_all_tasks_blocked()
        autojump_clock.jump(3600)
        assert await peer.hear() == [Ping()]


async def test_a_stuck_ping_ends_a_link_whose_peer_only_talks(autojump_clock):
    async def chatter(peer):
        while True:
            await peer.say(Pong())
            await trio.sleep(7)

    async with transport_and_peer() as (transport, peer), background(chatter, peer):
        with pytest.raises(errors.SendFailed), trio.fail_after(60):
            await transport.keepalive()


@pytest.mark.parametrize(
    ("code", "end"),
    [
        (1000, trio.EndOfChannel),
        (1001, trio.EndOfChannel),
        (1011, errors.ConnectionLost),
        (4401, errors.TokenRefused),
        (4409, errors.Replaced),
    ],
)
async def test_a_close_comes_after_the_messages_and_holds_both_ways(autojump_clock, code, end):
    async with transport_and_peer() as (transport, peer):
        await peer.say(TextMessage("last"), CloseConnection(code), Ping())
        assert await peer.close_code() == code
        with pytest.raises(end):
            await transport.send(["late"])
        assert await transport.receive() == "last"
        with pytest.raises(end):
            await transport.receive()


async def test_an_end_of_stream_is_not_a_clean_close(autojump_clock):
    async with transport_and_peer() as (transport, peer):
        await peer.stream.aclose()
        with pytest.raises(errors.ConnectionLost):
            await transport.receive()


async def test_closing_is_bounded_and_survives_a_ping_and_keeps_messages(autojump_clock):
    async with transport_and_peer() as (transport, peer):
        await peer.say(TextMessage("kept"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transport.close, 4409)
            assert await peer.close_code() == 4409
            await peer.say(Ping())
        assert trio.current_time() == 1
        assert await transport.receive() == "kept"


async def test_nothing_follows_a_cut_off_send(autojump_clock):
    async with transport_and_peer() as (transport, peer):
        with trio.move_on_after(1):
            await transport.send(["x" * MiB])
        with pytest.raises(errors.SendFailed, match="cut off"):
            await transport.send(["next"])
        await transport.close()
        assert (await read_all(peer.stream)).rstrip(b"x") == b"\x81\x7f" + MiB.to_bytes(8)


async def test_an_oversize_message_is_refused_from_its_header(autojump_clock):
    async with transport_and_peer() as (transport, peer):
        header = b"\x81\xff" + (MAX_MESSAGE_BYTES + 1).to_bytes(8) + bytes(4)
        await peer.stream.send_all(b"\x81\x81\0\0\0\0a" + header)
        assert await peer.close_code() == 1009
        assert await transport.receive() == "a"
        with pytest.raises(errors.ConnectionLost, match="1009"):
            await transport.receive()


async def test_an_oversize_message_is_not_sent(autojump_clock):
    async with transport_and_peer() as (transport, _):
        with pytest.raises(errors.SendFailed, match="bytes"):
            await transport.send(["é" * (MAX_MESSAGE_BYTES // 2 + 1)])


@pytest.mark.parametrize(
    ("frame", "code"), [(b"\x83\x80\0\0\0\0", 1002), (b"\x81\x81\0\0\0\0\xff", 1007)]
)
async def test_a_bad_frame_is_answered_with_its_close_code(autojump_clock, frame, code):
    async with transport_and_peer() as (transport, peer):
        await peer.stream.send_all(frame)
        assert await peer.close_code() == code
        with pytest.raises(errors.ConnectionLost, match=str(code)):
            await transport.receive()


async def test_an_end_of_stream_is_not_answered_with_a_close_frame(autojump_clock):
    async with transport_and_peer() as (_, peer):
        await peer.stream.send_eof()
        assert await read_all(peer.stream) == b""


async def test_the_replies_to_a_burst_share_writes(autojump_clock):
    async def receive_all(transport):
        while True:
            pending.send_nowait(await transport.receive())

    async def reply(transport):
        async for first in waiting:
            rest = range(waiting.statistics().current_buffer_used)
            await transport.send([first, *(waiting.receive_nowait() for _ in rest)])

    pending, waiting = trio.open_memory_channel(320)
    async with transport_and_peer() as (transport, peer), background(reply, transport) as nursery:
        nursery.start_soon(receive_all, transport)
        await peer.say(*[TextMessage("a")] * 320)
        writes = []
        while sum(writes) < 320:
            writes.append(len(await peer.hear()))
        assert 5 < len(writes) < 15


@pytest.mark.parametrize("last", [Ping(), CloseConnection(1000)])
async def test_a_send_does_not_wait_for_messages_that_nobody_takes(autojump_clock, last):
    async with transport_and_peer() as (transport, peer), background(read_for_ever, peer):
        await peer.say(*[TextMessage("a")] * 100, last)
        await transport.receive()
        with trio.fail_after(1):
            await transport.send(["reply"])


async def test_two_ends_that_both_write_a_lot_and_ping_do_not_deadlock(autojump_clock):
    async def talk(stream, side):
        async with (
            open_transport(stream, side, b"", keepalive=1) as transport,
            background(transport.keepalive) as nursery,
        ):
            nursery.start_soon(transport.send, ["x" * MiB] * 4)
            for _ in range(4):
                await trio.sleep(2)
                assert len(await transport.receive()) == MiB
            await trio.sleep(2)

    streams = trio.testing.lockstep_stream_pair()
    async with trio.open_nursery() as nursery:
        for stream, side in zip(streams, ConnectionType, strict=True):
            nursery.start_soon(talk, stream, side)


FRAMES = [b"\x81\x01a", b"\x01\x00", b"\x80\x00", b"\x89\x00", b"\x8a\x00", b"\x88\x00"]


@given(st.lists(st.sampled_from(FRAMES) | st.binary(max_size=6), max_size=6), st.integers(0, 9))
def test_no_input_crashes_or_hangs_a_transport(pieces, cut):
    async def main():
        near, far = trio.testing.memory_stream_pair()
        data = b"".join(pieces)
        await far.send_all(data[cut:])
        await far.send_eof()
        with trio.fail_after(5), suppress(errors.ConnectionLost):
            async with open_transport(near, ConnectionType.CLIENT, data[:cut], keepalive=9) as ours:
                while True:
                    message = await ours.receive()
                    await ours.send([str(message)])

    with suppress(trio.EndOfChannel):
        trio.run(main, clock=MockClock(autojump_threshold=0))
