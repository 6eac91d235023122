"""The proxy of `--allow-host`, between a client and a server that are both on loopback."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio
from attrs import define

from compass_runner.engines import host_proxy, relay

from .hosts import Resolver, resolver

__all__ = ["resolver"]

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


async def read_to(stream, end):
    data = b""
    while not data.endswith(end):
        data += (byte := await stream.receive_some(1))
        assert byte, data
    return data


async def read_rest(stream):
    return b"".join([data async for data in stream])


@define
class Rig:
    proxy: trio.SocketListener
    server: trio.SocketListener
    resolver: Resolver
    refusals: list[str]
    port: int

    @asynccontextmanager
    async def send(self, text):
        async with await trio.open_tcp_stream(*self.proxy.socket.getsockname()) as client:
            await client.send_all(text.replace("PORT", str(self.port)).encode())
            yield client

    async def ask(self, line):
        async with self.send(f"{line} HTTP/1.1\r\nHost: a.test\r\n\r\n") as client:
            return (await read_to(client, b"\r\n\r\n")).decode()

    @asynccontextmanager
    async def tunnel(self, early=""):
        async with (
            self.send(f"CONNECT a.test:PORT HTTP/1.0\r\n\r\n{early}") as client,
            await self.server.accept() as server,
        ):
            assert b" 200 " in await read_to(client, b"\r\n\r\n")
            yield client, server


@pytest.fixture
async def rig(resolver, monkeypatch):
    monkeypatch.setattr(host_proxy, "MAX_CONNECTIONS", 3)
    [ours], [server] = [await trio.open_tcp_listeners(0, host="127.0.0.1") for _ in range(2)]
    rig = Rig(ours, server, resolver, [], port := server.socket.getsockname()[1])
    resolver.addresses = {"a.test": ["127.0.0.1"], "b.a.test": ["127.0.0.3"]}
    listed = [f"{host}:{port}" for host in ("a.test", "*.a.test", "127.0.0.1")]
    async with server, host_proxy.open_proxy(listed, rig.refusals.append) as proxy:
        proxy.start(ours)
        yield rig


async def test_a_tunnel_carries_early_bytes_and_a_half_close(rig):
    async with rig.tunnel("early") as (client, server):
        await client.send_eof()
        assert await read_rest(server) == b"early"
        await server.send_all(b"late")
        await server.send_eof()
        assert await read_rest(client) == b"late"
    assert (rig.resolver.asked, rig.refusals) == (["a.test"], [])


async def test_plain_http_is_one_request_to_the_host_of_its_url(rig):
    first = "POST http://A.test:PORT/p?q HTTP/1.1\r\nHost: b.test\r\nProxy-Authorization: x\r\n"
    first += "X-Kept: 1\r\nContent-Length: 4\r\n\r\nbody"
    second = "GET http://b.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n"
    async with rig.send(first + second) as client, await rig.server.accept() as server:
        assert (await read_to(server, b"body")).decode().split("\r\n") == [
            *("POST /p?q HTTP/1.1", f"Host: A.test:{rig.port}", "X-Kept: 1", "Content-Length: 4"),
            *("Connection: close", "", "body"),
        ]
        await server.send_all(OK)
        assert await read_rest(client) == OK.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
        assert await read_rest(server) == b""


@pytest.mark.parametrize("line", ["CONNECT b.test:443", "GET http://b.test/", "HEAD http://b.test"])
async def test_a_host_that_is_not_listed_is_not_even_looked_up(rig, line):
    assert " 403 " in await rig.ask(line)
    assert rig.refusals == ["connecting to b.test (needs --allow-host b.test)"]
    assert rig.resolver.asked == []


async def test_a_listed_name_cannot_lead_to_an_unlisted_local_address(rig):
    [other] = await trio.open_tcp_listeners(rig.port, host="127.0.0.3")
    async with other:
        assert " 403 " in await rig.ask("CONNECT b.a.test:PORT")
        assert rig.refusals[0].endswith(f"not public (needs --allow-host 127.0.0.3:{rig.port})")
        rig.resolver.addresses["a.test"] = ["127.0.0.3", "::ffff:127.0.0.1"]
        async with rig.tunnel():
            pass


async def test_a_host_that_is_down_or_unknown_is_no_refusal(rig):
    assert " 502 " in await rig.ask("CONNECT unknown.a.test:PORT")
    rig.server.socket.shutdown(socket.SHUT_RDWR)  # It keeps its port, but no longer listens.
    assert " 502 " in await rig.ask("CONNECT a.test:PORT")
    assert rig.refusals == []


async def test_a_bad_request_is_answered(rig):
    lines = ["GET /", "GET https://a.test:PORT/", "GET http://[/", "CONNECT a.test", "\x16\x03"]
    for line in (*lines, "CONNECT *.a.test:PORT", "CONNECT http://a.test:PORT", "CONNECT 127.1:1"):
        assert " 400 " in await rig.ask(line), line
    async with rig.send("GET /" + "x" * relay.MAX_HEAD_BYTES) as client:
        assert b" 431 " in await read_to(client, b"\r\n")


async def test_a_server_that_does_not_speak_http_ends_only_its_connection(rig):
    request = "GET http://a.test:PORT/ HTTP/1.0\r\n\r\n"
    async with rig.send(request) as client, await rig.server.accept() as server:
        await server.send_all(b"SSH-2.0\r\n\r\n")
        assert await read_rest(client) == b""
    async with rig.tunnel():
        pass


async def test_a_plain_request_ends_when_its_client_disconnects(rig):
    async with rig.send("GET http://a.test:PORT/ HTTP/1.0\r\n\r\n"):
        server = await rig.server.accept()
        await read_to(server, b"\r\n\r\n")
    async with server:
        with trio.fail_after(10):
            assert await read_rest(server) == b""


async def test_an_unexpected_error_ends_only_its_connection(resolver, monkeypatch, caplog):
    async def broken(self, host):
        raise RuntimeError("a bug")

    monkeypatch.setattr(host_proxy.HostProxy, "_connect", broken)
    [ours], [forwarded] = [await trio.open_tcp_listeners(0, host="127.0.0.1") for _ in range(2)]
    async with host_proxy.open_proxy([], print) as proxy:
        proxy.start(ours, {1: forwarded})
        for listener, request in (ours, b"CONNECT a.test:1 HTTP/1.0\r\n\r\n"), (forwarded, b""):
            async with await trio.open_tcp_stream(*listener.socket.getsockname()) as client:
                await client.send_all(request)
                assert await read_rest(client) == b""
    assert [each.levelname for each in caplog.records if "proxy" in each.name] == ["ERROR"] * 2


async def test_connections_are_bounded(rig):
    async with rig.tunnel(), rig.tunnel():
        async with rig.tunnel() as (client, server):
            assert " 503 " in await rig.ask("CONNECT a.test:PORT")
            await client.send_eof()
            await server.send_eof()
            await read_rest(client)
        await trio.testing.wait_all_tasks_blocked()
        async with rig.tunnel():
            pass


async def test_every_wait_has_a_deadline(mock_clock, rig):
    async def after(seconds, client):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        return await read_rest(client)

    async with rig.send("CONNECT") as client:
        assert await after(host_proxy.HEAD_TIMEOUT, client) == b""
    async with rig.send("CONNECT slow.a.test:PORT HTTP/1.0\r\n\r\n") as client:
        assert b" 502 " in await after(host_proxy.CONNECT_TIMEOUT, client)
    request = "GET http://a.test:PORT/ HTTP/1.0\r\n\r\n"
    async with rig.send(request) as client, await rig.server.accept():
        assert await after(relay.IDLE_TIMEOUT, client) == b""
    async with rig.tunnel() as (client, server):
        for _ in range(2):  # Bytes in one direction keep it open.
            mock_clock.jump(relay.IDLE_TIMEOUT - 1)
            await server.send_all(b".")
            assert await client.receive_some() == b"."
        assert await after(relay.IDLE_TIMEOUT, client) == b""
