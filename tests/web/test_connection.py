"""One request on a real socket. This pins what we rely on in Hypercorn's undocumented classes."""

import shutil
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing

from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link.listen import Handover, serve_http
from compass_runner.store import tokens
from compass_runner.web import app, connection
from compass_runner.web.pages import routing, templating

from ..link.ends import always, background, read_all
from ..waiting import eventually

GET = b"GET / HTTP/1.1\r\nHost: here\r\n%b\r\n"
POST = GET.replace(b"GET", b"POST")


async def echo(scope, receive, send):
    try:
        status, body = 200, (await receive())["body"]
    except connection.HTTPException as refusal:
        status, body = refusal.status_code, b""
    head = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": head})
    await send({"type": "http.response.body", "body": body})


class Flood:
    """An application that sends until it is cancelled."""

    def __init__(self):
        self.sent, self.ended = 0, trio.Event()

    async def __call__(self, scope, receive, send):
        try:
            await send({"type": "http.response.start", "status": 200})
            while True:
                await send({"type": "http.response.body", "body": bytes(10**6), "more_body": True})
                self.sent += 1
        finally:
            self.ended.set()


@asynccontextmanager
async def connected_to(application, guard=trio.sleep_forever):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    serve = partial(connection.serve_request, application, max_body=100, guard=guard)
    with trio.fail_after(15):  # That is less than any of the server's own deadlines.
        async with await trio.open_tcp_stream(*listener.socket.getsockname()) as stream:  # noqa: SIM117
            async with background(serve_http, [listener], always(Handover(serve, True))):
                yield stream


@pytest.mark.parametrize(
    ("sent", "status", "body"),
    [
        (POST % b"Content-Length: 12\r\n" + b"\nupgrade: me", 200, b"\nupgrade: me"),
        (
            POST % b"Transfer-Encoding: chunked\r\n" + b"1\r\na\r\n" * 30 + b"0\r\n\r\n",
            200,
            b"a" * 30,
        ),
        (GET % b"Connection: upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n", 200, b""),
        (GET % b"Connection: upgrade\r\nUpgrade: websocket\r\n", 200, b""),
        (GET % b"" * 2, 200, b""),
        (POST % b"Content-Length: 101\r\n", 413, b""),
        (POST % b"Transfer-Encoding: chunked\r\n" + b"1\r\na\r\n" * 500, 413, b""),
        (POST % b"Transfer-Encoding: chunked\r\n" + b"nonsense\r\n", 400, b""),
    ],
    ids=["body", "chunks", "h2c", "websocket", "two", "long", "long-chunks", "bad-chunk"],
)
async def test_one_request_is_answered_and_the_connection_is_closed(sent, status, body, caplog):
    async with connected_to(echo) as stream:
        await stream.send_all(sent)
        head, _, rest = (await read_all(stream)).partition(b"\r\n\r\n")
    assert (int(head.split()[1]), rest) == (status, body)
    assert b"connection: close" in head
    assert not caplog.records


async def test_a_body_has_a_deadline(monkeypatch):
    monkeypatch.setattr(connection, "BODY_SECONDS", 0)
    async with connected_to(echo) as stream:
        await stream.send_all(POST % b"Content-Length: 1\r\n")
        assert (await read_all(stream)).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("ending", ["shutdown", "deadline", "guard", "client"])
async def test_a_reader_that_stalls_holds_nothing_up(ending, monkeypatch, caplog):
    flood, revoked = Flood(), trio.Event()
    if ending == "deadline":
        monkeypatch.setattr(connection, "SEND_SECONDS", 0.05)
    began = trio.current_time()
    async with connected_to(flood, revoked.wait) as stream:
        await stream.send_all(GET % b"")
        await stream.receive_some(1)
        await trio.testing.wait_all_tasks_blocked(0.01)
        if ending == "guard":
            revoked.set()
        elif ending == "client":
            await stream.aclose()
        if ending != "shutdown":
            await flood.ended.wait()
    assert trio.current_time() - began < 15, "a shielded send has run to its own deadline"
    assert flood.sent < 50, "it was not made to wait"
    assert not caplog.records


async def test_streams_are_counted_and_end_with_their_token(tmp_path, empty_database, monkeypatch):
    monkeypatch.setattr(app, "MAX_OPEN", 2)
    shutil.copy(empty_database, tmp_path)
    async with host_server(ServerOptions(state_dir=tmp_path)) as hosted, AsyncExitStack() as stack:

        async def follow(token):
            stream = await trio.open_tcp_stream("127.0.0.1", int(hosted.url.rpartition(":")[2]))
            await stack.enter_async_context(stream)
            headers = b"Accept: text/event-stream\r\nAuthorization: Bearer %b\r\n" % token.encode()
            await stream.send_all(GET.replace(b" / ", b" /ui/ ") % headers)
            return stream, int((await stream.receive_some()).split()[1])

        for token, tenant in (("first", "a"), ("second", "a"), ("other", "b")):
            await hosted.store.write(tokens.create, token, tokens.Identity(tenant))
        opened = [await follow(token) for token in ("first", "second", "second", "other")]
        assert [status for _, status in opened] == [200, 200, 429, 200]
        await hosted.store.write(tokens.revoke, tokens.digest("first")[:12])
        with trio.fail_after(30):
            await read_all(opened[0][0])

        async def has_room():
            return (await follow("second"))[1] == 200

        await eventually(has_room)


async def test_a_backlog_of_pages_takes_one_thread_and_delays_no_stop(
    tmp_path, empty_database, monkeypatch
):
    shutil.copy(empty_database, tmp_path)
    asked, rendering, release = trio.Semaphore(0), [], threading.Event()
    render, get_template = routing.render, templating._environment.get_template

    async def counted(*args):
        asked.release()
        return await render(*args)

    def held(name, *args):
        rendering.append(name)
        release.wait(30)
        return get_template(name, *args)

    monkeypatch.setattr(routing, "render", counted)
    monkeypatch.setattr(templating._environment, "get_template", held)
    async with host_server(ServerOptions(state_dir=tmp_path)) as hosted, AsyncExitStack() as stack:
        stack.callback(release.set)
        await hosted.store.write(tokens.create, "t", tokens.Identity())

        async def send(request, path):
            stream = await trio.open_tcp_stream("127.0.0.1", int(hosted.url.rpartition(":")[2]))
            await stack.enter_async_context(stream)
            await stream.send_all(request.replace(b"/", path, 1) % b"Authorization: Bearer t\r\n")
            return stream

        for _ in range(4):
            await send(GET, b"/ui/new")
            await asked.acquire()
        with trio.fail_after(20):
            stop = await send(POST, b"/v1/sessions/s-1/stop")
            assert (await stop.receive_some()).startswith(b"HTTP/1.1 200")
        assert len(rendering) <= 1
