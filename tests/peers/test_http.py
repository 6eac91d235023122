"""The gateway's port, as a client that makes mistakes sees it."""

import json
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import trio

from compass_runner.engines.process import ProcessEngine
from compass_runner.runner.gateway import http, mcp
from compass_runner.runner.gateway.turns import TurnTracker

from ..waiting import eventually

PING = {"jsonrpc": "2.0", "id": 7, "method": "ping"}


def call(name, **params):
    return {**PING, "method": "tools/call", "params": {"name": name, **params}}


@asynccontextmanager
async def open_gateway(*tools, turns=None):
    recorder = SimpleNamespace(room=trio.lowlevel.checkpoint, record=lambda *_, **__: None)
    turns = turns or TurnTracker(recorder)
    answer = partial(mcp.answer, [mcp.Tool(each, "", {}) for each in tools], 60, turns)
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with (
        listener,
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{listener.socket.getsockname()[1]}",
            headers={"Authorization": "Bearer right"},
            limits=httpx.Limits(),
            timeout=30,
            verify=False,
        ) as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(http.serve, listener, "right", answer)
        yield client
        nursery.cancel_scope.cancel()


async def test_each_mistake_gets_its_status_and_the_gateway_goes_on():
    async with open_gateway() as client:
        for status, method, path, more in [
            (401, "POST", "/mcp", {"headers": {"Authorization": "Bearer wrong"}}),
            (401, "POST", "/mcp", {"headers": {"Authorization": b"Bearer \xff"}}),
            (401, "GET", "/.well-known/oauth", {"headers": {"Authorization": ""}}),
            (403, "POST", "/mcp", {"headers": {"Origin": "http://localhost"}}),
            (404, "POST", "/", {}),
            (405, "GET", "/mcp", {}),
            (413, "POST", "/mcp", {"content": bytes(http.MAX_BODY_BYTES + 1)}),
        ]:
            response = await client.request(method, path, **more)
            assert (response.status_code, bool(response.json()["error"])) == (status, True)
        async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream:
            await stream.send_all(b"not HTTP\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")
        assert (await client.post("/mcp", json=PING)).json()["result"] == {}


async def test_each_bad_message_gets_its_error():
    async def broken():
        raise OSError("no luck")

    async with open_gateway(broken) as client:
        for code, body in [
            (-32700, b"\xff"),
            (-32700, b"[" * 100_000),
            (-32600, [PING]),
            (-32600, {**PING, "id": None}),
            (-32601, {**PING, "method": "resources/list"}),
            (-32602, {**PING, "method": "initialize"}),
            (-32602, call("unknown")),
            (-32602, call("broken", arguments=[1])),
        ]:
            content = body if isinstance(body, bytes) else json.dumps(body)
            assert (await client.post("/mcp", content=content)).json()["error"]["code"] == code
        notified = await client.post("/mcp", json={"method": "notifications/initialized"})
        assert (notified.status_code, notified.content) == (202, b"")
        result = (await client.post("/mcp", json=call("broken"))).json()["result"]
        assert (result["isError"], "no luck" in result["content"][0]["text"]) == (True, True)


async def test_slow_calls_hold_up_no_other_and_are_bounded(monkeypatch):
    monkeypatch.setattr(http, "MAX_CALLS", 3)
    running = []

    async def slow():
        running.append(None)
        await trio.sleep_forever()

    async with open_gateway(slow) as client, trio.open_nursery() as nursery:
        for count in range(3):
            assert (await client.post("/mcp", json=PING)).status_code == 200
            nursery.start_soon(partial(client.post, "/mcp", json=call("slow")))
            await eventually(lambda count=count: len(running) > count)
        assert (await client.post("/mcp", json=PING)).status_code == 429
        nursery.cancel_scope.cancel()


async def test_a_call_is_cancelled_and_recorded_when_its_client_disconnects():
    began, recorded, entries = trio.Event(), trio.Event(), []

    async def slow():
        began.set()
        await trio.sleep_forever()

    def record(type, **fields):
        entries.append((type, fields["tool"], fields["error"]))
        recorded.set()

    turns = TurnTracker(SimpleNamespace(room=trio.lowlevel.checkpoint, record=record))
    turns.turn = SimpleNamespace(id="t")
    async with open_gateway(slow, turns=turns) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(client.post, "/mcp", json=call("slow")))
            await began.wait()
            nursery.cancel_scope.cancel()
        with trio.fail_after(10):
            await recorded.wait()
    assert entries == [("gateway_call", "slow", "the agent did not wait for the answer")]


async def test_the_version_is_not_read_from_disk_on_the_event_loop(monkeypatch):
    monkeypatch.setattr(mcp, "version", lambda _: "loop" if trio.lowlevel.in_trio_run() else "1")
    request = {**PING, "method": "initialize", "params": {"protocolVersion": ""}}
    response = await mcp.answer([], 60, None, json.dumps(request).encode())
    assert response["result"]["serverInfo"]["version"] == "1"


async def test_the_users_proxy_is_not_used_for_the_gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "intranet.test")
    container = await ProcessEngine(tmp_path).create("box")
    async with await container.listen():
        process = await container.spawn(["sh", "-c", "echo $NO_PROXY $no_proxy"], {})
        await process.wait()
        said = await process.stdout.receive_some(100)
    process.close()
    await container.destroy()
    assert said.split() == [b"intranet.test,127.0.0.1"] * 2
