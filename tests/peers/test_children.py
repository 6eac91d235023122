"""`peers-are-children`: no peer outlives its parent, passes a cap, or obeys a stranger."""

import pytest
import trio

from compass_runner.display import facts
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.peers import DespawnPeer, ListPeers, SpawnPeer
from compass_runner.store import schema, transcripts

from ..fleet.support import LOST_AFTER, refusal, until
from .virtual import open_world

STAGES = ["placed", "create", "commit", "launch", "working", "idle", "destroy"]


async def reach(world, parent, stage):
    """Take a spawn as far as this stage. Returns what lets it go on."""
    if stage == "placed":
        world.first.leads = False
        world.call_soon(lambda: world.spawn(parent, "a"))
        await until(world.phases)
        return lambda: setattr(world.first, "leads", True)
    if stage in ("create", "commit", "launch"):  # These hang for good.
        gate = world.away.hold(stage)
        world.call_soon(lambda: world.spawn(parent, "a"))
        await gate.reached()
        return lambda: None
    peer = await world.peer(parent, "a")
    if stage == "idle":
        peer.end()
        assert (await world.call(parent, "wait_peer", name="a"))["state"] == "idle"
    if stage == "destroy":
        gate = world.away.hold(stage)
        world.call_soon(lambda: world.call(parent, "despawn_peer", name="a"))
        await gate.reached()
        return gate.open
    return lambda: None


async def stop(world, parent):
    await world.client.stop(parent.session)


async def reload(world, parent):
    await world.client.reload(parent.session)


async def remove(world, parent):
    await world.client.remove("box")


async def restart_its_runner(world, parent):
    await world.home.kill()
    await world.home.boot()


async def lose_its_runner(world, parent):
    world.home.unplug()
    await world.home.kill()


async def kill_the_server(world, parent):
    world.first.kill()
    world.home.node = world.away.node = world.second
    await trio.sleep(1)
    world.second.leads = True
    await world.second.client.stop(parent.session)


async def kill_everything(world, parent):
    world.first.kill()
    for machine in (world.home, world.away):
        await machine.kill()
        machine.node = world.second
        await machine.boot()
    world.second.leads = True


async def stop_while_the_peer_is_cut_off(world, parent):
    world.away.unplug()
    await world.client.stop(parent.session)
    await trio.sleep(3 * LOST_AFTER)
    assert await world.phases() in ([("a", "stranded")], [("a", "ending")])
    if gates := [gate for gate in world.away.gates.gates if gate.parked]:
        gates[0].open()  # A runner finishes a deletion before it dials again.
    await world.away.move(world.first)


ENDS = [stop, reload, remove, restart_its_runner, lose_its_runner, kill_the_server]
ENDS += [kill_everything, stop_while_the_peer_is_cut_off]


@pytest.mark.parametrize(
    ("end", "stage"),
    [
        pytest.param(
            end, stage, marks=() if end is stop or stage == "working" else pytest.mark.slow
        )
        for end in ENDS
        for stage in STAGES
    ],
)
async def test_peers_are_children_none_is_left(tmp_path, monkeypatch, autojump_clock, end, stage):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        go_on = await reach(world, parent, stage)
        await end(world, parent)
        go_on()
        await world.no_peer_is_left()
        assert world.puppet.count("Task a") <= 1


@pytest.mark.parametrize("stage", STAGES[:-1])
async def test_a_peer_survives_its_server_and_starts_once(
    tmp_path, monkeypatch, autojump_clock, stage
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        await reach(world, parent, stage)
        world.first.kill()
        world.home.node = world.away.node = world.second
        world.second.leads = True
        await trio.sleep(1)
        for gate in world.away.gates.gates:
            gate.open()
        if stage != "idle":
            (await until(lambda: world.puppet.turns[1:]))[0].end()
        assert (await world.call(parent, "wait_peer", name="a"))["final_message"] == "Done."
        assert (await world.phases(), world.puppet.count("Task a")) == ([("a", "started")], 1)


@pytest.mark.parametrize("how", ["done", "failed", "killed", "cancelled"])
async def test_peers_are_children_a_step_ends_after_its_peers(
    tmp_path, monkeypatch, autojump_clock, how
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step()
        (await world.peer(parent, "a")).spend(0.5)
        gate = world.away.hold("destroy")
        if how == "killed":
            await world.client.kill_step(world.plan, "lead")
        elif how == "cancelled":
            await world.client.cancel_plan(world.plan)
        else:
            parent.end(stop_reason="end_turn" if how == "done" else "error")
        await gate.reached()
        await trio.sleep(20)
        [step] = await world.client.plan_steps(world.plan)
        assert step.state == "running"

        gate.open()
        kinds = [each.kind async for each in world.client.plan_events(world.plan, follow=True)]
        assert kinds.index("peer.ended") < kinds.index(f"step.{how.replace('killed', 'failed')}")
        assert await world.first.told(world.plan, "peer.ended") == [
            "its parent has ended; its turn was cut short; it cost 0.5 USD"
        ]
        assert (await world.client.list_plans(world.plan))[0].spent == 0.5


@pytest.mark.parametrize("end", [stop, remove])
async def test_peers_are_children_a_client_hears_of_the_end_after_theirs(
    tmp_path, monkeypatch, autojump_clock, end
):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.peer(parent := await world.parent(), "a")
        world.away.hold("destroy").open(delay=5)
        await end(world, parent)
        assert (await world.phases(), world.puppet.live) == ([("a", "removed")], set())


async def test_peers_are_children_the_cap_holds_for_spawns_at_once(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent(max_peers=3)
        calls = [world.call_soon(lambda n=n: world.spawn(parent, f"p{n}")) for n in range(20)]
        await until(lambda: all(calls))
        refused = [result for [result] in calls if isinstance(result, str)]
        assert len(refused) == 17
        assert all("limit of 3 live peers" in each for each in refused)
        assert len(world.away.engine.containers) == 3


async def test_a_peer_that_is_being_removed_still_counts(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent(max_peers=1)
        go_on = await reach(world, parent, "destroy")
        assert "limit of 1" in await world.spawn(parent, "b")
        go_on()
        await world.call(parent, "despawn_peer", name="a")
        await world.peer(parent, "a")


async def test_a_spawn_that_has_failed_has_given_its_place_back(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent(max_peers=1)
        (launch := world.away.hold("launch")).fail(OSError("no luck"))
        world.away.hold("destroy").open(delay=5)
        assert "could not start" in await world.spawn(parent, "a")
        launch.open()
        await world.peer(parent, "a")


async def test_a_spawn_is_refused_when_parents_hold_every_place(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch, max_sessions=2) as world:
        await world.first.submit(markdown="- Lead 1\n- Lead 2\n", agent="puppet", max_peers=1)
        parents = [await world.puppet.turn(f"Lead {number}") for number in (1, 2)]
        began = trio.current_time()
        for parent in parents:
            assert "do the work yourself" in await world.spawn(parent, "a")
        assert trio.current_time() - began < 1


async def test_an_idle_peer_keeps_its_place_and_needs_no_slot(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch, max_sessions=1) as world:
        parent = await world.step(max_parallel=1)
        (await world.peer(parent, "a")).end()
        await world.call(parent, "wait_peer", name="a")
        other = await world.first.submit(markdown="- Other\n", agent="puppet")
        await until(lambda: world.first.told(other, "step.waiting"))
        await world.call(parent, "message_peer", name="a", text="More")
        await world.puppet.turn("More")
        parent.end()
        (await world.puppet.turn("Other")).end()


async def test_peers_are_children_only_ancestors_can_touch_one(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        owner, stranger = await world.parent(max_peers=4, peer_depth=2), await world.parent("b")
        a, sibling = await world.peer(owner, "a"), await world.peer(owner, "sibling")
        child = await world.peer(a, "child")
        for caller in (stranger, sibling):
            for tool, more in [("wait", {}), ("message", {"text": "Hi"}), ("despawn", {})]:
                said = {
                    await world.call(caller, f"{tool}_peer", name=name, **more)
                    for name in ("nobody", "a", "child", "a/child", "../a")
                }
                assert said == {"you have no peer of that name; list_peers lists yours"}
            assert await world.call(caller, "list_peers") == {"peers": []}
        # A runner could also name a peer by its id, or speak for another runner's session.
        by_id = world.home.runner._uplink.relay(DespawnPeer(stranger.session, a.session))
        assert (await refusal(by_id)).code == Code.NOT_FOUND
        as_owner = world.away.runner._uplink.relay(ListPeers(owner.session))
        assert (await refusal(as_owner)).code == Code.PERMISSION_DENIED

        async def names(caller):
            return [each["name"] for each in (await world.call(caller, "list_peers"))["peers"]]

        assert (await names(owner), await names(a)) == (["a", "sibling", "a/child"], ["child"])
        await world.call(owner, "despawn_peer", name="a")
        assert world.puppet.live.isdisjoint({a.session, child.session})
        assert await names(owner) == ["sibling"]


async def test_peers_are_children_the_server_enforces_the_depth(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        a = await world.peer(await world.parent(max_peers=3, peer_depth=2), "a")
        b = await world.peer(a, "b")
        assert b.url is None
        deeper = world.away.runner._uplink.relay(SpawnPeer(b.session, "key", "c", "Task c"))
        assert (await refusal(deeper)).code == Code.PERMISSION_DENIED
        a.end()  # Its lifetime ends with its turn, and so does its peer.
        await until(lambda: b.session not in world.puppet.live)


async def test_peers_are_children_they_count_against_the_spend_cap(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step(spend_cap=1, max_peers=3)
        a, b = await world.peer(parent, "a"), await world.peer(parent, "b")
        a.end(cost=0.75)
        await world.call(parent, "wait_peer", name="a")
        b.spend(0.5)
        async for _ in world.client.plan_events(world.plan, follow=True):
            pass
        [plan] = await world.client.list_plans(world.plan)
        assert (plan.state, plan.spent, plan.currency) == ("paused", 1.25, "USD")
        await world.no_peer_is_left()


async def test_no_peer_gets_a_turn_once_the_cap_is_reached(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step(spend_cap=1)
        (await world.peer(parent, "a")).end(cost=1)
        await world.call(parent, "wait_peer", name="a")
        await trio.sleep(1)
        assert "spend cap" in await world.spawn(parent, "b")
        assert "spend cap" in await world.call(parent, "message_peer", name="a", text="More")


@pytest.mark.parametrize("cut", ["spawn", "message", "turn", None])
async def test_peers_are_children_a_step_that_the_cap_cuts_short_is_not_done(
    tmp_path, monkeypatch, autojump_clock, cut
):
    async with open_world(tmp_path, monkeypatch) as world:
        a = await world.peer(parent := await world.step(spend_cap=1), "a")
        a.spend(2) if cut == "turn" else a.end(cost=1)
        await world.call(parent, "wait_peer", name="a")
        if cut != "turn":
            await trio.sleep(1)
        if cut == "spawn":
            await world.spawn(parent, "b")
        elif cut == "message":
            await world.call(parent, "message_peer", name="a", text="More")
        parent.end()
        async for _ in world.client.plan_events(world.plan, follow=True):
            pass
        [plan] = await world.client.list_plans(world.plan)
        [step] = await world.client.plan_steps(world.plan)
        assert (plan.state, step.state == "done") == ("paused" if cut else "done", not cut)
        assert not cut or "higher --spend-cap" in plan.reason


@pytest.mark.parametrize("limit", ["stall_timeout", "max_output"])
async def test_a_peer_has_the_limits_of_its_step(tmp_path, monkeypatch, autojump_clock, limit):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step(stall_timeout=100, max_output=10_000)
        a = await world.peer(parent, "a")
        if limit == "max_output":
            a.context.recorder.record("message", turn_id=a.id, text="x" * 10_000)
        while isinstance(said := await world.call(parent, "wait_peer", name="a"), dict):
            pass
        assert ("silent for 100 s" if limit == "stall_timeout" else "passed the limit") in said
        parent.end()  # Waiting for a peer was no stall of its own.
        await world.first.finish(world.plan)


async def test_a_start_that_keeps_failing_ends_with_its_cause(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        world.away.hold("create").fail(CompassError(Code.UNAVAILABLE, "cannot fetch origin"))
        said = await world.spawn(await world.parent(), "a")
        assert said == "a has ended: it could not start: cannot fetch origin"


async def test_a_removal_that_fails_is_tried_again(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.peer(parent := await world.parent(), "a")
        gate = world.away.hold("destroy")
        gate.fail(CompassError(Code.FAILED_PRECONDITION, "the disk is busy"))
        await world.client.stop(parent.session)
        await trio.sleep(1)
        await world.client.prune(0)
        assert await world.phases() == [("a", "stranded")]
        gate.open()
        await world.no_peer_is_left()
        await world.client.prune(0)
        assert await world.phases() == []


async def test_a_cost_that_is_stored_late_still_counts(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        a = await world.peer(parent := await world.step(), "a")
        write, stored_at = world.first.store.write, trio.current_time() + 8

        async def late(query, *args, **kwargs):
            if query is transcripts.commit and args[1] == a.session:
                await trio.sleep_until(stored_at)
            return await write(query, *args, **kwargs)

        world.first.store.write = late
        a.end(cost=3)
        await trio.sleep(0.1)
        parent.end()
        await world.no_peer_is_left()
        assert (await world.client.list_plans(world.plan))[0].spent == 3


async def test_a_result_that_nobody_has_read_is_noted(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step(max_peers=5)
        for name in ("read", "unread", "despawned", "woken"):
            (await world.peer(parent, name)).end()
        await world.call(parent, "despawn_peer", name="despawned")
        for name in ("read", "woken"):
            await world.call(parent, "wait_peer", name=name)
        await world.call(parent, "message_peer", name="woken", text="More")
        parent.end()
        await world.first.finish(world.plan)
        [step] = await world.client.plan_steps(world.plan)
        assert [note.split()[2] for note in facts.notes(step)] == ["unread", "woken"]


async def test_a_step_does_not_wait_for_peers_that_nobody_keeps(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.step()
        (await world.peer(parent, "a")).end()
        left = {"id": "s-left", "path": "left", "scope": "run-1"}
        [row] = await world.fleet.rows(schema.peers)
        await world.fleet.store.write(
            lambda db: db.execute(schema.peers.insert(), row._asdict() | left)
        )
        await world.peer(parent, "b")
        parent.end()
        await world.first.finish(world.plan)


async def test_prune_keeps_a_live_peer_and_forgets_the_rest(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        for parent in (await world.parent(), await world.step()):
            (await world.peer(parent, "a")).end()
            await world.call(parent, "wait_peer", name="a")
            await world.client.prune(0)
            assert (await world.call(parent, "wait_peer", name="a"))["final_message"] == "Done."
            parent.end()
            await world.client.stop(parent.session)
            await world.no_peer_is_left()
        await world.client.prune(0)
        assert await world.fleet.rows(schema.peers) == []


async def test_peers_cost_no_query_until_one_works_and_then_one_for_each_poll(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:

        async def count_queries():
            await trio.sleep(2)
            queries = world.first.store.queries = []
            await trio.sleep(11)
            return sum(each.__module__.endswith((".peers", ".watching")) for _, each in queries)

        parent = await world.parent()
        assert await count_queries() == 0
        await world.peer(parent, "a")
        assert await count_queries() <= 3 * 12


async def test_a_stop_that_waits_for_a_peer_writes_its_end_once(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.peer(await world.parent(), "a")
        [peer] = await world.fleet.rows(schema.peers)
        world.away.hold("destroy")
        queries = world.first.store.queries = []
        with trio.move_on_after(3):
            await world.client.stop(peer.root_id)
        kinds = [kind for kind, each in queries if each.__module__.endswith(".joining")]
        assert kinds.count("write") == 1 < len(kinds)
