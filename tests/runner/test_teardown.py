"""`no-leaks`: a rollback or removal that fails costs neither the name nor the container's files."""

import errno

import pytest
import trio

from compass_runner.engines import folder
from compass_runner.local import open_local
from compass_runner.protocol.errors import CompassError
from compass_runner.testing import open_rig

NO_FILES = OSError(errno.EMFILE, "Too many open files")


def ended(rig, operation):
    return sum(each.operation == operation and each.phase == "end" for each in rig.events)


async def fail_to_destroy(rig, command):
    """Leave the container `c` half deleted by this command, and return the gate at fault."""
    gate = rig.gate("destroy")
    gate.fail(NO_FILES)
    commit = rig.gate("commit")
    if command == "provision":
        commit.fail(NO_FILES)
    else:
        commit.open()
        await rig.send("provision", container_name="c")
    with pytest.raises(CompassError, match=r"RESOURCE_EXHAUSTED.*ulimit -n"):
        await rig.send(command, container_name="c")
    commit.open()
    return gate


@pytest.mark.parametrize("first", ["provision", "remove"])
@pytest.mark.parametrize("then", ["provision", "remove"])
async def test_the_next_command_finishes_a_failed_teardown(autojump_clock, first, then):
    async with open_rig() as rig:
        gate = await fail_to_destroy(rig, first)
        with pytest.raises(CompassError, match=r"RESOURCE_EXHAUSTED.*ulimit -n"):
            await rig.send(then, container_name="c")
        gate.open()
        await rig.send(then, container_name="c")
        assert (ended(rig, "destroy"), ended(rig, "create")) == (1, 1 + (then == "provision"))
        await trio.sleep(600)
        assert ended(rig, "destroy") == 1
        rig.assert_nothing_leaked()


@pytest.mark.parametrize("first", ["provision", "remove"])
async def test_no_leaks_a_failed_teardown_is_retried_unasked(autojump_clock, caplog, first):
    async with open_rig() as rig:
        gate = await fail_to_destroy(rig, first)
        await trio.sleep(600)
        gate.open()
        await trio.sleep(61)
        assert ended(rig, "destroy") == 1
        assert caplog.text.count("ulimit -n") == 1
        rig.assert_nothing_leaked()


async def test_a_provision_waits_for_a_retry_that_is_under_way(autojump_clock):
    async with open_rig() as rig:
        gate = await fail_to_destroy(rig, "remove")
        gate.open(delay=30)
        await gate.reached(2)
        await rig.send("provision", container_name="c")
        await trio.sleep(600)
        assert (rig.count("destroy"), ended(rig, "create")) == (2, 2)
        rig.assert_nothing_leaked()


async def test_a_runner_that_ends_tries_once_more(tmp_path, monkeypatch):
    def fail(path):
        raise NO_FILES

    async with open_local(tmp_path) as local:
        await local.client.provision("c")
        with monkeypatch.context() as patch, pytest.raises(CompassError, match="ulimit -n"):
            patch.setattr(folder, "delete", fail)
            await local.client.remove("c")
    assert not list(tmp_path.glob("runners/*/containers/c"))
