"""Rules for commands that overlap or repeat.

Only `no_head_of_line` needs an answer while a command is held up, and only the `execute-once`
rules repeat an id, so that one flaw does not fail the others.
"""

from attrs import evolve

from .probe import MAX_PROVISIONS, Probe, ProbeCommand, command, fresh, require


async def no_head_of_line(probe: Probe) -> None:
    """A slow provision delays nothing for another container."""
    await probe.gates.hold(slow := fresh("slow"))
    await probe.send(held := command("provision", container_name=slow))
    await probe.reached(slow)
    await probe.do("status")
    session = await probe.session()
    await probe.run(session, "true")
    await probe.do("stop", session_id=session)
    await probe.gates.release(slow)
    await probe.result(held)


async def joined(probe: Probe) -> None:
    """A repeat of a running command joins it."""
    # A provision that fails leaves nothing behind, so a second execution would set up again.
    await probe.gates.hold(name := fresh("c"))
    await probe.gates.fail_setup(name)
    await probe.send(sent := command("provision", container_name=name))
    await probe.reached(name)
    await probe.send(sent)
    await probe.wait_briefly()
    await probe.gates.release(name)
    await probe.answer(sent)
    await probe.wait_briefly()
    runs = await probe.gates.visits(name)
    require(runs == 1, f"the provision ran {runs} times", sent.id)


async def _prompt_twice(probe: Probe, *, reconnect: bool) -> None:
    session, gate = await probe.session(), fresh("turn")
    await probe.send(sent := command("prompt", session_id=session, text=probe.gates.script(gate)))
    first = await probe.result(sent)
    await probe.ended(session, sent.id)
    if reconnect:
        await probe.reconnect()
    await probe.send(sent)
    require(await probe.result(sent) == first, "the repeat got another result", sent.id)
    await probe.run(session, "true")  # It queues behind a second execution, if there is one.
    runs = await probe.gates.visits(gate)
    require(runs == 1, f"the prompt ran {runs} times", sent.id)


async def recorded(probe: Probe) -> None:
    """A repeat of a finished command gets the recorded result, or error."""
    await _prompt_twice(probe, reconnect=False)
    name = fresh("c")
    await probe.send(early := command("start", container_name=name, session_id=fresh("s")))
    first = await probe.answer(early)
    await probe.do("provision", container_name=name)
    await probe.send(early)
    same = (await probe.answer(early)).get("error") == first.get("error")
    require(same, "the repeat should get the recorded error", early.id)


async def other_body(probe: Probe) -> None:
    """The same id with another body is INVALID_ARGUMENT."""
    await probe.send(first := command("provision", container_name=fresh("c")))
    await probe.result(first)
    await probe.send(second := evolve(first, body={"container_name": fresh("c")}))
    await probe.refusal(second, "INVALID_ARGUMENT")


async def across_links(probe: Probe) -> None:
    """Results are remembered across a reconnect."""
    await _prompt_twice(probe, reconnect=True)


async def arrival_order(probe: Probe) -> None:
    """Commands for one container and its session take effect as they arrived."""
    name, first, second = fresh("c"), fresh("s"), fresh("s")
    await probe.gates.hold(name)
    turns = [command("prompt", session_id=second, text=f"echo {n} >> order") for n in range(5)]
    queue: list[ProbeCommand] = [
        command("provision", container_name=name),
        command("start", container_name=name, session_id=first),
        command("stop", session_id=first),
        command("start", container_name=name, session_id=second),
        *turns,
    ]
    await probe.send(*queue)
    await probe.reached(name)
    await probe.gates.release(name)
    # The first start may succeed, or be cut short by the stop behind it.
    await probe.answer(queue.pop(1))
    for sent in queue:
        await probe.result(sent)
    order = (await probe.run(second, "cat order")).split()
    require(order == list("01234"), f"turns 0 to 4 ran as {' '.join(order)}")
    require(first not in await probe.statuses(), "a stop right behind a start did not stop it")


async def provision_cap(probe: Probe) -> None:
    """At most $COMPASS_MAX_PROVISIONS provisions run at once; the rest wait."""
    names = [fresh("c") for _ in range(MAX_PROVISIONS + 2)]
    await probe.gates.hold(*names)
    await probe.send(*(queue := [command("provision", container_name=name) for name in names]))
    await probe.reached(*names)
    await probe.wait_briefly()
    running = await probe.gates.visits(*names)
    require(running <= MAX_PROVISIONS, f"{running} ran at once, with a cap of {MAX_PROVISIONS}")
    await probe.gates.release(*names)
    for sent in queue:
        await probe.result(sent)


RULES = {
    "no-head-of-line": no_head_of_line,
    "execute-once/joined": joined,
    "execute-once/recorded": recorded,
    "execute-once/other-body": other_body,
    "execute-once/reconnect": across_links,
    "arrival-order": arrival_order,
    "provision-cap": provision_cap,
}
