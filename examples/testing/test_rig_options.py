import pytest

from compass_runner.testing import open_rig


@pytest.mark.trio
async def test_a_second_session_is_refused(autojump_clock):
    async with open_rig(max_sessions=1) as rig:
        await rig.session("a", "s1")
        await rig.send("provision", container_name="b")
        start = rig.send("start", container_name="b", session_id="s2")
        assert await start.code() == "RESOURCE_EXHAUSTED"
