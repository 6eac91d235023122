async def test_a_slow_provision_blocks_nothing_else(compass_rig):
    gate = compass_rig.gate("create", "slow")
    slow = compass_rig.send("provision", container_name="slow")
    await gate.reached()
    await compass_rig.send("provision", container_name="quick")
    assert not slow.done
    await compass_rig.reconnect()  # Cuts the link, and sends what is unanswered again.
    gate.open()
    assert await slow == {"container_name": "slow"}
    compass_rig.assert_nothing_leaked()
