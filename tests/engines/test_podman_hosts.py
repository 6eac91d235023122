"""`allow_hosts`, seen from inside real containers."""

import pytest
import trio

from compass_runner import PodmanEngine, PodmanOptions
from compass_runner.agents.defined import DefinedAgent
from compass_runner.agents.definitions import Definition
from compass_runner.agents.network import Refusals, open_network
from compass_runner.agents.probe import probe
from tests.podman import containers_of, podman

from .hosts import resolver, web
from .support import sh

__all__ = ["resolver", "web"]
pytestmark = pytest.mark.slow


@pytest.fixture
def make_engine(podman_image, tmp_path, web, resolver):
    address, port = web.split(":")
    resolver.addresses = {name: [address] for name in ("a.test", "b.test", "model.test")}
    options = PodmanOptions(podman_image, allow_hosts=[f"a.test:{port}", web])
    return lambda: PodmanEngine(tmp_path / "root", options)


async def fetch(box, name, web):
    return await sh(box, f"wget -qO- http://{name}:{web.split(':')[1]}/ 2>&1 || true")


async def test_an_allowed_host_answers_and_there_is_no_other_way_out(make_engine, web):
    box, refusals, port = await make_engine().create("box"), Refusals(), web.split(":")[1]
    async with open_network(box, refusals):
        assert await fetch(box, "a.test", web) == "hello\n"
        assert "403 Forbidden" in await fetch(box, "b.test", web)
        tunnel = rf"CONNECT a.test:{port} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\n\r\n"
        said = await sh(box, f"printf '{tunnel}' | nc 127.0.0.1 ${{HTTPS_PROXY##*:}}")
        assert said.endswith("hello\n")
        assert "Connection refused" in await sh(box, f"wget -Y off -qO- http://{web}/ 2>&1; :")
        said = await sh(box, "ls /sys/class/net; echo $NO_PROXY $no_proxy")
        assert said.split() == ["lo", *["localhost,127.0.0.1,::1"] * 2]
    assert refusals.take() == [f"connecting to b.test:{port} (needs --allow-host b.test:{port})"]
    await box.destroy()


@pytest.mark.parametrize("web", ["127.0.0.1"], indirect=True)
async def test_a_listed_port_of_the_runners_loopback_is_the_containers_too(
    podman_image, tmp_path, web
):
    direct = f"wget -Y off -qO- http://{web}/ 2>&1; :"
    box = await PodmanEngine(tmp_path, PodmanOptions(podman_image, allow_hosts=[])).create("box")
    async with open_network(box, Refusals()):
        assert "Connection refused" in await sh(box, direct)
        assert "403" in await fetch(box, "localhost", web)
    async with open_network(box, Refusals()):
        box.allow_providers([f"http://localhost:{web.split(':')[1]}/v1"])
        assert await sh(box, direct) == await fetch(box, "localhost", web) == "hello\n"
    await box.destroy()


async def test_the_proxy_follows_its_container_and_a_provider_lasts_one_block(
    make_engine, podman_image, web
):
    await (box := await make_engine().create("box")).commit()
    async with open_network(box, Refusals()):
        box.allow_providers([f"http://model.test:{web.split(':')[1]}/v1"])
        assert await fetch(box, "model.test", web) == "hello\n"
    async with open_network(box, Refusals()):
        assert "403" in await fetch(box, "model.test", web)
        await trio.to_thread.run_sync(podman, "stop", *containers_of(podman_image))
        assert await fetch(box, "a.test", web) == "hello\n"
        await box.end_processes(0)
    [box] = await make_engine().recover()
    async with open_network(box, Refusals()):
        assert await fetch(box, "a.test", web) == "hello\n"
    await box.destroy()


async def test_an_agent_reaches_its_provider_and_a_failed_launch_names_refusals(make_engine, web):
    url = f"http://model.test:{web.split(':')[1]}/"
    command = ("sh", "-c", f"wget -qO- {url} >&2; wget -q http://b.test/")
    definition = Definition(command, speaks_acp=True, providers=lambda env: [url])
    error = await probe(make_engine(), DefinedAgent(definition, {}, allow_commands=True), {})
    assert "hello" in error.message
    assert error.message.endswith("refused connecting to b.test (needs --allow-host b.test)")
