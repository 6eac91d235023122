"""The real runner and real websocket bytes, on a virtual clock and a network that misbehaves."""

import json
import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio
import trio.testing
import trustme

from compass_runner import ScriptedAgent
from compass_runner._nursery import open_service_nursery
from compass_runner.link.dial import dial
from compass_runner.link.errors import LinkError
from compass_runner.link.listen import Upgrade, serve_http
from compass_runner.link.wire import BROKEN
from compass_runner.protocol.limits import KiB
from compass_runner.runner.options import RunnerOptions
from compass_runner.testing.fake_server import FakeServer
from compass_runner.testing.harness import RunnerHarness

from .ends import MemoryListener


class Site:
    """A runner that redials, a server of plain dicts, and the network between them."""

    def __init__(self, nursery, harness):
        self._nursery = nursery
        self._results = {}
        self.listener = MemoryListener()
        self.harness = harness
        self.server = FakeServer()
        self.dials = self.enrolls = self.entries_received = 0
        self.bytes_a_second = float("inf")
        # The phase in which the next connection falls silent, for each dial to come.
        self.silences = []
        self.silent_from = None

    async def connect(self, host, port):
        self.dials += 1
        self.silent_from = self.silences.pop(0) if self.silences else None
        if self.silent_from == "tcp":
            await trio.sleep_forever()
        near, middle = trio.testing.lockstep_stream_pair()
        far = self.listener.connect()
        self.flowing = flowing = {"now": self.silent_from != "tls"}
        self._nursery.start_soon(self._carry, middle, far, flowing)
        self._nursery.start_soon(self._carry, far, middle, flowing)
        return near

    async def _carry(self, source, sink, flowing):
        with suppress(*BROKEN):
            while data := await source.receive_some(64 * KiB):
                for at in range(0, len(data), 4 * KiB):
                    piece = data[at : at + 4 * KiB]
                    await trio.sleep(len(piece) / self.bytes_a_second)
                    if flowing["now"]:
                        await sink.send_all(piece)

    def black_hole(self):
        self.flowing["now"] = False

    async def route(self, request):
        if self.silent_from == "upgrade":
            self.black_hole()
        return Upgrade(self._serve)

    async def _serve(self, transport):
        with suppress(LinkError, trio.EndOfChannel):
            async with open_service_nursery() as nursery:
                nursery.start_soon(transport.keepalive)
                while True:
                    message = json.loads(await transport.receive())
                    for frame in message if isinstance(message, list) else [message]:
                        await self._take(frame, transport)

    async def _take(self, frame, transport):
        if "request_id" in frame:
            self._results[frame["request_id"]] = frame
            return
        (kind,) = frame.keys() - {"call_id"}
        if kind == "enroll":
            if self.silent_from == "enroll":  # Pings are still answered.
                return
            self.transport = transport
            self.enrolls += 1
        self.entries_received += len(frame[kind].get("entries", ()))
        answer = getattr(self.server, kind)(frame[kind])
        await transport.send([json.dumps({"call_id": frame["call_id"], kind: answer})])

    async def ask(self, kind, **body):
        request_id = str(len(self._results))
        await self.transport.send([json.dumps({"request_id": request_id, kind: body})])
        return (await until(lambda: self._results.get(request_id)))[kind]

    async def begin_turn(self, name, agent):
        await self.ask("provision", container_name=name)
        await self.ask("start", container_name=name, session_id=name, agent=agent)
        await self.ask("prompt", session_id=name, text="go")

    def output(self, name):
        stored = self.server.entries[name]
        entries = [json.loads(stored[seq]["entry_json"]) for seq in range(1, len(stored) + 1)]
        return "".join(each["text"] for each in entries if each["type"] == "output")

    def agent(self, name, script):
        self.harness.offer(name, ScriptedAgent(script))


async def until(look):
    with trio.fail_after(600):
        while not (found := look()):  # noqa: ASYNC110
            await trio.sleep(0.25)
    return found


@asynccontextmanager
async def open_site(monkeypatch, tmp_path):
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    async with open_service_nursery() as nursery:
        site = Site(nursery, RunnerHarness(nursery, RunnerOptions(), tmp_path / "spool"))
        monkeypatch.setattr(trio, "open_tcp_stream", site.connect)
        nursery.start_soon(serve_http, [trio.SSLListener(site.listener, theirs)], site.route)
        await site.harness.boot()
        dial_server = partial(dial, "wss://127.0.0.1", "/v1/runner", "t", ssl_context=ours)
        site.harness.start_soon(partial(site.harness.runner.connect, dial_server))
        await until(lambda: site.enrolls)
        yield site
        await site.harness.shut_down()


@pytest.mark.parametrize("phase", ["tcp", "tls", "upgrade", "enroll"])
async def test_a_black_hole_in_any_phase_ends_in_a_redial_and_the_agent_lives_on(
    autojump_clock, monkeypatch, tmp_path, phase
):
    async def count(turn):
        for number in range(20):
            await turn.say(f"{number}\n")
            await trio.sleep(5)

    async with open_site(monkeypatch, tmp_path) as site:
        site.agent("count", count)
        await site.begin_turn("s", "count")
        site.silences = [phase]
        site.black_hole()
        await until(lambda: site.output("s").endswith("19\n"))
        assert site.output("s").split() == [str(number) for number in range(20)]
        assert (site.dials, site.enrolls) == (3, 2)


@pytest.mark.parametrize("rate", [16 * KiB, 5 * KiB])
async def test_a_large_backlog_on_a_slow_link_keeps_it_up_and_does_not_delay_stop(
    autojump_clock, monkeypatch, tmp_path, rate
):
    go, names, text = trio.Event(), [f"s{number}" for number in range(20)], "x" * 96 * KiB

    async def flood(turn):
        await go.wait()
        await turn.say(text)

    async with open_site(monkeypatch, tmp_path) as site:
        site.agent("flood", flood)
        for name in names:
            await site.begin_turn(name, "flood")
        site.bytes_a_second = rate
        go.set()
        await trio.sleep(20)
        with trio.fail_after(64 * KiB / rate):  # The whole backlog takes 30 times as long.
            await site.ask("stop", session_id="s0")
        assert sum(len(site.output(name)) for name in names) < len(text) * len(names) / 2
        await until(lambda: not site.harness.runner.statistics().unsent_entries)
        assert all(site.output(name) == text for name in names)
        assert site.dials == 1
        assert site.entries_received == sum(map(len, site.server.entries.values()))
