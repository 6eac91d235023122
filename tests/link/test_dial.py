import ssl
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
import trustme
import wsproto
from hypothesis import given
from hypothesis import strategies as st
from wsproto.events import AcceptConnection, TextMessage

from compass_runner.link.address import parse_url
from compass_runner.link.dial import dial
from compass_runner.link.errors import DialFailed, TokenRefused
from compass_runner.link.listen import HttpRequest, HttpResponse, Upgrade
from compass_runner.protocol.errors import CompassError

from .ends import always, background, echo, hang, serving


async def dial_and_echo(url, token="t", **options):
    async with dial(url, "/v1/runner", token, **options) as transport:
        await transport.send(["hi"])
        return await transport.receive()


@pytest.fixture
def far(monkeypatch):
    """The other end of the memory stream that `dial` is given for a socket."""
    near, far = trio.testing.memory_stream_pair()

    async def connect(host, port):
        return near

    monkeypatch.setattr(trio, "open_tcp_stream", connect)
    return far


@asynccontextmanager
async def answering(far, answer):
    async def respond():
        await far.receive_some()
        await far.send_all(answer)
        await far.send_eof()

    async with background(respond):
        yield


@pytest.mark.parametrize(
    "url",
    ["", "h:80", "ftp://h", "ws://", "ws://h:x", "ws://[", "ws://u:p@h", "ws://h?q", "ws://h\n"],
)
def test_a_bad_url_is_refused_with_the_fix(url):
    with pytest.raises(CompassError, match=r"INVALID_ARGUMENT.*write it like"):
        parse_url(url)


@pytest.mark.parametrize("token", ["", "a b", "a\r\nX: y", "é", "a\n"])
async def test_a_token_must_fit_in_a_header(far, token):
    with pytest.raises(CompassError, match=r"INVALID_ARGUMENT.*token"):
        await dial_and_echo("ws://127.0.0.1", token)


async def test_the_prefix_and_the_token_reach_the_server():
    async def route(request):
        assert request == HttpRequest("GET", "/pre/%C3%A9/v1/runner", "t")
        return Upgrade(echo)

    async with serving(route) as port:
        assert await dial_and_echo(f"http://127.0.0.1:{port}/pre/é/") == "hi"


async def test_tls_works_and_a_bad_certificate_is_named():
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    async with serving(always(Upgrade(echo)), server) as port:
        assert await dial_and_echo(f"https://127.0.0.1:{port}", ssl_context=client) == "hi"
        with pytest.raises(DialFailed, match="certificate is not trusted"):
            await dial_and_echo(f"wss://127.0.0.1:{port}")


async def test_a_refused_connection_is_plain():
    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DialFailed, match=r"Connection refused$"):
            await dial_and_echo(f"ws://127.0.0.1:{deaf.getsockname()[1]}")


async def test_the_servers_401_refuses_the_token_in_safe_words():
    async with serving(always(HttpResponse(401, b"revoked\x1b[2J\n" + b"x" * 9999))) as port:
        with pytest.raises(TokenRefused, match=r"revoked\?\[2J x{1,300}$"):
            await dial_and_echo(f"ws://127.0.0.1:{port}")


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 401 No\r\nWWW-Authenticate: Basic\r\n\r\n",
        b'HTTP/1.1 403 No\r\nWWW-Authenticate: Bearer realm="compass"\r\n\r\n',
        b"HTTP/1.1 101 Yes\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n",
        b"HTTP/1.1 101 Yes\r\nSec-WebSocket-Protocol: \xff\r\n\r\n",
    ],
)
async def test_any_other_answer_fails_the_dial_at_once(far, autojump_clock, answer):
    async with answering(far, answer):
        with pytest.raises(DialFailed):
            await dial_and_echo("ws://127.0.0.1")
    assert trio.current_time() == 0


REFUSED = b'HTTP/1.1 401 No\r\nWWW-Authenticate: Bearer realm="compass"\r\n'


@pytest.mark.parametrize(
    ("rest", "hang_up", "seconds"),
    [
        (b"\r\nrevoked", True, 0),
        (b"\r\nrevoked", False, 1),
        (b"Content-Length: 99\r\n\r\nrevoked", True, 0),
        (b"Transfer-Encoding: chunked\r\n\r\n7\r\nrevoked\r\n0\r\n\r\n", False, 0),
        (b"\r\nrevoked" + b" " * 99_999, False, 0),
    ],
    ids=["ended", "stalled", "short", "chunked", "endless"],
)
async def test_a_refusal_counts_however_its_body_ends(far, autojump_clock, rest, hang_up, seconds):
    await far.send_all(REFUSED + rest)
    if hang_up:
        await far.send_eof()
    with pytest.raises(TokenRefused, match=r"token: revoked$"):
        await dial_and_echo("ws://127.0.0.1")
    assert trio.current_time() == seconds


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"SSH-2.0\r\n\r\n", "did not answer in HTTP"),
        (b"HTTP/1.1 101 Yes\r\n" + b"A: b\r\n" * 3000, "did not answer in HTTP"),
        (b"HTTP/1.1 101 Yes\r\n\r\n", "does not follow the websocket protocol"),
    ],
    ids=["ssh", "long", "no-upgrade"],
)
async def test_a_bad_answer_is_named(far, autojump_clock, answer, problem):
    await far.send_all(answer)
    with pytest.raises(DialFailed, match=problem):
        await dial_and_echo("ws://127.0.0.1")


async def test_a_frame_sent_along_with_the_answer_is_kept(far, autojump_clock):
    async def accept():
        server = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        server.receive_data(await far.receive_some())
        head = server.send(AcceptConnection(subprotocol="compass.v1"))
        await far.send_all(head + server.send(TextMessage("a\r\n\r\nb")))

    async with background(accept):
        with trio.fail_after(5):
            assert await dial_and_echo("ws://127.0.0.1") == "a\r\n\r\nb"


async def test_connecting_has_a_deadline(monkeypatch, autojump_clock):
    monkeypatch.setattr(trio, "open_tcp_stream", hang)
    with pytest.raises(DialFailed, match=r"connect.*10 s"):
        await dial_and_echo("ws://127.0.0.1")


@pytest.mark.parametrize(("scheme", "phase"), [("wss", "TLS"), ("ws", "websocket")])
async def test_each_handshake_has_a_deadline_and_closes_the_stream(
    far, autojump_clock, scheme, phase
):
    with pytest.raises(DialFailed, match=rf"{phase}.*10 s"):
        await dial_and_echo(
            f"{scheme}://127.0.0.1", ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
    with pytest.raises(trio.BrokenResourceError):
        await far.send_all(b"x")


@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_cancelling_a_handshake_is_prompt_and_closes_the_stream(far, autojump_clock, scheme):
    with trio.move_on_after(1):
        await dial_and_echo(
            f"{scheme}://127.0.0.1", ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
    assert trio.current_time() == 1
    with pytest.raises(trio.BrokenResourceError):
        await far.send_all(b"x")


ACCEPTED = (
    b"HTTP/1.1 101 Yes\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Protocol: compass.v1\r\nSec-WebSocket-Extensions: x\r\n"
    b"Sec-WebSocket-Accept: wrong\r\n\r\n"
)


@given(st.integers(0, len(ACCEPTED)), st.integers(0, 8), st.binary(max_size=12))
def test_no_answer_crashes_a_dial(monkeypatch, at, dropped, junk):
    async def main():
        near, far = trio.testing.memory_stream_pair()

        async def connect(host, port):
            return near

        monkeypatch.setattr(trio, "open_tcp_stream", connect)
        async with answering(far, ACCEPTED[:at] + junk + ACCEPTED[at + dropped :]):
            with pytest.raises(DialFailed):
                await dial_and_echo("ws://127.0.0.1:1")

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
