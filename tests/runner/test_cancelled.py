"""What a command leaves when its link is cut, as `CommandTarget` states it."""

from contextlib import asynccontextmanager

import pytest
import trio

from compass_runner.agents.interface import Outcome
from compass_runner.runner.options import RunnerOptions
from compass_runner.runner.runner import assemble_runner
from compass_runner.testing import open_rig, run_seeded
from compass_runner.testing.fake_disk import FakeDisk
from compass_runner.testing.fake_engine import FakeEngine

from .looking import of_type, states, turn, types
from .test_secrets import files

PREPARING = ["fetch_config", "put", "fetch_secrets", "launch"]
RESUMING = ["bind_lifetime", "fetch_transcript", *PREPARING]
# Each command, with every gate that it passes. Session `s` is live in `c`, and `d` is empty.
COMMANDS = [
    ("provision", {"container_name": "e"}, ["create", "put", "spawn", "commit"]),
    ("start", {"container_name": "d", "session_id": "new", "agent": "bot"}, PREPARING),
    ("start", {"container_name": "d", "resume_session_id": "old", "agent": "bot"}, RESUMING),
    ("reload", {"session_id": "s"}, ["end_processes", "commit_transcript", *RESUMING]),
    ("stop", {"session_id": "s"}, ["end_processes", "put"]),
    ("remove", {"container_name": "c"}, ["end_processes", "put", "destroy"]),
    ("prompt", {"session_id": "s", "text": "go"}, ["turn"]),
]


async def prepare(rig):
    rig.agent("bot", lambda turn: turn.say("hi"))
    rig.set_secrets({"KEY": "first-value"})
    await rig.session("d", "old", agent="bot")
    await rig.send("stop", session_id="old")
    await rig.session("c", "s", agent="bot")
    await rig.settle()


def held(rig):
    """What the runner holds. This needs no link."""
    counts = rig.statistics()
    return counts.containers, counts.live_sessions, counts.lifetimes, files(rig, "d")


async def outcome(rig, reply):
    result = await reply
    await trio.sleep(10)
    return result, held(rig), await states(rig), [types(rig, each) for each in ("s", "old", "new")]


@pytest.mark.parametrize(
    ("kind", "body", "phase"),
    [(kind, body, phase) for kind, body, phases in COMMANDS for phase in phases],
)
async def test_execute_once_a_cut_at_any_gate_leaves_what_is_stated(
    autojump_clock, kind, body, phase
):
    async with open_rig(setup="true") as rig:
        await prepare(rig)
        uninterrupted = await outcome(rig, rig.send(kind, request_id="x", **body))
    async with open_rig(setup="true") as rig:
        await prepare(rig)
        before, recorded = held(rig), rig.statistics().results_recorded
        gate = rig.gate(phase)
        gate.open(delay=1)
        if phase == "fetch_config":
            await rig.reconnect()  # A launch fetches the config only if it may have changed.
        reply = rig.send(kind, request_id="x", **body)
        await gate.reached()
        await rig.settle()
        await rig.cut()
        returned = rig.statistics().results_recorded > recorded
        assert returned == (kind in ("stop", "remove", "prompt"))
        if returned:
            assert held(rig) == uninterrupted[1]
        elif kind == "reload":
            assert held(rig) == (2, 0, 0, {})
        else:
            assert held(rig) == before
        await rig.reconnect()
        assert await outcome(rig, reply) == uninterrupted


@pytest.mark.parametrize(("kind", "body"), [each[:2] for each in COMMANDS])
@pytest.mark.slow
def test_a_cut_at_any_tick_and_a_repeat_give_the_uninterrupted_outcome(kind, body):
    outcomes = []

    async def scenario():
        async with open_rig(setup="true") as rig:
            await prepare(rig)
            reply = rig.send(kind, request_id="x", **body)
            if ticks is not None:
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                await rig.reconnect()
            outcomes.append(await outcome(rig, reply))

    for ticks in [None, *range(120)]:
        run_seeded(scenario, ticks or 0)
        assert outcomes[-1] == outcomes[0], ticks


async def test_a_cancelled_reload_is_errored_until_it_is_repeated(rig):
    await prepare(rig)
    gate = rig.gate("bind_lifetime")
    rig.send("reload", session_id="s")
    await gate.reached()
    await rig.reconnect()
    (status,) = [each for each in rig.frames if "enroll" in each][-1]["enroll"]["sessions"]
    assert status["state"] == "ERRORED"


@pytest.mark.parametrize("phase", ["fetch_secrets", "put"])
async def test_a_cancelled_rotation_is_repeated_on_the_next_link(rig, phase):
    await prepare(rig)
    gate = rig.gate(phase)
    rig.set_secrets({"KEY": "second-value"}, signal="s")
    await gate.reached()
    await rig.reconnect()
    gate.open()
    assert (await turn(rig, "s", "go"), files(rig, "c")) == ("hi", {"KEY": b"second-value"})


async def test_services_last_a_cancelled_runner_kills_at_once_and_spools_the_ends(rig):
    class Watchful:
        """Like an ACP agent, it takes the end of its process for a crash unless it is stopping."""

        @asynccontextmanager
        async def launch(self, context):
            self.context = context
            yield self

        async def take_turn(self, turn):
            process = await self.context.container.spawn(["sh", "-c", "trap '' TERM; sleep 99"], {})
            with trio.move_on_after(100, shield=True):
                await process.wait()
            assert self.context.stopping
            return Outcome("cancelled")

    rig._harness.agents["watchful"] = Watchful()
    await rig.session("c", "s", agent="watchful")
    await turn(rig, "s", "go")
    began = trio.current_time()
    await rig._harness.shut_down()
    assert trio.current_time() == began
    await rig._harness.boot()
    await rig.reconnect()
    (end,) = of_type(rig, "s", "turn_end")
    assert (end["stop_reason"], end["cause"]) == ("cancelled", "runner")
    assert of_type(rig, "s", "lifetime_end") == [{"type": "lifetime_end", "reason": "shutdown"}]


@pytest.mark.parametrize("ticks", range(12))
def test_a_runner_can_be_cancelled_at_any_tick_while_it_opens(tmp_path, ticks):
    async def run(engine):
        async with assemble_runner(RunnerOptions(), engine, {}, tmp_path / "spool", FakeDisk()):
            await trio.sleep_forever()

    async def scenario():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, FakeEngine(nursery))
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()

    for seed in range(8):
        run_seeded(scenario, seed)
