"""Requests that a client sends without waiting have the effect that they would have one by one."""

from functools import partial

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from compass_runner.protocol.api import NewContainer, Resume
from compass_runner.protocol.commands import Cancel, Prompt, Reload, Remove, Stop
from compass_runner.protocol.errors import CompassError
from compass_runner.store import placement
from compass_runner.testing import run_seeded

from .cluster import PAUSES, RUNNERS, SEEDS, no_errors_logged, open_cluster, pause_for, uneven

CONTAINER = st.sampled_from("ac")
REQUESTS = st.one_of(
    st.tuples(st.sampled_from(["prompt", "prompt", "cancel", "stop", "reload"]), st.none()),
    st.tuples(st.just("resume"), st.none() | CONTAINER),
    st.tuples(st.sampled_from(["provision", "remove", "force"]), CONTAINER),
)
FAULTS = st.one_of(
    st.none(),
    st.tuples(st.just("cut"), st.sampled_from(["client", *RUNNERS]), st.sampled_from([0, 2])),
    st.tuples(st.just("lose_clients_reply"), st.sampled_from(["prompt", "stop", "remove"])),
    st.tuples(st.just("lose_reply"), st.sampled_from(["start", "prompt", "provision"])),
)
HISTORY = {
    "steps": st.lists(st.tuples(FAULTS, REQUESTS, st.just(0) | PAUSES), min_size=3, max_size=10),
    "slowest": st.sampled_from([0, 0.02, 0.6]),
    "seed": SEEDS,
}


def build(kind, container, session, number):
    return {
        "prompt": Prompt(session, f"echo {number}"),
        "cancel": Cancel(session),
        "stop": Stop(session),
        "reload": Reload(session),
        "resume": Resume(session, container),
        "provision": NewContainer(container),
        "remove": Remove(container),
        "force": Remove(container, force=True),
    }[kind]


class Model:
    """One session, and what each request does to it if they run one at a time."""

    def __init__(self):
        self.live, self.home, self.containers = True, "a", {"a", "c"}

    def apply(self, request):
        """Return the code of the refusal, if there is one."""
        match request:
            case Resume() if self.live:
                return "ALREADY_RUNNING"
            case Resume() | Prompt() | Reload():
                self.live, self.home = True, getattr(request, "container_name", None) or self.home
                self.containers.add(self.home)
            case Stop():
                self.live = False
            case NewContainer(name):
                self.containers.add(name)
            case Remove(name):
                self.containers.discard(name)
                self.live = self.live and self.home != name
        return None


async def check_pipeline(empty_database, steps, slowest, seed):
    async with open_cluster(empty_database, uneven(seed, slowest)) as cluster:
        client, sent = cluster.client, []
        session = await client.start("a")
        for number, (fault, request, pause) in enumerate(steps):
            if fault:
                getattr(cluster, fault[0])(*fault[1:])
            sent.append(client._calls.submit(build(*request, session, number)))
            await pause_for(pause)
        codes = []
        with trio.fail_after(120):
            for pending in sent:
                try:
                    await pending.result()
                    codes.append(None)
                except CompassError as error:
                    codes.append(error.code)
        cluster.disarm()
        await trio.sleep(3)
        await cluster.uploaded()

        requests = [pending.body for pending in sent]
        accepted = [each for each, code in zip(requests, codes, strict=True) if code is None]
        stored = [e.data async for e in client.transcript(session)]
        assert [each["text"] for each in stored if each["type"] == "prompt"] == [
            each.text for each in accepted if isinstance(each, Prompt)
        ]
        exist = set()
        for name in "ac":
            row = await cluster.store.read(placement.find_container, "default", name)
            on = [r for r, bench in cluster.harnesses.items() if name in bench.engine.containers]
            assert on == ([row.runner_id] if row else [])
            exist |= {name} if row else set()
        model, live = Model(), bool(+cluster.witness.live)
        expected = [model.apply(each) for each in requests]
        if "ABORTED" not in codes:
            assert (codes, live, exist) == (expected, model.live, model.containers)
        else:  # An aborted request may have done part of its work, but none after what aborted it.
            assert set(codes) <= {None, "ABORTED", "ALREADY_RUNNING"}
            last = [each for each in requests if not isinstance(each, Cancel)][-1]
            assert not (isinstance(last, Stop) and live)
            assert not (isinstance(last, Remove) and last.container_name in exist)
        assert not cluster.witness.doubled


@given(**HISTORY)
@settings(max_examples=5)
def test_arrival_order_holds_in_any_pipeline(empty_database, steps, slowest, seed):
    with no_errors_logged():
        run_seeded(partial(check_pipeline, empty_database, steps, slowest, seed), seed)


@pytest.mark.slow
@pytest.mark.timeout(300)
@given(**HISTORY)
@settings(max_examples=80)
def test_arrival_order_holds_in_many_more_pipelines(empty_database, steps, slowest, seed):
    with no_errors_logged():
        run_seeded(partial(check_pipeline, empty_database, steps, slowest, seed), seed)
