import pytest

from compass_runner.store.store import open_store

from ..postgres import postgres, postgres_url  # noqa: F401
from .support import database, empty_database, store  # noqa: F401


@pytest.fixture
async def one(postgres_url):  # noqa: F811
    """With `two`, the stores of two servers that share a database. They use real threads."""
    async with open_store(postgres_url) as opened:
        yield opened


@pytest.fixture
async def two(postgres_url):  # noqa: F811
    async with open_store(postgres_url) as opened:
        yield opened
