import gc
import ssl
import weakref

import pytest
import trio
import trio.testing

from compass_runner.link import listen, tls
from compass_runner.link.listen import HttpResponse, serve_http

from ..link.ends import MemoryListener, always, background, read_all, serving

OK = always(HttpResponse(200, b"ok"))


async def test_idle_sockets_displace_their_own_address_first(pki, monkeypatch):
    monkeypatch.setattr(listen, "_MAX_UNAUTHENTICATED", 3)
    async with serving(OK, tls.load_certificate(pki.cert, pki.key).context) as port:
        slow = await trio.open_tcp_stream("127.0.0.1", port, local_address="127.0.0.2")
        idle = [await trio.open_tcp_stream("127.0.0.1", port) for _ in range(6)]
        try:
            with trio.fail_after(5):
                assert await read_all(idle[0]) == b""
            secured = await tls.start(slow, "localhost", tls.trusting(pki.ca))
            await secured.send_all(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
            assert (await secured.receive_some()).endswith(b"ok")
        finally:
            for stream in (slow, *idle):
                await stream.aclose()


@pytest.mark.parametrize("said", [b"", b"\x16\x03\x01\x02\x00"])
async def test_a_tls_handshake_has_a_deadline(pki, autojump_clock, said):
    listener = MemoryListener()
    secure = trio.SSLListener(listener, tls.load_certificate(pki.cert, pki.key).context)
    async with background(serve_http, [secure], OK):
        stream = listener.connect()
        await stream.send_all(said)
        assert await read_all(stream) == b""
        assert trio.current_time() == 10


async def test_a_silent_peers_tls_state_is_freed_without_a_garbage_collection(pki, autojump_clock):
    made = weakref.WeakSet()

    class Tracked(ssl.SSLObject):
        def do_handshake(self):
            made.add(self)
            super().do_handshake()

    context = tls.load_certificate(pki.cert, pki.key).context
    context.sslobject_class = Tracked
    listener = MemoryListener()
    gc.disable()
    try:
        async with background(serve_http, [trio.SSLListener(listener, context)], OK):
            stream = listener.connect()
            await trio.testing.wait_all_tasks_blocked()
            assert len(made) == 1
            await read_all(stream)
            await trio.testing.wait_all_tasks_blocked()
            assert not made
    finally:
        gc.enable()
