"""`Link`, `Calls` and `Outbox`, over memory transports."""

import json
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.link import errors
from compass_runner.link.calls import Calls
from compass_runner.link.link import Link
from compass_runner.link.memory import memory_pair
from compass_runner.link.outbox import Outbox
from compass_runner.protocol import frames
from compass_runner.protocol.commands import Prompt, Provision, Provisioned
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.limits import MAX_UNANSWERED, MiB

from .lossy import lossy_pair


def provision(name):
    return {"request_id": name, "provision": {"container_name": name}}


async def answer(asked):
    return Provisioned(asked.body.container_name)


@asynccontextmanager
async def linked(role, pair=None):
    near, far = pair or memory_pair()
    link = Link(near, role)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(link.serve, answer)
        yield link, far, nursery
        nursery.cancel_scope.cancel()


async def writes_of(replies=(), requests=(), bulk=(), batch=False):
    class Recorder(list):
        async def send(self, messages):
            self.append(messages)

    outbox = Outbox(writes := Recorder(), (posted := []).append)
    outbox.batch = batch
    for frame in bulk:
        outbox.put_request(frame, bulk=True)
    for frame in requests:
        outbox.put_request(frame)
    posted += map(outbox.count_reply, replies)
    while taken := posted[:]:
        posted.clear()
        await outbox.send(taken)
    await outbox.flush()
    return writes


async def test_replies_go_before_requests_and_one_bulk_frame_a_write():
    writes = await writes_of(["reply"], ["request"], ["bulk 1", "bulk 2"])
    assert writes == [["reply", "request", "bulk 1"], ["bulk 2"]]


async def test_a_reply_passes_a_backlog_of_requests():
    async with linked(frames.RUNNER, memory_pair(buffer=0)) as (link, far, _):
        link.adopt(calls := Calls(frames.RUNNER))
        for _ in range(10):
            calls.submit(Prompt("s", "x" * MiB))
        await far.send([json.dumps(provision("a"))])
        await wait_all_tasks_blocked()
        assert provision("a") in [json.loads(await far.receive()) for _ in range(2)]


@pytest.mark.parametrize(("agreed", "write"), [(False, ["1", "2"]), (True, ["[1,2]"])])
async def test_batches_only_when_agreed(agreed, write):
    assert await writes_of(["1", "2"], batch=agreed) == [write]


async def test_a_large_frame_stays_out_of_a_batch():
    assert await writes_of(["1", "2", "3" * MiB], batch=True) == [["[1,2]", "3" * MiB]]


async def test_one_task_does_all_the_writing():
    near, far = memory_pair()
    writers, send = set(), near.send

    async def spy(messages):
        writers.add(trio.lowlevel.current_task())
        await send(messages)

    near.send = spy
    async with linked(frames.SERVER, (near, far)) as (link, _, nursery):
        for name in "abc":
            nursery.start_soon(link.call, Provision(name))
            await far.receive()
    assert len(writers) == 1


async def test_replies_find_their_callers_in_any_order():
    async with linked(frames.SERVER) as (link, far, _):
        link.adopt(calls := Calls(frames.SERVER))
        pending = [calls.submit(Provision(name), name) for name in "ab"]
        await far.send([json.dumps(provision(name)) for name in ("unknown", "b", "a")])
        assert [await each.result() for each in pending] == [Provisioned("a"), Provisioned("b")]


async def test_a_call_is_unavailable_once_the_link_has_ended():
    async def call(link):
        with pytest.raises(CompassError, match="UNAVAILABLE"):
            await link.call(Provision("a"))

    async with trio.open_nursery() as outer, linked(frames.SERVER) as (link, far, _):
        outer.start_soon(call, link)
        await far.receive()
    await call(link)


async def test_a_table_sends_its_unanswered_requests_again_in_order():
    calls = Calls(frames.SERVER)
    for name in "ab":
        calls.submit(Provision(name), name)
    for _ in range(2):
        async with linked(frames.SERVER) as (link, far, _):
            link.adopt(calls)
            assert [json.loads(await far.receive()) for _ in "ab"] == [*map(provision, "ab")]


def test_an_id_joins_its_request_and_refuses_another():
    calls = Calls(frames.SERVER)
    assert calls.submit(Provision("a"), "1") is calls.submit(Provision("a"), "1")
    with pytest.raises(CompassError, match="INVALID_ARGUMENT"):
        calls.submit(Provision("b"), "1")


def test_unanswered_requests_are_bounded():
    calls, body = Calls(frames.SERVER), Provision("a")
    for number in range(MAX_UNANSWERED):
        calls.submit(body, str(number))
    with pytest.raises(CompassError, match="RESOURCE_EXHAUSTED"):
        calls.submit(body)


async def test_bad_frames_leave_the_rest_of_a_batch_alive():
    async with linked(frames.RUNNER) as (link, far, _):
        batch = [7, {"request_id": "x", "new": {}}, provision("../y"), provision("z")]
        await far.send(["{", json.dumps(batch)])
        unknown, malformed, good = [json.loads(await far.receive()) for _ in range(3)]
    assert unknown["error"]["code"] == "UNIMPLEMENTED"
    assert "container_name" in malformed["error"]["message"]
    assert good == provision("z")
    assert link.unusable_frames == 2


async def test_the_first_cause_wins():
    link = Link(memory_pair()[0], frames.RUNNER)
    link.fail(errors.PeerSilent())
    link.fail(errors.ConnectionLost())
    with pytest.raises(errors.PeerSilent):
        await link.serve(answer)


async def test_a_broken_send_does_not_pass_for_a_clean_close():
    near, far = memory_pair()
    near.break_send()
    await far.send([json.dumps(provision("a"))])
    link = Link(near, frames.RUNNER)
    with pytest.raises(errors.SendFailed):
        await link.serve(answer)


async def test_a_black_hole_is_noticed(autojump_clock):
    near, far = lossy_pair()
    far.black_hole()
    with pytest.raises(errors.PeerSilent):
        await Link(near, frames.RUNNER).serve(answer)


async def test_closing_sends_what_is_queued():
    async with linked(frames.SERVER) as (link, far, _):
        await wait_all_tasks_blocked()
        link.adopt(calls := Calls(frames.SERVER))
        calls.submit(Provision("a"), "a")
        await link.close()
    assert json.loads(await far.receive()) == provision("a")


async def test_a_peer_that_floods_and_never_reads_is_dropped_with_its_cause(autojump_clock):
    near, far = memory_pair(buffer=1)
    link, sent = Link(near, frames.RUNNER), 0

    async def flood():
        nonlocal sent
        while sent < 100_000:
            await trio.sleep(0.01)
            await far.send([json.dumps([provision("a")] * 100)])
            sent += 100

    with pytest.raises(errors.SendFailed, match="stopped reading"):
        await link.serve(answer, flood)
    assert sent < 5000
