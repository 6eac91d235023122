"""A real server on memory links and a virtual clock, and peers that speak in plain dicts."""

import json
from contextlib import asynccontextmanager, suppress
from functools import partial

import outcome
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.client import client_over
from compass_runner.link.errors import LinkError
from compass_runner.peers.calls import PeerCalls
from compass_runner.plans.api import PlanApi
from compass_runner.server.scope import FLEET
from compass_runner.server.server import open_server
from compass_runner.store.tokens import Identity

from ..link.lossy import lossy_pair


def wire_entry(seq, type="output", *, life="a", checkpoint=False, **fields):
    return {
        "entry_seq": seq,
        "entry_json": json.dumps({"type": type, **fields}),
        "idempotency_key": f"{life}-{seq}",
        "checkpoint": checkpoint,
    }


class Plain:
    """One end of a link, worked frame by frame by the test."""

    def __init__(self, transport, id_key):
        self.id_key = id_key
        self.transport = transport
        self.unread = []

    async def send(self, frame):
        await self.transport.send([json.dumps(frame)])

    async def receive(self):
        with trio.fail_after(300):
            return json.loads(await self.transport.receive())

    async def call(self, kind, **body):
        await self.send({self.id_key: "c", kind: body})
        while self.id_key not in (frame := await self.receive()):
            self.unread.append(frame)
        return frame

    async def commit(self, session, *entries):
        reply = await self.call("commit_transcript", session_id=session, entries=entries)
        assert "error" not in reply, reply

    async def end_lifetime(self, session):
        await self.commit(session, wire_entry(1, "lifetime_end", life="first"))

    async def expect(self, kind):
        frame = self.unread.pop(0) if self.unread else await self.receive()
        assert kind in frame, frame
        return frame

    async def answer(self, frame, **result):
        (kind,) = frame.keys() - {"request_id"}
        await self.send({"request_id": frame["request_id"], kind: result})

    async def refuse(self, frame, code):
        await self.send({"request_id": frame["request_id"], "error": {"code": code, "message": ""}})

    async def hears_nothing(self):
        with trio.move_on_after(5):
            self.unread.append(await self.receive())
        return not self.unread


class World:
    def __init__(self, server, store, nursery):
        self.server = server
        self.store = store
        self.nursery = nursery

    def link(self, identity):
        ours, theirs = lossy_pair()
        serve = (
            self.server.links.serve_runner if identity.runner_id else self.server.links.serve_client
        )

        async def run():
            with suppress(LinkError):
                await serve(identity, theirs)

        self.nursery.start_soon(run)
        return Plain(ours, "call_id" if identity.runner_id else "request_id")

    def client_link(self):
        return self.link(Identity())

    @asynccontextmanager
    async def dial(self):
        yield self.client_link().transport

    async def runner(self, name="r1", *, boot="b1", tenant="default", **has):
        runner = self.link(Identity(tenant, runner_id=name))
        has = {"features": [], "containers": ["c"], "sessions": [], **has}
        runner.enrolled = (await runner.call("enroll", runner_id=name, boot_id=boot, **has))[
            "enroll"
        ]
        return runner

    async def begin(self, work, *args, **kwargs):
        """Run something until it blocks. Gives a function that waits for its result."""
        send, receive = trio.open_memory_channel(1)

        async def run():
            send.send_nowait(await outcome.acapture(partial(work, *args, **kwargs)))

        async def result():
            with trio.fail_after(300):
                return (await receive.receive()).unwrap()

        self.nursery.start_soon(run)
        await wait_all_tasks_blocked()
        return result

    async def session(self, runner, *, stopped=False):
        started = await self.begin(self.client.start, "c")
        start = await runner.expect("start")
        await runner.answer(start, session_id=start["start"]["session_id"])
        session = await started()
        if stopped:
            await runner.end_lifetime(session)
        return session


@pytest.fixture
async def world(store):
    """Tests ask for `autojump_clock` themselves: pytest-trio looks only at their arguments."""
    async with (
        open_server(
            store,
            plans=PlanApi(store).handle,
            peers=lambda runners: PeerCalls(store, runners, FLEET).answer,
        ) as server,
        trio.open_nursery() as nursery,
    ):
        made = World(server, store, nursery)
        async with client_over(made.dial) as made.client:
            yield made
        nursery.cancel_scope.cancel()
