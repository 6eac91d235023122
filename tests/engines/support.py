"""What the tests of every engine and agent share."""

import pytest
import trio

from compass_runner.engines.process import ProcessEngine

# An engine listed here must pass the contract suite and the agents' tests.
ENGINES = {"process": ProcessEngine}

# Prints "up", then idles for a minute in steps short enough that a trap runs promptly.
IDLE = "echo up; i=0; while [ $((i+=1)) -lt 3000 ]; do sleep 0.02; done"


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


async def read_all(output):
    """Returns only once every process that held the pipe has gone."""
    data = b""
    with trio.fail_after(20):
        while chunk := await output.receive_some(65536):
            data += chunk
    return data


async def sh(container, script, env=None):
    process = await container.spawn(["sh", "-c", script], env or {})
    try:
        output = await read_all(process.stdout)
        assert await process.wait() == 0, await read_all(process.stderr)
        return output.decode()
    finally:
        process.close()


async def start(container, script):
    """Spawn a script and wait for it to print "up"."""
    process = await container.spawn(["sh", "-c", script], {})
    with trio.fail_after(20):
        assert await process.stdout.receive_some(3) == b"up\n"
    return process
