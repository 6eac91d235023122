"""The rig's gates and its check for leaks, on an engine and an agent that are not its own."""

import pytest

from compass_runner import Code, CompassError, ProcessEngine, ScriptedAgent
from compass_runner.testing import open_rig

from ..processes import is_running


async def test_a_real_engine_has_gates_and_is_cleaned_up():
    async with open_rig(engine=ProcessEngine) as rig:
        await rig.session("box", "s")
        gate = rig.gate("spawn", "box")
        turn = await rig.send("prompt", session_id="s", text="sleep 60 >&- 2>&- & echo $!")
        await gate.reached()
        gate.open()
        await rig.turn_ended("s", turn["turn_id"])
        (pid,) = [each["text"].strip() for each in rig.transcript("s").values() if "stream" in each]
        assert is_running(pid)
    assert not is_running(pid)


async def test_a_container_that_could_not_be_rolled_back_is_a_leak():
    with pytest.raises(KeyError):
        async with open_rig(engine=ProcessEngine) as rig:
            for operation in ("commit", "destroy"):
                rig.gate(operation).fail(CompassError(Code.UNAVAILABLE, "no"))
            assert await rig.send("provision", container_name="box").code() == "UNAVAILABLE"
            with pytest.raises(AssertionError, match="1 containers are half made"):
                rig.assert_nothing_leaked()
            await rig.restart()
            rig.assert_nothing_leaked()
            raise KeyError("it comes out bare")


async def test_an_agent_has_gates_and_sees_all_of_its_container(autojump_clock):
    async def look(turn):
        await turn.say(str(turn.context.container.committed))

    async with open_rig(agents={"look": ScriptedAgent(look)}) as rig:
        await rig.session("box", "s", agent="look")
        gate = rig.gate("turn", "box")
        turn = await rig.send("prompt", session_id="s", text="go")
        with pytest.raises(AssertionError, match=r"did not end.*is a gate still shut"):
            await rig.turn_ended("s", turn["turn_id"])
        gate.open()
        await rig.turn_ended("s", turn["turn_id"])
        assert rig.transcript("s")[3]["text"] == "True"
