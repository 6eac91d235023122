async def test_a_real_shell_answers(compass_stack):
    client = compass_stack.client
    await client.provision("box")
    session = await client.start("box")
    turn = await client.prompt(session, "echo $((6 * 7))")
    assert (await client.wait(session, turn)).exit_code == 0
    entries = [entry.data async for entry in client.transcript(session, turn=turn)]
    assert "".join(each["text"] for each in entries if each["type"] == "output") == "42\n"
