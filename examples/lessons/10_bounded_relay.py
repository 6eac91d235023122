"""`bounded-relay` and `peers-are-children`: a call ends by its deadline, a peer with its parent.

An agent spawns peers, and their provisions hang. A call may take 60 s. First the agent calls once,
while its runner has no link for 100 s. Then it calls in a loop, with a cap of two, and ends.
"""

import tempfile

import trio
from memory_engine import MemoryEngine, call_tool
from stage import describe, play

from compass_runner import ScriptedAgent, ScriptedTurn, tracing
from compass_runner.testing import open_rig, open_stack

DEADLINE = 60
LINK_BACK_AT = 100
CAP = 2
NAMES = "abcd"


async def wrong_call() -> dict[str, object]:
    try:
        with tracing.command("spawn_peer a"):
            await trio.sleep_until(LINK_BACK_AT)  # The mistake: this wait is outside the scope.
            with trio.fail_after(DEADLINE):
                await trio.sleep_forever()
    except trio.TooSlowError:
        return {"answer": "TooSlowError", "after": trio.current_time()}


async def real_call() -> dict[str, object]:
    answered, answers = trio.open_memory_channel(1)

    async def agent(turn: ScriptedTurn) -> None:
        await rig.link_ended()
        with tracing.command("spawn_peer a"):
            await answered.send(await call_tool(turn, "spawn_peer", name="a", prompt="go"))

    async with open_rig(engine=lambda _: MemoryEngine(), relay_timeout=DEADLINE) as rig:
        rig.agent("coder", agent)
        await rig.send("provision", container_name="web")
        await rig.send(
            "start", container_name="web", session_id="s1", agent="coder", gateway=["peers"]
        )
        await rig.send("prompt", session_id="s1", text="go")
        await rig.cut()
        return {"answer": await answers.receive(), "after": trio.current_time()}


async def wrong_loop() -> dict[str, object]:
    engine, places = MemoryEngine(), trio.CapacityLimiter(CAP)

    async def run_peer(name: str) -> None:
        with tracing.command(f"provision {name}"):
            await engine.create(f"peer-{name}")

    async def parent() -> None:
        with tracing.command("parent"):
            for name in NAMES:
                async with places:  # The mistakes: the place belongs to the call,
                    server.start_soon(run_peer, name)  # and the peer belongs to the server.
                    with trio.move_on_after(DEADLINE):
                        await trio.sleep_forever()

    async with trio.open_nursery() as server:
        await parent()
        await trio.sleep(DEADLINE)
        server.cancel_scope.cancel()
        return {"provisions": engine.begun, "left behind": engine.hanging}


async def real_loop(folder: str) -> dict[str, object]:
    engine, answers = MemoryEngine(), []

    async def agent(turn: ScriptedTurn) -> None:
        for name in NAMES:
            answers.append(await call_tool(turn, "spawn_peer", name=name, prompt="go"))

    # A real server needs the real clock, so the deadline is short.
    options = {"agents": {"coder": ScriptedAgent(agent)}, "relay_timeout": 0.3}
    async with open_stack(folder, engine=lambda _: engine, **options) as stack:
        client = stack.client
        await client.provision("web")
        parent = await client.start("web", agent="coder", max_peers=CAP)
        await client.wait(parent, await client.prompt(parent, "go"))
        await engine.wait_until_hanging(CAP)
        await client.stop(parent)
        await engine.wait_until_hanging(0)
        errors = answers.count("tool error")
        return {"tool errors": errors, "provisions": engine.begun, "left behind": engine.hanging}


if __name__ == "__main__":
    outcome = play("Wrong: a timeout on the last wait", wrong_call)
    assert outcome == {"answer": "TooSlowError", "after": 160}

    outcome = play("compass-runner: one deadline around the call", real_call)
    assert outcome == {"answer": "tool error", "after": 60}

    outcome = play("Wrong: peers belong to the server", wrong_loop)
    assert outcome == {"provisions": 4, "left behind": 4}

    with tempfile.TemporaryDirectory() as folder:
        outcome = trio.run(real_loop, folder)
    print(f"== compass-runner: peers belong to their parent ==\n-> {describe(outcome)}\n")
    assert outcome == {"tool errors": 4, "provisions": 2, "left behind": 0}

    print("Exercise: edit examples/lessons/exercises/10_bounded_relay.py, and then run")
    print("python examples/lessons/check.py 10")
