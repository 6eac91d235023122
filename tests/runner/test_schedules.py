"""Any schedule gives each container the results of running its commands one by one."""

from collections import Counter

import trio
from hypothesis import given, settings

from compass_runner.testing import open_rig, run_seeded
from compass_runner.testing.strategies import play, schedules

from .looking import of_type, states, types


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


def check_one_provision_at_a_time(events):
    building = None
    for event in events:
        if (event.operation, event.phase) == ("create", "begin"):
            assert building is None
            building = event.name
        elif event.name == building and event.phase != "begin":
            if event.operation == "commit" or (event.operation, event.phase) == ("create", "abort"):
                building = None


@given(schedules())
@settings(max_examples=150)
def test_any_schedule_keeps_the_invariants(schedule):
    async def scenario():
        async with open_rig(max_provisions=1) as rig:
            answers = {}
            for command, reply in await play(rig, schedule):
                code = await reply.code()
                _, _, frame = answers.setdefault(reply.request_id, (command, code, reply.frame))
                assert command.kind == "status" or frame == reply.frame
            for _ in range(2):  # A broken send may still be lying in wait.
                await rig.reconnect()
                await trio.sleep(600)
            expected = check_results([(command, code) for command, code, _ in answers.values()])
            assert await states(rig) == expected
            check_one_provision_at_a_time(rig.events)

            accepted = Counter(
                request_id
                for request_id, (command, code, _) in answers.items()
                if (command.kind, code) == ("prompt", "OK")
            )
            sessions = ("a1", "a2", "b1", "b2")
            for kind in ("prompt", "turn_end"):
                entries = [entry for each in sessions for entry in of_type(rig, each, kind)]
                assert Counter(entry["turn_id"] for entry in entries) == accepted
            assert rig.count("spawn") <= len(accepted)
            for each in sessions:
                edges = [kind for kind in types(rig, each) if kind.startswith("lifetime_")]
                assert set(edges[::2]) <= {"lifetime_start"}
                assert set(edges[1::2]) <= {"lifetime_end"}

    run_seeded(scenario, schedule.seed)
