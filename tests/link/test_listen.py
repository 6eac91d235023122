import errno
import socket

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from wsproto.events import TextMessage

from compass_runner.link.errors import PeerSilent
from compass_runner.link.listen import HttpRequest, HttpResponse, Upgrade

from .ends import UPGRADE, always, background, echo, hang, raw_peer, read_all, serving_in_memory

GET = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"
OK = always(HttpResponse(200, b"ok"))
ECHO = always(Upgrade(echo))


async def ask(listener, head):
    stream = listener.connect()
    async with stream, background(stream.send_all, head):
        return await stream.receive_some()


@pytest.mark.parametrize(
    ("header", "token"), [(b"Bearer abc", "abc"), (b"bearer  abc", "abc"), (b"Basic abc", None)]
)
async def test_the_route_gets_the_path_and_the_token(header, token):
    seen = []

    async def route(request):
        seen.append(request)
        return HttpResponse(401, b"no")

    async with serving_in_memory(route) as listener:
        head = b"GET /a?b HTTP/1.1\r\nHost: h\r\nAuthorization: %s\r\n\r\n" % header
        assert b'WWW-Authenticate: Bearer realm="compass"' in await ask(listener, head)
    assert seen == [HttpRequest("GET", "/a", token)]


async def test_head_gets_no_body():
    async with serving_in_memory(OK) as listener:
        assert (await ask(listener, GET.replace(b"GET", b"HEAD"))).endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (GET, b"426"),
        (UPGRADE.replace(b"compass.v1", b"chat"), b"400"),
        (UPGRADE.replace(b"here", "hére".encode()), b"400"),
        (UPGRADE.replace(b": 13", b": 8"), b"426"),
        (b"\x16\x03\x01", b"400"),
        (b"GET /" + b"a" * 20_000, b"431"),
    ],
    ids=["plain", "subprotocol", "host", "version", "tls", "long"],
)
async def test_a_bad_upgrade_is_refused_and_the_server_lives(autojump_clock, head, status):
    async with serving_in_memory(ECHO) as listener:
        assert (await ask(listener, head)).split()[1] == status
        await raw_peer(listener)


async def test_a_frame_sent_along_with_the_head_is_kept(autojump_clock):
    async with serving_in_memory(ECHO) as listener:
        stream = listener.connect()
        await stream.send_all(UPGRADE + b"\x81\x81\0\0\0\0a")
        heard = b""
        with trio.fail_after(5):
            while not heard.endswith(b"\x81\x01a"):
                heard += await stream.receive_some()
        assert heard.startswith(b"HTTP/1.1 101")


async def test_a_head_has_a_deadline(autojump_clock):
    async with serving_in_memory(OK) as listener:
        stream = listener.connect()
        await stream.send_all(GET[:9])
        assert await read_all(stream) == b""
        assert trio.current_time() == 10


async def test_the_answer_to_a_handshake_has_a_deadline(autojump_clock, caplog):
    async with serving_in_memory(ECHO) as listener:
        stream = listener.connect()
        await stream.send_all(UPGRADE)
        await trio.sleep(11)
        with pytest.raises(trio.BrokenResourceError):
            await stream.send_all(b"x")
    assert "did not take the answer" in caplog.text


async def test_a_route_has_a_deadline(autojump_clock):
    async with serving_in_memory(hang) as listener:
        assert b" 503 " in await ask(listener, GET)


async def test_a_failing_route_is_a_500():
    async with serving_in_memory(lambda _: 1 / 0) as listener:
        assert b" 500 " in await ask(listener, GET)


async def test_idle_sockets_make_way_for_a_real_peer(autojump_clock):
    async with serving_in_memory(OK) as listener:
        oldest = listener.connect()
        await trio.testing.wait_all_tasks_blocked()
        for _ in range(300):
            listener.connect()
        assert (await ask(listener, GET)).endswith(b"ok")
        assert await read_all(oldest) == b""
        assert trio.current_time() == 0


async def test_running_out_of_files_is_survived_and_logged_once(autojump_clock, caplog):
    async with serving_in_memory(OK) as listener:
        for _ in range(5):
            listener.arrivals.send_nowait(OSError(errno.EMFILE, "Too many open files"))
        assert (await ask(listener, GET)).endswith(b"ok")
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("error", "traceback"), [(PeerSilent("x"), False), (KeyError(), True)])
async def test_a_failing_handler_costs_one_connection(autojump_clock, caplog, error, traceback):
    async def handle(transport):
        await transport.receive()
        raise error

    async with serving_in_memory(always(Upgrade(handle))) as listener:
        peer = await raw_peer(listener)
        await peer.say(TextMessage("go"))
        assert await peer.close_code() == 1011
        await trio.sleep(2)
        await raw_peer(listener)
    assert [bool(record.exc_info) for record in caplog.records] == [traceback]


@given(st.integers(0, len(UPGRADE)), st.integers(0, 8), st.binary(max_size=12))
def test_no_head_crashes_a_connection(caplog, at, dropped, junk):
    async def main():
        async with serving_in_memory(ECHO) as listener:
            return await ask(listener, UPGRADE[:at] + junk + UPGRADE[at + dropped :])

    answer = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert answer[:10] in (b"", b"HTTP/1.1 1", b"HTTP/1.1 4")
    assert not any(record.exc_info for record in caplog.records)


async def test_trio_turns_nagle_off():
    async with trio.SocketStream(trio.socket.socket()) as stream:
        assert stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
