import json

import pytest
import trio

from compass_runner.protocol.errors import Code, CompassError
from compass_runner.store import placement
from compass_runner.store.placement import Lease
from compass_runner.store.tokens import Identity

from ..store.support import begin, row
from .support import wire_entry

HELLO = {"runner_id": "r1", "boot_id": "b", "features": [], "containers": [], "sessions": []}


async def no_store(*_):
    raise CompassError(Code.UNAVAILABLE, "the server has no store")


async def test_a_token_enrolls_only_its_own_runner_id(world, autojump_clock):
    reply = await world.link(Identity(runner_id="r2")).call("enroll", **HELLO)
    assert reply["error"]["code"] == "PERMISSION_DENIED"


async def test_calls_are_refused_before_enroll(world, autojump_clock):
    reply = await world.link(Identity(runner_id="r1")).call("fetch_config", have_version=0)
    assert reply["error"]["code"] == "FAILED_PRECONDITION"


async def test_a_link_enrolls_only_once(world, autojump_clock):
    reply = await (await world.runner()).call("enroll", **HELLO)
    assert reply["error"]["code"] == "FAILED_PRECONDITION"


async def test_an_enroll_that_the_store_failed_can_be_tried_again(
    world, autojump_clock, monkeypatch
):
    runner = world.link(Identity(runner_id="r1"))
    with monkeypatch.context() as patch:
        patch.setattr(world.store, "write", no_store)
        assert (await runner.call("enroll", **HELLO))["error"]["code"] == "UNAVAILABLE"
    assert "enroll" in await runner.call("enroll", **HELLO)


async def test_fail_closed_every_refusal_is_the_same_bytes(world, autojump_clock):
    runner = await world.runner()
    await world.runner("r2", containers=["foreign"])
    await begin(world.store, Lease("r1", "default", 1), "mine")
    await begin(world.store, Lease("r2", "default", 1), "held-elsewhere", "foreign")
    await begin(world.store, Lease("r1", "default", 1), "other-account", "theirs", "bob")
    await begin(world.store, Lease("r3", "tenant-b", 1), "other-tenant")
    not_its_own = ["unknown", "held-elsewhere", "other-tenant"]
    pairs = [("foreign", "mine"), ("unknown", "mine"), ("c", "other-account")]
    calls = [
        {"commit_transcript": {"session_id": s, "entries": [wire_entry(1)]}} for s in not_its_own
    ]
    for container, session in pairs + [("c", each) for each in not_its_own]:
        body = {"container_name": container, "session_id": session, "after_seq": 0}
        calls += [{kind: body} for kind in ("bind_lifetime", "fetch_transcript", "fetch_secrets")]
    replies = set()
    for call in calls:
        await runner.send({"call_id": "1", **call})
        replies.add(await runner.transport.receive())
    (reply,) = replies
    assert json.loads(reply)["error"]["code"] == "PERMISSION_DENIED"


async def test_a_second_tenants_session_binds(world, autojump_clock):
    runner = await world.runner("rb", tenant="b")
    await begin(world.store, Lease("rb", "b", 1))
    await runner.commit("s", wire_entry(1, "lifetime_end"))
    reply = await runner.call("bind_lifetime", container_name="c", session_id="s")
    assert reply["bind_lifetime"] == {}
    assert (await row(world.store, tenant="b")).base == 1
    assert await world.client.status() == []


@pytest.mark.parametrize("kind", ["bind_lifetime", "commit_transcript", "fetch_transcript"])
async def test_calls_are_unavailable_with_no_store(world, autojump_clock, monkeypatch, kind):
    runner = await world.runner()
    for method in ("read", "write"):
        monkeypatch.setattr(world.store, method, no_store)
    reply = await runner.call(kind, container_name="c", session_id="s", entries=[], after_seq=0)
    assert reply["error"]["code"] == "UNAVAILABLE"


async def test_history_is_fetched_only_where_the_session_is_placed(world, autojump_clock):
    runner = await world.runner(containers=["c", "d"])
    where = {"container_name": "d", "session_id": await world.session(runner, stopped=True)}
    assert "error" in await runner.call("fetch_transcript", **where, after_seq=0)
    await runner.call("bind_lifetime", **where)
    assert "error" not in await runner.call("fetch_transcript", **where, after_seq=0)
    assert (await world.store.read(placement.find_session, "default", where["session_id"])).held


async def test_history_comes_in_pages_from_the_start_or_the_checkpoint(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    await runner.commit(session, *(wire_entry(n, checkpoint=n == 3) for n in range(1, 5)))

    async def fetch(**how):
        reply = await runner.call("fetch_transcript", container_name="c", session_id=session, **how)
        page = reply["fetch_transcript"]
        return [each["entry_seq"] for each in page["entries"]], page["more"]

    assert await fetch(after_seq=0) == ([1, 2], True)
    assert await fetch(after_seq=2) == ([3, 4], False)
    assert await fetch(after_seq=4) == ([], False)
    assert await fetch(after_seq=0, from_checkpoint=True) == ([3, 4], False)


async def test_commits_sent_together_are_stored_in_their_order(world, autojump_clock):
    runner = await world.runner()
    session = await world.session(runner)
    bodies = [{"session_id": session, "entries": [wire_entry(n)]} for n in range(1, 21)]
    await runner.send([{"call_id": str(n), "commit_transcript": b} for n, b in enumerate(bodies)])
    assert [(await runner.receive()).get("error") for _ in bodies] == [None] * 20


async def test_a_new_secret_is_signalled_and_can_be_fetched(world, autojump_clock):
    runner = await world.runner(features=["secrets"])
    session = await world.session(runner)
    await world.client.set_secret("KEY", "hunter2")
    assert await runner.receive() == {"secrets_version": {"session_id": session, "version": 1}}
    reply = await runner.call("fetch_secrets", container_name="c", session_id=session)
    assert reply["fetch_secrets"] == {"version": 1, "secrets": {"KEY": "hunter2"}}


async def test_a_secret_set_during_an_outage_is_signalled_after_enroll(world, autojump_clock):
    old = await world.runner(features=["secrets"])
    session = await world.session(old)
    old.transport.cut()
    await world.client.set_secret("KEY", "hunter2")
    live = [{"session_id": session, "container_name": "c", "state": "READY"}]
    new = await world.runner(features=["secrets"], sessions=live)
    assert (await new.expect("secrets_version"))["secrets_version"]["version"] == 1


async def test_config_is_signalled_once_and_only_to_those_it_concerns(
    world, autojump_clock, tmp_path
):
    runner = await world.runner(features=["config"])
    others = [await world.runner("r2"), await world.runner("r3", tenant="b", features=["config"])]
    (tmp_path / "config").mkdir()
    (tmp_path / "config/a").write_text("a")
    with pytest.MonkeyPatch.context() as patch:  # The folder is read in a thread.
        patch.setattr(trio.to_thread, "run_sync", world.store.run_blocking)
        assert [await world.client.push_config(tmp_path / "config") for _ in "12"] == [1, 1]
    assert await runner.receive() == {"config_version": {"version": 1}}
    assert [await each.hears_nothing() for each in (runner, *others)] == [True] * 3
    assert (await runner.call("fetch_config", have_version=0))["fetch_config"]["archive"]
    assert not (await runner.call("fetch_config", have_version=1))["fetch_config"].get("archive")
