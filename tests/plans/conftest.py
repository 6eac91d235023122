import pytest

from compass_runner.runner import runner

from ..processes import processes  # noqa: F401
from ..store.support import database, empty_database  # noqa: F401
from .support import open_world


@pytest.fixture
async def world(database):  # noqa: F811
    async with open_world(database) as world:
        yield world


@pytest.fixture(params=["begin", "three_commands"])
def either_runner(request, monkeypatch):
    """Run a test with today's runner, and with one that lacks the `begin` feature."""
    if request.param != "begin":
        monkeypatch.setattr(runner, "FEATURES", tuple(set(runner.FEATURES) - {"begin"}))
    return request.param
