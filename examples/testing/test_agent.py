import trio


async def test_a_turn_outlives_a_broken_link(compass_rig):
    async def think(turn):
        await trio.sleep(600)  # Virtual seconds: this takes no time.
        await turn.say(f"done: {turn.text}")

    compass_rig.agent("thinker", think)
    await compass_rig.session("box", "s1", agent="thinker")
    await compass_rig.send("prompt", session_id="s1", text="ponder")
    compass_rig.break_send()
    assert await compass_rig.link_ended() is not None
    await compass_rig.reconnect()
    await trio.sleep(601)
    entries = compass_rig.transcript("s1").values()
    assert [each["text"] for each in entries if each["type"] == "output"] == ["done: ponder"]
