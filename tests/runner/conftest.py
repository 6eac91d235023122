import pytest

from compass_runner.testing import open_rig


@pytest.fixture
async def rig():
    async with open_rig() as rig:
        yield rig


@pytest.fixture(autouse=True)
def _clock(request):
    if "rig" in request.fixturenames:
        request.node.funcargs["autojump_clock"] = request.getfixturevalue("autojump_clock")
