import pytest

from ..store.support import database, empty_database  # noqa: F401
from .support import open_world


@pytest.fixture
async def world(database):  # noqa: F811
    async with open_world(database) as world:
        yield world
