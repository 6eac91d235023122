"""What the tests of every engine and agent share."""

import pytest
import trio

from compass_runner.engines.podman import PodmanEngine, PodmanOptions
from compass_runner.engines.process import ProcessEngine
from compass_runner.testing.processes import IDLE, read_all, sh, start
from tests.podman import use_podman

__all__ = ["ENGINES", "IDLE", "container", "make_engine", "read_all", "sh", "start"]

# An engine listed here must pass the contract suite and the agents' tests.
ENGINES = ["process", pytest.param("podman", marks=pytest.mark.slow)]


@pytest.fixture(params=ENGINES)
def make_engine(request, tmp_path):
    if request.param == "process":
        return lambda: ProcessEngine(tmp_path / "root")
    options = PodmanOptions(use_podman(request), network="none")
    return lambda: PodmanEngine(tmp_path / "root", options)


@pytest.fixture
async def container(make_engine):
    container = await make_engine().create("box")
    try:
        yield container
    finally:
        with trio.fail_after(30, shield=True):
            await container.destroy()
