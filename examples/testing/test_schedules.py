from hypothesis import given, settings

from compass_runner.testing import open_rig, run_seeded
from compass_runner.testing.strategies import play, schedules


@settings(max_examples=20, deadline=None, derandomize=True)
@given(schedules())
def test_no_schedule_causes_an_internal_error(schedule):
    async def main():
        async with open_rig(max_provisions=1) as rig:
            for command, reply in await play(rig, schedule):
                assert await reply.code() != "INTERNAL", command

    run_seeded(main, schedule.seed)
