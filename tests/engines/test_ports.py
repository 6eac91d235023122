"""A port that the runner opens on a container's loopback."""

import os

import pytest
import trio

from compass_runner import CompassError, PodmanEngine, PodmanOptions
from compass_runner.engines import netns

from .support import sh


async def assert_reachable(container):
    async def greet():
        async with await listener.accept() as stream:
            await stream.send_all(b"hello")

    async with await container.listen() as listener, trio.open_nursery() as nursery:
        host, port = listener.socket.getsockname()
        assert (host, listener.socket.get_inheritable()) == ("127.0.0.1", False)
        nursery.start_soon(greet)
        assert (
            await sh(container, f"nc 127.0.0.1 {port} -e sh -c 'cat >~/got'; cat ~/got") == "hello"
        )


@pytest.mark.slow
@pytest.mark.parametrize("network", ["none", "host"])
async def test_a_port_opens_whether_or_not_podman_is_running(podman_image, tmp_path, network):
    box = await PodmanEngine(tmp_path, PodmanOptions(podman_image, network)).create("box")
    await assert_reachable(box)
    await assert_reachable(box)
    await box.end_processes(0)
    await assert_reachable(box)
    await box.destroy()
    with pytest.raises(CompassError, match="NOT_FOUND"):
        await box.listen()


async def test_a_namespace_that_cannot_be_entered_is_explained():
    async with await netns.listen(os.getpid()):
        pass
    with pytest.raises(CompassError, match=r"FAILED_PRECONDITION.*could not open a port.*No such"):
        await netns.listen(0)
