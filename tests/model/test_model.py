"""Any overlapping requests and faults keep `gapless`, `one-lifetime` and `execute-once`."""

import json
import re
from collections import Counter
from contextlib import suppress

import pytest
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st

from compass_runner.protocol.errors import CompassError
from compass_runner.testing import run_seeded

from ..store.support import inline, row, stored
from .cluster import PAUSES, RUNNERS, SEEDS, WRITES, open_cluster, pause_for, uneven

SESSION = st.sampled_from([0, 0, 0, 1, 2])
CONTAINER = st.sampled_from("abcd")
OUTAGE = st.sampled_from([0, 0.1, 2])
ANSWERED = ["enroll", "fetch_transcript", "start", "prompt", "reload", "stop", "remove"]


def step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


REQUESTS = st.one_of(
    step("prompt", SESSION, st.sampled_from([0, 1]), st.booleans()),
    step("reload", SESSION),
    step("stop", SESSION),
    step("resume", SESSION, st.none() | CONTAINER),
    step("move", SESSION, CONTAINER),
    step("start", CONTAINER),
    step("remove", CONTAINER),
)
FAULTS = st.one_of(
    step("cut", st.sampled_from(RUNNERS), OUTAGE),
    step("lose_reply", st.sampled_from([*WRITES.values()]), OUTAGE),
    step("lose_reply", st.sampled_from(ANSWERED), OUTAGE),
    step("lose_clients_reply", st.sampled_from(["prompt", "resume", "reload", "stop", "remove"])),
    step("restart", st.sampled_from(RUNNERS)),
    step("land_late", st.sampled_from([*WRITES.values()]), st.sampled_from([0.05, 0.5, 2])),
)
STEPS = st.lists(st.tuples(st.none() | FAULTS, REQUESTS, PAUSES), min_size=4, max_size=14)

LETTERS = {
    "lifetime_start": "(",
    "lifetime_end": ")",
    "prompt": "p",
    "output": "o",
    "turn_end": "e",
}


class User:
    """Makes requests, and remembers what the server promised."""

    def __init__(self, client):
        self.client = client
        self.sessions = []
        self.prompts = 0
        self.accepted = {}

    async def attempt(self, name, *arguments):
        with suppress(CompassError):
            await getattr(self, name)(*arguments)

    def session(self, index):
        return self.sessions[index % len(self.sessions)]

    async def start(self, container):
        self.sessions.append(await self.client.start(container))

    async def prompt(self, index, seconds, checkpoint):
        self.prompts += 1
        session, text = self.session(index), f"echo {self.prompts}; sleep {seconds}; echo done"
        turn = await self.client.prompt(session, text, checkpoint=checkpoint)
        self.accepted[session, turn] = text
        return turn

    async def resume(self, index, container):
        await self.client.resume(self.session(index), container=container)

    async def move(self, index, container):
        await self.stop(index)
        await self.resume(index, container)

    async def reload(self, index):
        await self.client.reload(self.session(index))

    async def stop(self, index):
        await self.client.stop(self.session(index))

    async def remove(self, container):
        await self.client.remove(container)


async def play(cluster, user, steps):
    with trio.move_on_after(300) as patience:
        async with trio.open_nursery() as nursery:
            for fault, request, pause in steps:
                if fault and fault[0] == "restart":
                    await cluster.restart(fault[1])
                elif fault:
                    getattr(cluster, fault[0])(*fault[1:])
                nursery.start_soon(user.attempt, *request)
                await pause_for(pause)
    assert not patience.cancelled_caught, "a request was never answered"
    await trio.sleep(2.5)  # Longer than any turn, outage or late write.
    cluster.disarm()
    await cluster.uploaded()


async def wind_down(cluster, user):
    """Every session stops when asked to, and can still be woken for a turn."""
    for session in user.sessions:
        await cluster.client.stop(session)
    for index, session in enumerate(user.sessions):
        turn = await user.prompt(index, 0, False)
        assert (await cluster.client.wait(session, turn)).exit_code == 0
        await cluster.client.stop(session)
    await cluster.uploaded()


async def check_transcript(cluster, user, session):
    found, state = await stored(cluster.store, session), await row(cluster.store, session)
    assert [each.entry_seq for each in found] == list(range(1, state.last_seq + 1))
    assert not state.held, "a stopped session is still held"
    entries = [json.loads(each.entry_json) for each in found]
    shape = "".join(LETTERS.get(each["type"], f"<{each['type']}>") for each in entries)
    assert re.fullmatch(r"(\([poe]*\))+", shape), f"a lifetime is not whole: {shape}"
    prompts = [each for each in entries if each["type"] == "prompt"]
    assert len({each["text"] for each in prompts}) == len(prompts), "a prompt made two turns"
    texts = {each["turn_id"]: each["text"] for each in prompts}
    ends = [each for each in entries if each["type"] == "turn_end"]
    assert Counter(each["turn_id"] for each in ends) == Counter(texts.keys())
    promised = {turn: text for (owner, turn), text in user.accepted.items() if owner == session}
    assert promised.items() <= texts.items(), "an accepted turn is missing"
    for end in ends:
        turn = end["turn_id"]
        assert (await cluster.client.wait(session, turn)).stop_reason == end["stop_reason"]
        if end["stop_reason"] == "end_turn":
            said = [e["text"] for e in entries if e["type"] == "output" and e["turn_id"] == turn]
            assert "".join(said).split() == [re.findall(r"\d+", texts[turn])[0], "done"]


def run_model(database, steps, seed, run_blocking=inline):
    async def scenario():
        async with open_cluster(database, run_blocking) as cluster:
            user = User(cluster.client)
            await user.start("a")
            await play(cluster, user, steps)
            assert not cluster.witness.doubled, "a session had two live lifetimes"
            await wind_down(cluster, user)
            assert set(cluster.witness.runs.values()) == {1}, "a prompt ran twice"
            assert not +cluster.witness.live, "an agent outlived its stop"
            for session in user.sessions:
                await check_transcript(cluster, user, session)
            for harness in cluster.harnesses.values():
                assert not harness.leaks()
                assert not [path for path in harness.spool.rglob("*") if path.is_file()]
            return cluster.seen

    return run_seeded(scenario, seed)


@given(steps=STEPS, seed=SEEDS)
@example(steps=[(("land_late", "bind_lifetime", 0.5), ("reload", 0), 0.3)], seed=0)
@example(steps=[(("lose_reply", "commit_transcript", 0), ("reload", 0), 0.3)], seed=0)
@example(steps=[(("land_late", "commit_transcript", 2), ("move", 0, "c"), 0.3)], seed=0)
@settings(max_examples=22)
def test_any_history_keeps_the_transcript_invariants(empty_database, steps, seed):
    run_model(empty_database, steps, seed)


@pytest.mark.slow
@pytest.mark.timeout(300)
@given(steps=STEPS, seed=SEEDS)
@settings(max_examples=60)
def test_many_more_histories_keep_them(empty_database, steps, seed):
    run_model(empty_database, steps, seed, uneven(seed, 0.05) if seed % 2 else inline)
