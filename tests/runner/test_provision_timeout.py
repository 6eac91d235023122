"""`bounded-relay`: a provision that hangs is rolled back, and fails with an error."""

import math
import os

import pytest
import trio

from compass_runner.local import open_local
from compass_runner.protocol.errors import CompassError
from compass_runner.runner.options import RunnerOptions
from compass_runner.testing import open_rig
from tests.waiting import eventually

from .looking import codes


async def test_bounded_relay_a_hung_setup_fails_its_provision(autojump_clock):
    async with open_rig(setup="trap '' TERM; sleep 1000000", provision_timeout=1800) as rig:
        began = trio.current_time()
        with pytest.raises(CompassError, match=r"1800 s.*--setup.*--provision-timeout"):
            await rig.send("provision", container_name="c")
        assert trio.current_time() - began == pytest.approx(1800)
        assert (rig.count("destroy"), rig.linked) == (1, True)
        rig.assert_nothing_leaked()


@pytest.mark.parametrize("phase", ["create", "commit"])
async def test_bounded_relay_a_hung_engine_fails_its_provision(autojump_clock, phase):
    async with open_rig(provision_timeout=10) as rig:
        rig.gate(phase)
        with pytest.raises(CompassError, match=r"FAILED_PRECONDITION.*10 s.*engine"):
            await rig.send("provision", container_name="c")
        rig.assert_nothing_leaked()


async def test_the_wait_for_a_slot_does_not_count(autojump_clock):
    async with open_rig(setup="sleep 9", provision_timeout=10, max_provisions=1) as rig:
        replies = [rig.send("provision", container_name=name) for name in "abc"]
        assert await codes(*replies) == ["OK"] * 3


@pytest.mark.parametrize("seconds", [0, -1, math.nan])
def test_a_limit_that_would_fail_every_provision_is_refused(seconds):
    with pytest.raises(CompassError, match=r"--provision-timeout.*more than 0"):
        RunnerOptions(provision_timeout=seconds)


@pytest.mark.slow
@pytest.mark.parametrize("ended_by", ["timeout", "remove"])
async def test_bounded_relay_a_real_hung_setup_leaves_no_process_or_folder(tmp_path, ended_by):
    pid = tmp_path / "pid"
    setup = f"trap '' TERM; sleep 1000 & echo $! >{pid}.new; mv {pid}.new {pid}; wait"
    options = RunnerOptions(setup=setup, provision_timeout=2 if ended_by == "timeout" else math.inf)

    async def provision():
        expected = "--provision-timeout" if ended_by == "timeout" else "ABORTED"
        with pytest.raises(CompassError, match=expected):
            await local.client.provision("box")

    async with open_local(tmp_path / "state", options) as local:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(provision)
            await eventually(pid.exists)
            if ended_by == "remove":
                await local.client.remove("box", force=True)
        # A process that has died has no `exe`, even if nobody has reaped it.
        assert not await trio.to_thread.run_sync(
            os.path.exists, f"/proc/{int(pid.read_text())}/exe"
        )
        assert not list(tmp_path.glob("state/runners/*/containers/box"))
