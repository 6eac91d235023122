"""What the rig says when the mistake is in the test."""

import pytest


async def test_a_gate_left_shut_fails_with_a_hint(compass_rig):
    compass_rig.gate("create")
    with pytest.raises(AssertionError, match=r"no answer to .*provision.*is a gate still shut"):
        await compass_rig.send("provision", container_name="box")


async def test_a_gate_that_nothing_reaches_fails(compass_rig):
    with pytest.raises(AssertionError, match="0 of 1 reached the create gate"):
        await compass_rig.gate("create").reached()


async def test_an_unknown_gate_lists_the_known_ones(compass_rig):
    with pytest.raises(ValueError, match="no operation 'provision'; choose from create"):
        compass_rig.gate("provision")


async def test_a_gate_fails_only_with_an_exception(compass_rig):
    with pytest.raises(TypeError, match="takes an exception"):
        compass_rig.gate("create").fail("boom")
