import pytest

from compass_runner import ProcessEngine as MyEngine  # Import yours instead.
from compass_runner.testing import open_rig


@pytest.mark.trio
async def test_my_engine_runs_a_turn_after_a_restart():  # It has no virtual clock.
    async with open_rig(engine=MyEngine) as rig:
        await rig.send("provision", container_name="box")
        await rig.restart()
        await rig.send("start", container_name="box", session_id="s1")
        turn = await rig.send("prompt", session_id="s1", text="exit $((6 * 7))")
        assert (await rig.turn_ended("s1", turn["turn_id"]))["exit_code"] == 42
