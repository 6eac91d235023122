"""Any schedule gives each container the results of running its commands one by one."""

from collections import Counter

import pytest
import trio
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from compass_runner.link.errors import LinkError
from compass_runner.testing import open_rig, run_seeded
from compass_runner.testing.strategies import Command, Step, commands, play, schedules

from .looking import of_type, states, types

SESSIONS = ("a1", "a2", "b1", "b2")
BUILD_ENDS = {("create", "abort"), ("commit", "end"), ("commit", "abort")}


class OneByOne:
    """The specification, for one container."""

    exists = False
    session = None  # Its id, whether it is live or `ERRORED`.
    live = False

    def allowed(self, kind, body):
        """The codes that this command may get."""
        mine = self.session is not None and self.session == body.get("session_id")
        match kind:
            case "provision":
                return {"OK"}
            case "start" if not self.exists:
                return {"NOT_FOUND"}
            case "start":
                return {"ALREADY_RUNNING" if self.live else "OK"}
            case "prompt" if mine:
                return {"OK" if self.live else "FAILED_PRECONDITION"}
            case "reload" if mine:
                return {"OK"}
            case "prompt" | "reload":
                return {"NOT_FOUND"}
            case "cancel" | "status":  # They take no lock, so they see a moment of their own.
                return {"OK", "NOT_FOUND"}
        return {"OK"}

    def apply(self, kind, body, code):
        if kind == "provision" and code == "OK":
            self.exists = True
        elif kind == "start" and code == "OK":
            self.session, self.live = body["resume_session_id"], True
        elif kind == "reload" and code != "NOT_FOUND":
            self.live = code == "OK"
        elif kind == "remove" or (kind == "stop" and self.session == body["session_id"]):
            self.session, self.live = None, False
            self.exists = self.exists and kind != "remove"


def container_of(body):
    return body.get("container_name") or body["session_id"][0]


def check_results(firsts):
    models = {name: OneByOne() for name in "ab"}
    for at, (command, code) in enumerate(firsts):
        name = container_of(command.body)
        allowed = models[name].allowed(command.kind, command.body)
        later = {each.kind for each, _ in firsts[at + 1 :] if container_of(each.body) == name}
        # The two ways in which a later command may cut an earlier one's wait short.
        if "OK" in allowed and command.kind in ("start", "reload") and later & {"stop", "remove"}:
            allowed.add("ABORTED")
        if command.kind == "provision" and "remove" in later:
            allowed.add("ABORTED")
        assert code in allowed, (at, command)
        models[name].apply(command.kind, command.body, code)
    return {m.session: "READY" if m.live else "ERRORED" for m in models.values() if m.session}


def check_provision_cap(events):
    """With a cap of one, no container is created while another is being built."""
    building = None
    for event in events:
        step = (event.operation, event.phase)
        if step == ("create", "begin"):
            assert building is None
            building = event.name
        elif event.name == building and step in BUILD_ENDS:
            building = None


def check_one_transition(events):
    busy = set()
    for event in events:
        if event.operation in ("create", "commit", "put", "destroy"):
            assert (event.name in busy) == (event.phase != "begin"), event
            busy ^= {event.name}


def check_transcripts(rig, firsts):
    """Each accepted prompt is one turn, run at most once, and lifetimes do not overlap."""
    accepted = Counter(
        reply.request_id for each, code, reply in firsts if (each.kind, code) == ("prompt", "OK")
    )
    for kind in ("prompt", "turn_end"):
        entries = [entry for each in SESSIONS for entry in of_type(rig, each, kind)]
        assert Counter(entry["turn_id"] for entry in entries) == accepted
    assert rig.count("spawn") <= len(accepted)
    for each in SESSIONS:
        edges = [kind for kind in types(rig, each) if kind.startswith("lifetime_")]
        assert set(edges[::2]) <= {"lifetime_start"}
        assert set(edges[1::2]) <= {"lifetime_end"}


def check_the_end_of_each_link(rig):
    """No link here closes cleanly, so each must raise; and no command may outlive it."""
    reconnect = rig.reconnect

    async def check_then_reconnect():
        await rig.cut()
        assert isinstance(await rig.link_ended(), LinkError)
        left = rig.statistics()
        assert left.commands_running == left.locks_in_use == 0
        assert left.provisions_running == left.provisions_waiting == 0
        await reconnect()

    rig.reconnect = check_then_reconnect


async def play_and_check(rig, schedule):
    """Checks the invariants, and gives each command's first code and reply, in arrival order."""
    check_the_end_of_each_link(rig)
    answers = {}
    for command, reply in await play(rig, schedule):
        code = await reply.code()
        _, first_code, first = answers.setdefault(reply.request_id, (command, code, reply))
        if command.kind != "status" and first_code != "UNAVAILABLE":
            assert first.frame == reply.frame
        elif code == "OK":
            answers[reply.request_id] = (command, code, reply)
    for _ in range(2):  # A broken send may still be lying in wait.
        await rig.reconnect()
        await trio.sleep(600)
    check_provision_cap(rig.events)
    check_one_transition(rig.events)
    check_transcripts(rig, answers.values())
    return list(answers.values())


def warmed_up(schedule, count):
    """From nothing, most drawn commands would only get `NOT_FOUND`."""
    opening = [Command("provision", {"container_name": name}) for name in "ab"]
    opening += [
        Command("start", {"container_name": name, "resume_session_id": f"{name}1"}) for name in "ab"
    ]
    steps = [Step("send", (each,)) for each in opening[:count]]
    return evolve(schedule, steps=(*steps, *schedule.steps))


@given(st.builds(warmed_up, schedules(), st.sampled_from([4, 2, 0])))
@settings(max_examples=100)
def test_any_schedule_keeps_the_invariants(schedule):
    async def scenario():
        async with open_rig(max_provisions=1) as rig:
            firsts = await play_and_check(rig, schedule)
            expected = check_results([(command, code) for command, code, _ in firsts])
            assert await states(rig) == expected

    run_seeded(scenario, schedule.seed)


MOVES = st.builds(
    lambda name, session: Command("start", {"container_name": name, "resume_session_id": session}),
    st.sampled_from(["a", "b", "missing"]),
    st.sampled_from(["a1", "b1"]),
)


@pytest.mark.slow
@given(schedules(commands() | MOVES))
@settings(max_examples=50)
def test_sessions_that_move_between_containers_keep_the_invariants(schedule):
    async def scenario():
        async with open_rig(max_provisions=1) as rig:
            for name in "ab":
                await rig.session(name, f"{name}1")
            await rig.settle()
            await rig.restart()  # `ERRORED` sessions may be resumed anywhere.
            await play_and_check(rig, schedule)

    run_seeded(scenario, schedule.seed)
