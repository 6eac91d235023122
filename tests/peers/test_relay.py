"""`bounded-relay`: each call ends by its deadline, rides out a reconnect, and acts once."""

import pytest
import trio
from attrs import evolve

from compass_runner.peers import calls as peer_calls
from compass_runner.peers.calls import PeerCalls
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.peers import MessagePeer, SpawnPeer
from compass_runner.runner import runner as runner_module
from compass_runner.runner.host import Host

from ..fleet.support import LOST_AFTER, refusal, until
from .virtual import open_world


async def timed(call):
    began = trio.current_time()
    return await call, trio.current_time() - began


async def test_bounded_relay_an_agent_spawns_in_a_loop_while_provisions_hang(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch, max_provisions=2) as world:
        await world.client.provision("other", runner="away")
        bystander = await world.client.start("other")
        parent, gate = await world.parent(max_peers=3), world.away.hold("create")
        for number in range(10):
            said, seconds = await timed(world.spawn(parent, f"p{number}"))
            assert ("has not started in 45 s" if number < 3 else "limit of 3") in said
            assert seconds <= (60 if number < 3 else 0.3)
        assert (gate.parked, len(await world.phases())) == (2, 3)
        assert (await timed(world.client.status()))[1] == 0
        assert (await timed(world.client.stop(bystander)))[1] == 0
        assert (await timed(world.client.stop(parent.session)))[1] < 1
        await world.no_peer_is_left(seconds=5)


async def test_refused_spawns_reach_the_server_four_times_a_second(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.peer(parent := await world.parent(max_peers=1), "a")
        calls = [world.call_soon(lambda: world.spawn(parent, "b")) for _ in range(20)]
        await trio.sleep(0.9)
        assert sum(map(len, calls)) == 4


async def test_a_peer_that_is_slow_to_start_can_be_waited_for(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        world.away.hold("create").open(delay=100)
        assert "use wait_peer" in await world.spawn(parent, "a")
        assert "is starting" in await world.call(parent, "message_peer", name="a", text="Hi")
        found = await world.call(parent, "wait_peer", name="a", timeout_seconds=600)
        assert found["state"] == "starting"
        assert "after 45 s, which is the longest wait" in found["notes"][0]
        (await world.puppet.turn("Task a")).end()
        assert (await world.call(parent, "wait_peer", name="a"))["state"] == "idle"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("spawn_peer", {"name": "b", "prompt": "Task b"}),
        ("message_peer", {"name": "a", "text": "More"}),
        ("wait_peer", {"name": "a"}),
        ("list_peers", {}),
        ("despawn_peer", {"name": "a"}),
    ],
)
async def test_bounded_relay_a_call_with_no_link_fails_in_band(
    tmp_path, monkeypatch, autojump_clock, tool, arguments
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        await world.peer(parent, "a")
        world.home.unplug()
        with trio.fail_after(61):
            said, seconds = await timed(world.call(parent, tool, **arguments))
        assert said.startswith("no answer came in 60 s")
        assert seconds == pytest.approx(60)


@pytest.mark.parametrize("to_another_server", [False, True])
@pytest.mark.parametrize("kind", [SpawnPeer, MessagePeer])
async def test_bounded_relay_a_call_whose_reply_is_lost_acts_once(
    tmp_path, monkeypatch, autojump_clock, kind, to_another_server
):
    answer, seen = PeerCalls.answer, []

    async def lose_the_first_reply(self, lease, call):
        result = await answer(self, lease, call)
        if isinstance(call, kind):
            seen.append(call)
            if len(seen) == 1:
                world.home.unplug()
        return result

    monkeypatch.setattr(PeerCalls, "answer", lose_the_first_reply)
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()

        async def act():
            (await world.peer(parent, "a")).end()
            await world.call(parent, "wait_peer", name="a")
            return await world.call(parent, "message_peer", name="a", text="More")

        results = world.call_soon(act)
        await until(lambda: seen)
        await trio.sleep(LOST_AFTER / 2)
        await world.home.move(world.second if to_another_server else world.first)
        assert await until(lambda: results) == [{"name": "a", "state": "working"}]
        (await world.puppet.turn("More")).end()
        assert (await world.call(parent, "wait_peer", name="a"))["state"] == "idle"
        assert seen == [seen[0]] * 2
        assert [world.puppet.count(text) for text in ("Task a", "More")] == [1, 1]


async def test_a_spawn_that_is_sent_again_late_does_not_bring_its_peer_back(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent, relay = await world.parent(), world.home.runner._uplink.relay
        await relay(call := SpawnPeer(parent.session, "key", "a", "Task a", "puppet"))
        await world.call(parent, "despawn_peer", name="a")
        assert (await relay(call)).peer.state == "ended"
        assert await world.phases() == [("a", "removed")]


async def test_an_agent_that_repeats_a_spawn_gets_one_peer(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        assert await world.spawn(parent, "a") == await world.spawn(parent, "a")
        other = await world.call(parent, "spawn_peer", name="a", prompt="Else", agent="puppet")
        assert "already have a peer named a" in other
        assert await world.phases() == [("a", "started")]


async def test_messages_run_once_each_whether_the_peer_works_or_is_idle(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        await world.peer(parent, "a")
        for texts in (["One", "Two"], ["Three", "Four"]):
            calls = [
                world.call_soon(lambda t=text: world.call(parent, "message_peer", name="a", text=t))
                for text in texts
            ]
            await until(lambda calls=calls: all(calls))
            assert calls == [[{"name": "a", "state": "working"}]] * 2
            for _ in range(2 + (texts[0] == "One")):
                await until(lambda: not world.puppet.turns[-1].ended.is_set())
                world.puppet.turns[-1].end()
            await world.call(parent, "wait_peer", name="a")
        assert [world.puppet.count(text) for text in ("One", "Two", "Three", "Four")] == [1] * 4


async def test_two_ancestors_can_wake_one_peer_at_once(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        a = await world.peer(parent := await world.parent(peer_depth=2), "a")
        (await world.peer(a, "b")).end()
        await world.call(a, "wait_peer", name="b")
        calls = [
            world.call_soon(lambda: world.call(parent, "message_peer", name="a/b", text="More")),
            world.call_soon(lambda: world.call(a, "message_peer", name="b", text="More")),
        ]
        await until(lambda: all(calls), 5)
        for _ in calls:
            (await world.puppet.turn("More")).end()


async def test_a_patch_that_is_slow_does_not_hide_the_answer(tmp_path, monkeypatch, autojump_clock):
    async def hang(*_):
        await trio.sleep_forever()

    report = peer_calls._report
    monkeypatch.setattr(peer_calls, "_report", lambda *args: evolve(report(*args), in_git=True))
    monkeypatch.setattr(Host, "read_patch", hang)
    async with open_world(tmp_path, monkeypatch) as world:
        (await world.peer(parent := await world.parent(), "a")).end("Forty-two.")
        found = await world.call(parent, "wait_peer", name="a")
        assert (found["final_message"], found["patch"]) == ("Forty-two.", None)
        assert "took too long" in found["notes"][0]


async def test_a_parent_hears_that_its_peers_runner_has_restarted_or_gone(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        parent = await world.parent()
        await world.peer(parent, "a")
        await world.away.kill()
        await world.away.boot()
        assert "runner" in (await world.call(parent, "wait_peer", name="a"))["failure"]
        await world.call(parent, "message_peer", name="a", text="Again")
        await world.puppet.turn("Again")

        world.away.unplug()
        await world.away.kill()
        assert "was lost" in (await world.call(parent, "wait_peer", name="a"))["failure"]
        said, seconds = await timed(world.call(parent, "message_peer", name="a", text="Third"))
        assert ("despawn it" in said, seconds) == (True, 0)
        assert (await world.call(parent, "despawn_peer", name="a"))["state"] == "ended"


async def test_an_older_runner_or_server_is_not_left_to_ignore_the_request(
    tmp_path, monkeypatch, autojump_clock
):
    monkeypatch.setattr(runner_module, "FEATURES", runner_module.FEATURES[:-1])
    async with open_world(tmp_path, monkeypatch) as world:
        error = await refusal(world.parent())
        assert "lacks the `gateway` feature" in error.message
        assert await world.client.status() == []
        plan = await world.first.submit(markdown="- Lead\n", agent="lead", allow_questions=True)
        [why] = await until(lambda: world.first.told(plan, "step.waiting"))
        assert "`gateway` feature" in why

        monkeypatch.setattr("compass_runner.protocol.api.SERVER_FEATURES", ("plans-2",))
        for request in (world.parent, world.step):
            with pytest.raises(CompassError, match="too old for peers") as caught:
                await request()
            assert caught.value.code == Code.UNIMPLEMENTED
