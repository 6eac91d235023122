"""An agent that breaks its protocol gets an error that says how, and harms nothing else."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from compass_runner.agents.interface import Outcome
from compass_runner.protocol.errors import CompassError

from .looking import of_type, states, turn, types


async def start(rig, launch):
    rig._harness.agents["mine"] = SimpleNamespace(launch=launch)
    await rig.session("c", "s", agent="mine")


async def undecorated(context):
    yield


async def plain_coroutine(context):
    pass


@asynccontextmanager
async def raises(context):
    raise KeyError("MY_KEY")
    yield


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        (raises, "launching the agent 'mine' failed: KeyError: 'MY_KEY'"),
        (undecorated, "'mine'.*@asynccontextmanager"),
        (plain_coroutine, "'mine'.*@asynccontextmanager"),
        (asynccontextmanager(undecorated), "'mine'.*gave None.*take_turn"),
    ],
)
async def test_a_bad_launch_fails_the_start(rig, launch, expected):
    with pytest.raises(CompassError, match=expected):
        await start(rig, launch)
    assert await states(rig) == {}


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda context, turn: None, "returned None from `take_turn`; return an `Outcome`"),
        (lambda context, turn: Outcome(0), "stop_reason"),
        (lambda context, turn: Outcome(exit_code="0"), "exit_code"),
        (lambda context, turn: Outcome(message=OSError()), "message"),
        (lambda context, turn: Outcome(extra=None), "extra"),
        (lambda context, turn: Outcome(extra={"at": object()}), "`extra` that is not JSON"),
        (lambda context, turn: turn.extra.update(at=object()), "`extra` that is not JSON"),
        (lambda context, turn: context.recorder.record("lifetime_end"), "only the runner"),
        (lambda context, turn: context.recorder.record("note", at=object()), "not JSON"),
    ],
)
async def test_a_bad_turn_ends_with_an_error(rig, act, expected):
    @asynccontextmanager
    async def launch(context):
        async def take_turn(turn):
            return act(context, turn)

        yield SimpleNamespace(take_turn=take_turn)

    await start(rig, launch)
    await turn(rig, "s", "go")
    (end,) = of_type(rig, "s", "turn_end")
    assert end["stop_reason"] == "error"
    assert expected in end["message"]
    await rig.send("stop", session_id="s")
    await rig.settle()
    assert types(rig, "s") == ["lifetime_start", "prompt", "turn_end", "lifetime_end"]


async def test_an_agent_that_cancels_its_own_block_is_errored(rig):
    async def take_turn(turn):
        await trio.sleep_forever()

    @asynccontextmanager
    async def launch(context):
        with trio.move_on_after(5):
            yield SimpleNamespace(take_turn=take_turn)

    await start(rig, launch)
    await turn(rig, "s", "go")
    await trio.sleep(6)
    assert await states(rig) == {"s": "ERRORED"}
    assert "left its `launch` block" in of_type(rig, "s", "turn_end")[0]["message"]
