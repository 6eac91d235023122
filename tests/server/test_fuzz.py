"""Damaged frames, sent to a whole server and a whole runner: each is answered, and both live on."""

import gc
import json
import random

import pytest
import trio

from compass_runner.agents.shell import ShellAgent
from compass_runner.engines.process import ProcessEngine
from compass_runner.link.memory import memory_pair
from compass_runner.runner.options import RunnerOptions
from compass_runner.runner.runner import assemble_runner

from .support import Plain, wire_entry

JUNK = [None, True, 0, -1, 2**53 - 1, 2**70, 1.5, "", "a", "../a", "é\0", "\ud800", [], [[]], {}]
UNUSABLE = ["", "{", "null", "[[], 1]", "NaN", "9" * 9999, "[" * 10**5, '{"a":' * 10**5, b"{}"]


def damaged(value, dice):
    """The value with one part of it, at any depth, dropped or replaced."""
    if not (value and isinstance(value, dict | list)) or dice.random() < 0.1:
        return dice.choice(JUNK)
    copy = value.copy()
    key = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if dice.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged(copy[key], dice)
    return copy


@pytest.fixture(autouse=True)
def no_traceback(caplog):
    gc.collect()  # Or a finalizer of an earlier test may run while deep JSON has filled the stack.
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.exc_info] == []


async def test_damaged_calls_leave_the_server_working(world, autojump_clock):
    dice, runner = random.Random(0), await world.runner()
    session = await world.session(runner)
    where = {"container_name": "c", "session_id": session}
    calls = [
        ("bind_lifetime", where),
        ("commit_transcript", {"session_id": session, "entries": [wire_entry(1)]}),
        ("fetch_transcript", {**where, "after_seq": 0, "from_checkpoint": True}),
        ("fetch_secrets", where),
        ("fetch_config", {"have_version": 0}),
    ]
    codes = set()
    for kind, body in dice.choices(calls, k=300):
        await runner.transport.send([dice.choice(UNUSABLE)])
        await runner.send({"call_id": "x", kind: damaged(body, dice)})
        codes.add((await runner.receive()).get("error", {}).get("code"))
    assert codes == {None, "INVALID_ARGUMENT", "PERMISSION_DENIED"}
    assert (await runner.call("bind_lifetime", **where))["bind_lifetime"] == {}


@pytest.mark.parametrize("field", ["turn_id", "stop_reason", "exit_code", "message"])
async def test_an_odd_turn_end_is_stored_and_can_be_read(world, autojump_clock, field):
    runner = await world.runner()
    session = await world.session(runner)
    for seq, junk in enumerate(JUNK, 1):
        fields = {"turn_id": f"t{seq}", "stop_reason": "end_turn", "exit_code": 0, field: junk}
        await runner.commit(session, wire_entry(seq, "turn_end", **fields))
        if field != "turn_id":
            end = await world.client.wait(session, f"t{seq}")
            assert end.exit_code == 0 or field == "exit_code"
    assert [each.data[field] async for each in world.client.transcript(session)] == JUNK


async def test_damaged_commands_and_replies_leave_the_runner_working(tmp_path):
    dice = random.Random(0)
    ours, theirs = memory_pair()
    server = Plain(ours, "request_id")
    web, s = {"container_name": "web"}, {"session_id": "s"}
    commands = [
        ("provision", web),
        ("start", {**web, **s, "agent": "shell", "env": {"A": "b"}}),
        ("prompt", {**s, "text": ":", "checkpoint": False}),
        ("remove", web),
        *((kind, s) for kind in ("cancel", "stop", "status")),
    ]

    async def ask(kind, body):
        await server.send({"request_id": f"{dice.random()}", kind: body})
        while "call_id" in (frame := await server.receive()):
            reply = {"call_id": frame["call_id"], "commit_transcript": dice.choice(JUNK)}
            await server.send(reply)
        return frame.get("error", {}).get("code")

    parts = ProcessEngine(tmp_path / "containers"), {"shell": ShellAgent()}, tmp_path / "spool"
    async with assemble_runner(RunnerOptions(), *parts) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.serve, theirs)
        enrolled = {"reattached": False, "features": []}
        await server.send({"call_id": (await server.receive())["call_id"], "enroll": enrolled})
        assert [await ask(*command) for command in commands[:2]] == [None, None]
        codes = set()
        for kind, body in dice.choices(commands, k=300):
            signal = damaged({"secrets_version": {**s, "version": 1}}, dice)
            await ours.send([dice.choice(UNUSABLE), json.dumps(signal)])
            codes.add(await ask(kind, damaged(body, dice)))
        assert {None, "INVALID_ARGUMENT", "NOT_FOUND"} <= codes
        assert "INTERNAL" not in codes
        assert await ask("status", s) is None
        await ours.close()
