"""What `inspect` says of a runner's commands, locks and slots."""

import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.core import ContainerLocks
from compass_runner.runner.inspecting import _queues
from compass_runner.runner.reporting import Waits
from compass_runner.testing import open_rig

from .looking import at_once


def names(works):
    return [" ".join(filter(None, map(w.get, ("kind", "target", "waits_for")))) for w in works]


async def test_it_names_who_holds_and_who_awaits_each_lock_and_slot(autojump_clock):
    async with open_rig(max_provisions=1) as rig:
        gate = rig.gate("create", "a")
        sent = [
            rig.send("provision", container_name="a"),
            rig.send("provision", container_name="b"),
            rig.send("start", container_name="a", session_id="s"),
            rig.send("prompt", session_id="s", text="true"),
        ]
        await gate.reached()
        await rig.settle()
        with at_once():
            found = await rig.send("inspect", request_id="same")
        assert names(found["commands"])[:3] == ["provision a", "provision b slot", "start a lock"]
        locks = {
            it["container_name"]: names([it["holder"], *it["waiting"]]) for it in found["locks"]
        }
        assert locks["a"][:2] == ["provision a", "start a lock"]
        assert locks["b"] == ["provision b slot"]
        assert (names(found["slot_holders"]), found["total_waiting_for_slot"]) == (
            ["provision a"],
            1,
        )

        gate.open()
        for reply in sent:
            await reply
        found = await rig.send("inspect", request_id="same")
        assert (found["commands"], found["locks"], found["slot_holders"]) == ([], [], [])


async def test_a_task_that_was_just_handed_a_lock_is_not_also_a_waiter(nursery):
    waits = Waits("lock")
    locks = ContainerLocks(time_wait=waits.timing)

    async def hold():
        async with locks.hold("a"):
            await trio.sleep_forever()

    async with locks.hold("a"):
        for name in "second", "third":
            nursery.start_soon(hold, name=name)
            await wait_all_tasks_blocked()
    assert [task.name for task in _queues(locks, waits)["a"]] == ["second", "third"]


async def test_its_lists_are_cut_and_counted(rig):
    gate = rig.gate("create")
    for number in range(300):
        rig.send("provision", container_name=f"c{max(number, 49)}")
    await gate.reached()
    await rig.settle()
    found = await rig.send("inspect")
    assert (len(found["commands"]), found["total_commands"]) == (100, 300)
    assert (len(found["locks"]), found["total_locks"]) == (100, 251)
    assert (len(found["locks"][0]["waiting"]), found["locks"][0]["total_waiting"]) == (20, 49)
    gate.open()
