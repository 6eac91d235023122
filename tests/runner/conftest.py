import pytest
import trio
from trio.testing import MockClock

from compass_runner.testing import open_rig


@pytest.fixture
async def rig():
    async with open_rig() as rig:
        yield rig


def run_on_virtual_clock(test, *, clock, instruments):
    return trio.run(test, clock=clock or MockClock(autojump_threshold=0), instruments=instruments)


def pytest_collection_modifyitems(items):
    for item in items:
        if "rig" in item.fixturenames:
            item.add_marker(pytest.mark.trio(run=run_on_virtual_clock), append=False)
