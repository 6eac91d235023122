"""Entries that nobody waits for share a commit with those that follow."""

import trio

from compass_runner.testing import open_rig

from .looking import types
from .test_uploader import commits


async def test_a_short_turn_is_stored_at_once_and_in_one_commit(autojump_clock):
    async with open_rig(linger=1) as rig:
        await rig.session("c", "s")
        await rig.send("prompt", session_id="s", text="true")
        await rig.settle()
        assert types(rig, "s") == ["lifetime_start", "prompt", "turn_end"]
        assert commits(rig) == [3]


async def test_a_silent_turn_is_stored_after_the_linger(autojump_clock):
    async with open_rig(linger=1) as rig:
        await rig.session("c", "s")
        await rig.send("prompt", session_id="s", text="sleep 100")
        await trio.sleep(0.9)
        assert commits(rig) == []
        await trio.sleep(0.2)
        assert types(rig, "s") == ["lifetime_start", "prompt"]


async def test_gapless_lingering_entries_survive_a_kill(autojump_clock):
    async with open_rig(linger=1) as rig:
        await rig.session("c", "s")
        await rig.send("prompt", session_id="s", text="sleep 100")
        await rig.restart()
        await trio.sleep(0.5)
        assert types(rig, "s") == ["lifetime_start", "prompt", "turn_end", "lifetime_end"]
