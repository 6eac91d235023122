import pytest


@pytest.fixture
def rig(compass_rig):
    return compass_rig
