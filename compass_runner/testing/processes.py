"""Helpers that run `sh` in a container. They do not need pytest."""

from collections.abc import Mapping

import trio

from ..engines.interface import Container, Output, Process

# A wait on a container is taken to be a hang after this many real seconds.
HANG_TIMEOUT = 20

# This prints "up", then idles for a minute in steps short enough that a trap runs promptly.
IDLE = "echo up; i=0; while [ $((i+=1)) -lt 3000 ]; do sleep 0.02; done"


async def read_all(output: Output) -> bytes:
    """Read to the end, which comes only once every process that held the pipe has gone."""
    data = b""
    with trio.fail_after(HANG_TIMEOUT):
        while chunk := await output.receive_some(65536):
            data += chunk
    return data


async def sh(container: Container, script: str, env: Mapping[str, str] | None = None) -> str:
    """Run a script, assert that it succeeds, and return its output."""
    process = await container.spawn(["sh", "-c", script], env or {})
    try:
        output = await read_all(process.stdout)
        code = await process.wait()
        assert code == 0, f"{script!r} exited with {code}: {await read_all(process.stderr)!r}"
        return output.decode()
    finally:
        process.close()


async def start(container: Container, script: str) -> Process:
    """Spawn a script and wait for it to print "up"."""
    process = await container.spawn(["sh", "-c", script], {})
    with trio.fail_after(HANG_TIMEOUT):
        first = await process.stdout.receive_some(3)
    assert first == b"up\n", f"{script!r} began with {first!r}"
    return process
