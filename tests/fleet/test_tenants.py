"""Whatever is asked, somebody else's id gets the answer that an unknown one gets."""

import json
from types import SimpleNamespace

import pytest

from compass_runner.link.calls import new_id
from compass_runner.protocol import api, bundle, frames
from compass_runner.protocol.figures import BUCKETS
from compass_runner.store.tokens import Identity, add_tenant

from ..server.support import wire_entry, world  # noqa: F401
from ..store.support import database, empty_database, store  # noqa: F401

# A capital word stands for an id: first the owner's, then an unknown one.
SESSION, CONTAINER = {"session_id": "SESSION"}, {"container_name": "CONTAINER"}
PLAN = {"plan_id": "PLAN"}
IN_EITHER = [SESSION | CONTAINER, SESSION | {"container_name": "mine"}]
HELLO = {"boot_id": "b2", "features": [], "containers": [], "sessions": []}
NO_WAITS = {"counts": [0] * BUCKETS, "microseconds": 0}

CLIENT_REQUESTS = {
    "provision": [{"container_name": "new", "runner_id": "RUNNER"}, CONTAINER],
    "start": [CONTAINER],
    "resume": [SESSION, SESSION | {"container_name": "mine"}],
    "prompt": [SESSION | {"text": "true"}],
    "cancel": [SESSION],
    "stop": [SESSION],
    "reload": [SESSION],
    "remove": [CONTAINER],
    "status": [SESSION, {}, {"before": "SESSION"}],
    "read_transcript": [SESSION, SESSION | {"turn_id": "TURN", "wait": True}],
    "wait_turn": [SESSION | {"turn_id": "TURN"}],
    "prune": [{"older_than_seconds": 0}],
    "push_config": [{"archive": bundle.pack({})}],
    "set_secret": [{"name": "SECRET", "value": "overwritten"}],
    "remove_secret": [{"name": "SECRET"}],
    "list_secrets": [{}],
    "submit_plan": [
        {"name": "p", "markdown": "- a\n  run: `true`", "origin": "ORIGIN"},
        PLAN | {"name": "p", "markdown": "- run: `true`", "continued": True},
    ],
    "list_plans": [PLAN, {}, {"before": "PLAN"}],
    "read_steps": [PLAN],
    "read_events": [PLAN],
    "cancel_plan": [PLAN],
    "kill_step": [PLAN | {"step": "a"}],
    "approve_step": [PLAN | {"step": "a"}],
    "reject_step": [PLAN | {"step": "a"}],
    "answer_step": [PLAN | {"step": "a", "text": "yes"}],
    "revise_step": [PLAN | {"step": "a", "text": "again"}],
    "redo_step": [PLAN | {"step": "a"}],
    "read_continuation": [PLAN, {"origins": ["ORIGIN"]}],
    "list_features": [{}],
    "new_sign_in_code": [{}],
    "read_artifacts": [PLAN | {"step": "a"}],
    "list_runners": [{}],
    "drain_runner": [{"runner_id": "RUNNER"}, {"runner_id": "RUNNER", "undo": True}],
}
RUNNER_CALLS = {
    "enroll": [
        HELLO | {"runner_id": "RUNNER"},
        HELLO | {"runner_id": "intruder", "sessions": [SESSION | CONTAINER | {"state": "READY"}]},
    ],
    "bind_lifetime": IN_EITHER,
    # With keys of its own: stored ones are known only to their writer, which may repeat them.
    "commit_transcript": [SESSION | {"entries": [wire_entry(n, life="b")]} for n in (1, 3)],
    "fetch_transcript": [each | {"after_seq": 0} for each in IN_EITHER],
    "fetch_secrets": IN_EITHER,
    "fetch_config": [{"have_version": 0}],
    "put_artifacts": [CONTAINER | {"upload_id": "u", "seq": 0, "data": ""}],
    "list_artifacts": [CONTAINER],
    "fetch_artifacts": [CONTAINER | {"archive_id": "a", "seq": 0}],
    "spawn_peer": [SESSION | {"key": "k", "name": "a", "prompt": "true"}],
    "message_peer": [SESSION | {"key": "k", "name": "a", "text": "true"}],
    "wait_peer": [SESSION | {"name": "a", "states": [], "milliseconds": 0}],
    "list_peers": [SESSION],
    "despawn_peer": [SESSION | {"peer_id": "SESSION"}],
    "fetch_patch": [SESSION | {"name": "a"}],
    "report_metrics": [{"unsent_entries": 1, "lock_waits": NO_WAITS, "slot_waits": NO_WAITS}],
}
# Their answers count versions, which go up with each call whoever's id it has.
COUNTING = ("push_config", "set_secret")


def test_the_tables_have_every_kind():
    assert CLIENT_REQUESTS.keys() == api.CLIENTS_SERVER.requests.keys()
    assert RUNNER_CALLS.keys() == frames.SERVER.requests.keys()


async def obey(runner):
    while True:
        frame = json.loads(await runner.transport.receive())
        if "provision" in frame:
            await runner.answer(frame, **frame["provision"])
        elif "request_id" in frame:
            await runner.answer(frame)


@pytest.fixture
async def owner(world):  # noqa: F811
    """The default tenant, with one of everything."""
    await world.store.write(add_tenant, "other")
    client, runner = world.client, await world.runner("their-runner", containers=["c", "their-box"])
    started = await world.begin(client.start, "their-box")
    start = await runner.expect("start")
    await runner.answer(start, session_id=start["start"]["session_id"])
    session = await started()
    end = {"turn_id": "their-turn", "stop_reason": "end_turn", "exit_code": 0}
    await runner.commit(session, wire_entry(1, "prompt", **end), wire_entry(2, "turn_end", **end))
    await client.set_secret("their_secret", "hush-hush")
    plan = await client.submit_plan("p", markdown="- a\n  run: `true`", origin="their-origin")
    ids = {"SESSION": session, "PLAN": plan.plan_id, "RUNNER": "their-runner"}
    ids |= {"CONTAINER": "their-box", "TURN": "their-turn"}
    ids |= {"SECRET": "their_secret", "ORIGIN": "their-origin"}

    async def has():
        return (
            [entry async for entry in client.transcript(session)],
            [each for each in await client.runners() if each.runner_id == "their-runner"],
            await client.secret_names(),
            await client.list_plans(),
        )

    return SimpleNamespace(ids=ids, runner=runner, has=has)


async def compare(owner, kind, bodies, ask):
    unknown = {word: f"unknown_{word.lower()}" for word in owner.ids}
    before = await owner.has()
    for body in bodies:
        answers = []
        for ids in owner.ids, unknown:
            text = json.dumps(body)
            named = [word for word in ids if f'"{word}"' in text]
            for word in named:
                text = text.replace(f'"{word}"', f'"{ids[word]}"')
            answer = json.dumps(await ask(json.loads(text)))
            for word in named:  # An answer may repeat what it was asked about, and no more.
                answer = answer.replace(ids[word], word)
            assert not [each for each in (*owner.ids.values(), "hush") if each in answer]
            assert "INTERNAL" not in answer
            assert f"{kind}." not in answer, "the table's body is malformed"
            answers.append("error" in answer if kind in COUNTING else answer)
        assert answers[0] == answers[1]
    assert await owner.has() == before
    assert await owner.runner.hears_nothing()


@pytest.mark.parametrize("kind", CLIENT_REQUESTS)
async def test_a_client_of_another_tenant(world, owner, kind, autojump_clock):  # noqa: F811
    world.nursery.start_soon(obey, await world.runner("r2", tenant="other", containers=["mine"]))
    client = world.link(Identity("other"))

    async def ask(body):
        extra = {"continued": True} if kind == "submit_plan" else {}
        await client.send({"request_id": new_id(), kind: body | extra})
        return await client.receive() | {"request_id": None}

    await compare(owner, kind, CLIENT_REQUESTS[kind], ask)


@pytest.mark.parametrize("tenant", ["default", "other"])
@pytest.mark.parametrize("kind", RUNNER_CALLS)
async def test_another_runner(world, owner, kind, tenant, autojump_clock):  # noqa: F811
    runner = await world.runner("intruder", tenant=tenant, containers=["mine"])

    async def ask(body):
        link = world.link(Identity(tenant, runner_id="intruder")) if kind == "enroll" else runner
        return await link.call(kind, **body)

    await compare(owner, kind, RUNNER_CALLS[kind], ask)
