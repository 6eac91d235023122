"""Each lesson as two scenarios for `explore` and `replay`: the tempting code, and the real code.

Both have the same gates, and raise `AssertionError` when the lesson's rule is broken. A gate such
as "create web" stands for an operation that takes time, and choosing it lets that operation end.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio
from memory_engine import MemoryEngine, call_tool
from trio.testing import wait_all_tasks_blocked

from compass_runner import SendFailed
from compass_runner.testing import Scheduler, open_rig, open_supervisor_rig

Scenario = Callable[[Scheduler], Awaitable[None]]


@dataclass(frozen=True)
class Lesson:
    name: str
    #: What must happen for the rule to break.
    goal: str
    wrong: Scenario
    real: Scenario


async def quiet_agent(turn):
    await turn.say("hello")


# 1. no-head-of-line


async def two_provisions(scheduler, send, has_begun):
    for name in ("big", "small"):
        await scheduler.gate(f"provision {name} arrives")
        send(name)
        await wait_all_tasks_blocked()
        assert has_begun(name), f"The provision of {name} waits for another container's."


async def head_of_line_wrong(scheduler):
    server, commands = trio.open_memory_channel(2)
    begun = set()

    async def receive_loop():
        async for name in commands:
            begun.add(name)
            await scheduler.gate(f"create {name}")

    async with trio.open_nursery() as nursery, server:
        nursery.start_soon(receive_loop, name="receive loop")
        await two_provisions(scheduler, server.send_nowait, begun.__contains__)


async def head_of_line_real(scheduler):
    replies = []

    def send(name):
        replies.append(rig.send("provision", container_name=name))

    async with open_rig() as rig:
        scheduler.control(rig.gate("create"))
        await two_provisions(scheduler, send, lambda name: rig.count("create", name))
        for reply in replies:
            await reply


# 2. execute-once

RAN_TWICE = "One request restarted the agent twice."


async def execute_once_wrong(scheduler):
    results = {}
    lock = trio.Lock()
    restarts = 0

    async def handle(request_id):
        nonlocal restarts
        if request_id not in results:
            async with lock:
                await scheduler.gate("launch web")
                restarts += 1
            results[request_id] = "reloaded"

    async with trio.open_nursery() as nursery:
        for name in ("reload", "retry"):
            await scheduler.gate(f"{name} arrives")
            nursery.start_soon(handle, "request-7", name=name)
    assert restarts == 1, RAN_TWICE


async def execute_once_real(scheduler):
    async with open_rig() as rig:
        rig.agent("coder", quiet_agent)
        await rig.session("web", "s1", agent="coder")
        scheduler.control(rig.gate("launch"))
        before, replies = rig.count("launch"), []
        for name in ("reload", "retry"):
            await scheduler.gate(f"{name} arrives")
            replies.append(rig.send("reload", request_id="request-7", session_id="s1"))
        for reply in replies:
            await reply
        assert rig.count("launch") - before == 1, RAN_TWICE


# 3. cause-first

NO_CAUSE = "A result was lost, and the loop returned as if the server had closed cleanly."


async def cause_first_wrong(scheduler):
    broken = trio.Event()
    answered = []

    async def send(result):
        if broken.is_set():
            raise SendFailed("the link is broken")
        answered.append(result)

    async def handle(name):
        await scheduler.gate(f"create {name}")
        try:
            await send(name)
        except SendFailed:
            nursery.cancel_scope.cancel()

    scheduler.may("sending breaks", broken.set)
    async with trio.open_nursery() as nursery:
        for name in ("docs", "web"):
            nursery.start_soon(handle, name, name=f"provision {name}")
    assert len(answered) == 2, NO_CAUSE


async def cause_first_real(scheduler):
    async def wait_for_answers():
        for reply in replies:
            await reply
        nursery.cancel_scope.cancel()

    async with open_rig() as rig, trio.open_nursery() as nursery:
        scheduler.control(rig.gate("create"))
        scheduler.may("sending breaks", rig.break_send)
        replies = [rig.send("provision", container_name=name) for name in ("docs", "web")]
        nursery.start_soon(wait_for_answers, name="server")
        assert isinstance(await rig.link_ended(), SendFailed), NO_CAUSE
        nursery.cancel_scope.cancel()


# 4. no-leaks

LEAKED = "The connection has ended, and the half-made container web is left behind."


async def no_leaks_wrong(scheduler):
    half_made = set()

    async def provision(name):
        await scheduler.gate(f"create {name}")
        half_made.add(name)
        try:
            await scheduler.gate(f"commit {name}")
        except BaseException:
            await scheduler.gate(f"destroy {name}")
            half_made.remove(name)
            raise
        half_made.remove(name)

    async with trio.open_nursery() as connection:
        scheduler.may("the link is cut", connection.cancel_scope.cancel)
        connection.start_soon(provision, "web", name="provision web")
    assert not half_made, LEAKED


async def no_leaks_real(scheduler):
    async with open_rig() as rig:
        for operation in ("create", "commit", "destroy"):
            scheduler.control(rig.gate(operation))
        with trio.CancelScope() as linked:
            scheduler.may("the link is cut", linked.cancel)
            await rig.send("provision", container_name="web")
        await rig.cut()
        ended = {event.operation for event in rig.events if event.phase == "end"}
        assert "create" not in ended or ended & {"commit", "destroy"}, LEAKED


# 5. one-transition

STILL_RUNNING = "The stop was answered, and the agent is still running."


async def one_transition_wrong(scheduler):
    live = set()

    async def start():
        await scheduler.gate("launch web")
        live.add("s1")

    async def stop():
        live.discard("s1")

    async with trio.open_nursery() as nursery:
        await scheduler.gate("start arrives")
        nursery.start_soon(start, name="start")
        await scheduler.gate("stop arrives")
        nursery.start_soon(stop, name="stop")
    assert not live, STILL_RUNNING


async def one_transition_real(scheduler):
    async with open_rig() as rig:
        rig.agent("coder", quiet_agent)
        await rig.send("provision", container_name="web")
        scheduler.control(rig.gate("launch"))
        await scheduler.gate("start arrives")
        start = rig.send("start", container_name="web", session_id="s1", agent="coder")
        await scheduler.gate("stop arrives")
        await rig.send("stop", session_id="s1")
        await start
        assert not (await rig.send("status"))["statuses"], STILL_RUNNING


# 6. provision-cap


async def three_provisions(scheduler, send, has_begun):
    for label, name in (("web", "web"), ("web again", "web"), ("docs", "docs")):
        await scheduler.gate(f"provision {label} arrives")
        send(name)
    await wait_all_tasks_blocked()
    assert has_begun("docs"), "docs waits for a slot, though only one of two is used for a build."


async def provision_cap_wrong(scheduler):
    slots = trio.CapacityLimiter(2)
    web_lock, docs_lock = trio.Lock(), trio.Lock()
    begun = set()

    async def provision(name):
        lock = web_lock if name == "web" else docs_lock
        async with slots, lock:
            if name not in begun:
                begun.add(name)
                await scheduler.gate(f"create {name}")

    def send(name):
        nursery.start_soon(provision, name, name=f"provision {name}")

    async with trio.open_nursery() as nursery:
        await three_provisions(scheduler, send, begun.__contains__)


async def provision_cap_real(scheduler):
    replies = []

    def send(name):
        replies.append(rig.send("provision", container_name=name))

    async with open_rig(max_provisions=2) as rig:
        scheduler.control(rig.gate("create"))
        await three_provisions(scheduler, send, lambda name: rig.count("create", name))
        for reply in replies:
            await reply


# 7. no-self-deadlock


async def config_and_stop(scheduler, push_config, stop):
    async def config_arrives():
        await scheduler.gate("new config arrives")
        push_config()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(config_arrives, name="config")
        await scheduler.gate("stop arrives")
        with trio.move_on_after(60) as waiting:  # The clock moves only when no gate is left.
            await stop()
        assert not waiting.cancelled_caught, "The stop waits for a lock that is never released."


async def self_deadlock_wrong(scheduler):
    lock = trio.Lock()
    live = {"s1"}

    async def reload():
        async with lock:
            await scheduler.gate("launch web")

    async def refresh():
        async with lock, trio.open_nursery() as reloading:
            if live:
                reloading.start_soon(reload, name="reload")

    async def stop():
        async with lock:
            live.clear()

    async with trio.open_nursery() as nursery:
        await config_and_stop(scheduler, lambda: nursery.start_soon(refresh, name="refresh"), stop)


async def self_deadlock_real(scheduler):
    async with open_rig() as rig:
        rig.agent("coder", quiet_agent)
        await rig.session("web", "s1", agent="coder")
        scheduler.control(rig.gate("launch"))
        await config_and_stop(
            scheduler,
            lambda: rig.push_config({"settings.toml": b"verbose = true"}),
            lambda: rig.send("stop", session_id="s1"),
        )


# 8. bind-after-accept


def assert_no_gap(stored):
    assert stored == [1, 2, 3, 4, 5], f"The transcript has a gap: its entries are {stored}."


async def bind_wrong(scheduler):
    stored, base = [1, 2, 3], 0

    async def turn():
        await scheduler.gate("the agent ends its turn")
        stored.extend([base + 4, base + 5])

    async def resume():
        nonlocal base
        await scheduler.gate("resume arrives")
        await scheduler.gate("bind_lifetime s1")
        base = max(stored)
        return "ALREADY_RUNNING"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(turn, name="turn")
        nursery.start_soon(resume, name="resume")
    assert_no_gap(stored)


async def bind_real(scheduler):
    async def agent(turn):
        await turn.say("before")
        await scheduler.gate("the agent ends its turn")
        await turn.say("after")

    async with open_rig() as rig:
        rig.agent("coder", agent)
        await rig.session("web", "s1", agent="coder")
        scheduler.control(rig.gate("bind_lifetime"))
        prompted = await rig.send("prompt", session_id="s1", text="go")
        await scheduler.gate("resume arrives")
        await rig.send("start", container_name="web", resume_session_id="s1", agent="coder").code()
        await rig.turn_ended("s1", prompted["turn_id"])
        assert_no_gap(list(rig.transcript("s1")))


# 9. never-block


async def two_plans(scheduler, submit, begun):
    for step in ("build", "lint"):
        await scheduler.gate(f"{step} is submitted")
        await submit(step)
        await wait_all_tasks_blocked()
        assert step in begun, f"The step {step} waits for another step, though there is room."


async def never_block_wrong(scheduler):
    dispatching = trio.Lock()
    ready, begun = [], set()

    async def dispatch():
        async with dispatching:
            begun.add(step := ready.pop(0))
            await scheduler.gate(f"{step} ends")

    async def submit(step):
        ready.append(step)
        nursery.start_soon(dispatch, name=f"pass for {step}")

    async with trio.open_nursery() as nursery:
        await two_plans(scheduler, submit, begun)


async def never_block_real(scheduler):
    begun = set()

    async def perform(step):
        begun.add(step)
        await scheduler.gate(f"{step} ends")

    async with open_supervisor_rig(perform) as submit:
        await two_plans(scheduler, submit, begun)


# 10. bounded-relay


async def call_on_a_dead_link(scheduler, spawn_peer, drop_link):
    async def notice():
        await scheduler.gate("the runner notices that its link is dead")
        await drop_link()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(notice, name="keepalive")
        await scheduler.gate("the agent calls spawn_peer")
        with trio.move_on_after(61) as waiting:  # The clock moves only when no gate is left.
            await spawn_peer()
        assert not waiting.cancelled_caught, "The call has had no answer for over 60 s."


async def bounded_relay_wrong(scheduler):
    linked, reply = trio.Event(), trio.Event()
    linked.set()

    async def drop_link():
        nonlocal linked
        linked = trio.Event()

    async def spawn_peer():
        await linked.wait()
        with trio.move_on_after(60):
            await reply.wait()

    await call_on_a_dead_link(scheduler, spawn_peer, drop_link)


async def bounded_relay_real(scheduler):
    begun, turns = trio.open_memory_channel(1)

    async def agent(turn):
        await begun.send(turn)
        await trio.sleep_forever()

    async def spawn_peer():
        assert await call_tool(turn, "spawn_peer", name="a", prompt="go") == "tool error"

    async with open_rig(engine=lambda _: MemoryEngine()) as rig:
        rig.agent("coder", agent)
        await rig.send("provision", container_name="web")
        await rig.send(
            "start", container_name="web", session_id="s1", agent="coder", gateway=["peers"]
        )
        await rig.send("prompt", session_id="s1", text="go")
        turn = await turns.receive()
        await rig.settle()
        rig.break_send()
        await call_on_a_dead_link(scheduler, spawn_peer, rig.cut)


LESSONS = {
    1: Lesson(
        "no-head-of-line",
        "Make one container's provision wait for another's.",
        head_of_line_wrong,
        head_of_line_real,
    ),
    2: Lesson(
        "execute-once",
        "Make one reload request restart the agent twice.",
        execute_once_wrong,
        execute_once_real,
    ),
    3: Lesson(
        "cause-first",
        "Make the runner lose a result and report no error.",
        cause_first_wrong,
        cause_first_real,
    ),
    4: Lesson(
        "no-leaks",
        "End the connection so that a half-made container is left behind.",
        no_leaks_wrong,
        no_leaks_real,
    ),
    5: Lesson(
        "one-transition",
        "Leave the agent running after its stop has been answered.",
        one_transition_wrong,
        one_transition_real,
    ),
    6: Lesson(
        "provision-cap",
        "Make docs wait for a slot while only one of the two is used for a build.",
        provision_cap_wrong,
        provision_cap_real,
    ),
    7: Lesson(
        "no-self-deadlock",
        "Make the stop wait for ever.",
        self_deadlock_wrong,
        self_deadlock_real,
    ),
    8: Lesson(
        "bind-after-accept",
        "Make a resume that is refused leave a gap in the transcript.",
        bind_wrong,
        bind_real,
    ),
    9: Lesson(
        "never-block",
        "Make one step wait for another, though there is room for both.",
        never_block_wrong,
        never_block_real,
    ),
    10: Lesson(
        "bounded-relay",
        "Make a call to spawn_peer wait for longer than its deadline of 60 s.",
        bounded_relay_wrong,
        bounded_relay_real,
    ),
}
