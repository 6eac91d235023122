"""Commands for a runner whose link another server holds."""

import pytest
import trio

from compass_runner.protocol.commands import Prompt, Provision, Status
from compass_runner.protocol.errors import Code
from compass_runner.store import relays, schema

from .support import open_fleet, refusal, until


async def no_rows_left(fleet):
    async def empty():
        return not await fleet.rows(schema.relays)

    await until(empty, 20)


def swallow_replies(link):
    send, swallowed = link.send, trio.Event()

    async def send_all_but_replies(messages):
        if any('"request_id"' in each for each in messages):
            swallowed.set()
        else:
            await send(messages)

    link.send = send_all_but_replies
    return swallowed


async def test_relayed_commands_keep_their_order(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", b)
        session, texts = await a.session("c"), [f"echo {n}" for n in range(12)]
        calls = a.router.route("r1").calls
        for pending in [calls.submit(Prompt(session, text)) for text in texts]:
            await pending.result()
        await a.say(session, "true")
        assert list(fleet.witness.runs.elements()) == [*texts, "true"]
        assert (await a.client.status(session))[0].state == "READY"
        assert (await refusal(a.client.start("c"))).code == Code.ALREADY_RUNNING
        await no_rows_left(fleet)


async def test_order_holds_if_a_link_attaches_while_rows_are_taken(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", b)
        await fleet.runner("r2", b)
        session, router = await a.session("c", runner="r1"), b.router
        linked, call, attached = router.linked, router.call, {"r2"}

        async def attach_and_call(*args):
            attached.add("r1")
            return await call(*args)

        router.linked = lambda name: linked(name) if name in attached else None
        router.call = attach_and_call
        b.store.failing = ("read",)
        posts = [Prompt(session, "echo 1"), Status(), Prompt(session, "echo 2")]
        for runner, command in zip(("r1", "r2", "r1"), posts, strict=True):
            last = a.router.route(runner).calls.submit(command)
            await trio.sleep(1.1)
        b.store.failing = ()
        await last.result()
        await a.say(session, "true")
        assert list(fleet.witness.runs) == ["echo 1", "echo 2", "true"]


@pytest.mark.parametrize("path", ["ba", "ab", "bc"])
async def test_a_command_runs_once_while_its_runner_moves(tmp_path, autojump_clock, path):
    async with open_fleet(tmp_path) as (fleet, a, b):
        nodes = {"a": a, "b": b, "c": await fleet.server()}
        runner = await fleet.runner("r1", nodes[path[0]])
        session = await a.session("c")
        swallowed = swallow_replies(runner.link)
        pending = a.router.route("r1").calls.submit(Prompt(session, "echo once"))
        await until(swallowed.is_set)
        await runner.move(nodes[path[1]])
        assert (await a.client.wait(session, (await pending.result()).turn_id)).ok
        await no_rows_left(fleet)
        await a.say(session, "true")
        assert fleet.witness.runs == {"echo once": 1, "true": 1}


@pytest.mark.parametrize("back_at", "ab")
async def test_a_relayed_command_fails_if_its_runner_restarts(tmp_path, autojump_clock, back_at):
    async with open_fleet(tmp_path) as (fleet, a, b):
        runner = await fleet.runner("r1", b)
        gate = runner.hold("create")
        pending = a.router.route("r1").calls.submit(Provision("c"))
        await gate.reached()
        runner.unplug()
        await runner.kill()
        gate.open()
        await runner.boot()
        await runner.move({"a": a, "b": b}[back_at])
        assert (await refusal(pending.result())).message == "runner r1 restarted; try again"
        await no_rows_left(fleet)
        assert not runner.engine.containers


@pytest.mark.slow
async def test_a_row_for_an_earlier_boot_is_never_run(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        runner = await fleet.runner("r1", b)
        gate = runner.hold("create")
        a.router.route("r1").calls.submit(Provision("c"))
        await gate.reached()
        a.kill()
        runner.unplug()
        await runner.kill()
        gate.open()
        await runner.boot()
        await runner.move(await fleet.server())
        await no_rows_left(fleet)
        assert not runner.engine.containers


@pytest.mark.slow
async def test_a_dead_server_is_retired_and_its_runner_then_lost(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", b)
        [dead] = await until(lambda: fleet.rows(schema.servers))
        b.kill()
        for state in ("away", "lost"):

            async def reached(state=state):
                return await a.states() == {"r1": state}

            await until(reached)
        assert dead.id not in [row.id for row in await fleet.rows(schema.servers)]


@pytest.mark.slow
async def test_a_server_retired_by_mistake_takes_its_runner_back(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", b)
        session = await a.session("c")
        b.store.failing = ("read", "write")
        await until(lambda: not a.router.reachable("r1"))
        b.store.failing = ()
        assert (await a.say(session, "true")).ok
        assert await a.states() == {"r1": "connected"}


async def test_a_server_that_died_before_its_first_beat_leaves_no_rows(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, _, b):
        runner = await fleet.runner("r1", b)
        runner.unplug()
        post = {"seq": 1, "frame": "{}", "runner_id": "r1", "boot_id": "old"}
        await until(lambda: not b.router.linked("r1"))
        await fleet.store.write(relays.exchange, "dead", [post], (), {})
        assert await fleet.rows(schema.relays)
        await no_rows_left(fleet)
