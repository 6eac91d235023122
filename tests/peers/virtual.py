"""Two servers and two runners on a virtual clock. Gateways are called without their sockets."""

import json
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import trio

from compass_runner.runner.gateway import http
from compass_runner.store import schema
from compass_runner.testing import fake_engine
from compass_runner.testing.gated import GatedAgent

from ..fleet.support import open_fleet, until
from .puppet import Puppet


class ListeningContainer(fake_engine.FakeContainer):
    async def listen(self):
        return nullcontext(SimpleNamespace(socket=SimpleNamespace(getsockname=lambda: ("", 1))))


class World:
    """Parents run on the runner `home`, which alone offers `lead`, and peers on `away`."""

    def __init__(self, fleet, first, second):
        self.fleet, self.first, self.second = fleet, first, second
        self.client = first.client
        self.puppet, self.gateways = Puppet(), {}

    async def add_runner(self, name, agent, **options):
        machine = await self.fleet.runner(name, self.first, [agent], **options)
        machine.agents[agent] = GatedAgent(self.puppet, machine.gates)
        return machine

    async def parent(self, container="box", **limits):
        """The first turn of a plain session."""
        await self.client.provision(container, runner="home")
        session = await self.client.start(container, agent="lead", **{"max_peers": 2, **limits})
        await self.client.prompt(session, f"Lead {container}")
        return await self.puppet.turn(f"Lead {container}")

    async def step(self, markdown="- Lead\n", **options):
        """The first turn of a plan's step."""
        options = {"agent": "lead", "max_peers": 2, **options}
        self.plan = await self.first.submit(markdown=markdown, **options)
        return await self.puppet.turn("Lead")

    async def call(self, turn, tool, **arguments):
        """A tool's result, or the text of its error."""
        params = {"name": tool, "arguments": arguments}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        (nursery, answer), (send, receive) = self.gateways[turn.token], trio.open_memory_channel(1)

        async def handle():  # As a real request does, it ends with its gateway.
            with send:
                send.send_nowait(await answer(json.dumps(request).encode()))

        nursery.start_soon(handle)
        if (response := await anext(receive, None)) is None:
            return "the connection was closed"
        result = response["result"]
        return result["content"][0]["text"] if result["isError"] else result["structuredContent"]

    def spawn(self, turn, name):
        return self.call(turn, "spawn_peer", name=name, prompt=f"Task {name}", agent="puppet")

    async def peer(self, turn, name):
        """Spawn a peer, and return its first turn."""
        assert (await self.spawn(turn, name))["state"] == "working"
        return await self.puppet.turn(f"Task {name}")

    def call_soon(self, call):
        """Begin a call in the background. Its result is added to the list that this returns."""
        results = []

        async def run():
            results.append(await call())

        self.fleet.nursery.start_soon(run)
        return results

    async def phases(self):
        rows = await self.fleet.rows(schema.peers)
        return [(row.path, row.state) for row in sorted(rows, key=lambda row: row.number)]

    async def no_peer_is_left(self, seconds=60):
        async def all_removed():
            return {state for _, state in await self.phases()} == {"removed"}

        await until(all_removed, seconds)
        ids = {row.id for row in await self.fleet.rows(schema.peers)}
        await trio.sleep(5)  # Nothing that was on its way may bring one back.
        placed = [row.name for row in await self.fleet.rows(schema.containers)]
        names = [*placed, *self.home.engine.containers, *self.away.engine.containers]
        assert [name for name in names if name.startswith("peer-")] == []
        assert not ids & self.puppet.live
        assert not ids & {row.id for row in await self.fleet.rows(schema.sessions) if row.held}
        assert self.away.leaks() == []


@asynccontextmanager
async def open_world(folder, monkeypatch, **away):
    async def serve(listener, token, answer):
        async with trio.open_nursery() as nursery:
            world.gateways[token] = nursery, answer
            await trio.sleep_forever()

    monkeypatch.setattr(fake_engine, "FakeContainer", ListeningContainer)
    monkeypatch.setattr(http, "serve", serve)
    async with open_fleet(folder) as servers:
        world = World(*servers)
        world.home = await world.add_runner("home", "lead")
        world.away = await world.add_runner("away", "puppet", **away)
        yield world
