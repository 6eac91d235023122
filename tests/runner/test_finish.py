"""The last upload of a runner whose server ends with it."""

import trio

from compass_runner import Code, CompassError

from .looking import output, types
from .test_spool import LINES, chatter


async def test_it_uploads_for_as_long_as_entries_are_stored(rig, caplog):
    _, gate = await chatter(rig)
    gate.open(delay=20)
    began = trio.current_time()
    await rig._harness.runner.finish()
    assert trio.current_time() - began > 32
    assert (output(rig, "s"), types(rig, "s")[-1]) == ("".join(LINES), "lifetime_end")
    assert "still storing transcripts; entries left: " in caplog.text


async def test_it_gives_up_when_nothing_is_stored(rig):
    _, gate = await chatter(rig)
    gate.fail(CompassError(Code.UNAVAILABLE, "the database is down"))
    with trio.fail_after(35):
        await rig._harness.runner.finish()
    assert rig.statistics().unsent_entries > 0
