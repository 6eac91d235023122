"""What the tests of every engine and agent share."""

import pytest
import trio

from compass_runner.engines.process import ProcessEngine
from compass_runner.testing.processes import IDLE, read_all, sh, start

__all__ = ["ENGINES", "IDLE", "container", "make_engine", "read_all", "sh", "start"]

# An engine listed here must pass the contract suite and the agents' tests.
ENGINES = {"process": ProcessEngine}


@pytest.fixture(params=ENGINES)
def make_engine(request, tmp_path):
    return lambda: ENGINES[request.param](tmp_path / "root")


@pytest.fixture
async def container(make_engine):
    container = await make_engine().create("box")
    try:
        yield container
    finally:
        with trio.fail_after(30, shield=True):
            await container.destroy()
