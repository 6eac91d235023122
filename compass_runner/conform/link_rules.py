"""Rules for the connection and its frames. A rule's docstring is its line in the report."""

from .probe import PREFIX, RUNNER_ID, Probe, RuleViolation, command, fresh, require
from .shapes import ENROLL, mismatch


async def handshake(probe: Probe) -> None:
    """Dials URL/v1/runner with the subprotocol and the bearer token."""
    request, path = probe.server.request, f"{PREFIX}/v1/runner"
    assert request is not None
    require(request.path == path, f"it dialled {request.path}, not {path}")
    require(request.token == probe.token, "Authorization should be `Bearer $COMPASS_TOKEN`")


async def enroll(probe: Probe) -> None:
    """Enrolls under its id, with nothing to report."""
    body = probe.server.enroll["enroll"]
    if problem := mismatch(body, ENROLL, "enroll"):
        raise RuleViolation(problem)
    require(body["runner_id"] == RUNNER_ID, "runner_id should be $COMPASS_RUNNER_ID")
    require(body["containers"] == body["sessions"] == [], "a new state folder should hold nothing")


async def batch(probe: Probe) -> None:
    """Accepts an array of frames, and goes on past a bad one."""
    first, last = command("status"), command("status")
    await probe.send_as([first.frame, {"status": {}}, last.frame], first, last)
    await probe.result(first)
    await probe.result(last)


async def unknown(probe: Probe) -> None:
    """An unknown command is UNIMPLEMENTED; unknown keys and reply ids are ignored."""
    await probe.refused("UNIMPLEMENTED", "levitate")
    await probe.server.send({"call_id": fresh("never-made"), "commit_transcript": {}})
    sent = command("status", colour="blue")
    await probe.send_as({**sent.frame, "trace": "abc"}, sent)
    await probe.result(sent)


async def malformed(probe: Probe) -> None:
    """A bad field is INVALID_ARGUMENT, by name; a frame with no id harms nothing."""
    for body in ({}, {"container_name": 7}, {"container_name": "two words"}):
        message = await probe.refused("INVALID_ARGUMENT", "provision", **body)
        require("container_name" in message, "the error should name the field container_name")
    both = command("status")
    await probe.send_as({**both.frame, "stop": {"session_id": fresh("s")}}, both)
    await probe.refusal(both, "INVALID_ARGUMENT")
    link = probe.server.links
    for junk in ("{not json", "7", "{}", '{"request_id": 7, "status": {}}'):
        await probe.server.send(junk)
    await probe.do("status")
    require(probe.server.links == link, "the link should outlive a frame with no usable id")


async def reconnect(probe: Probe) -> None:
    """Redials with the same boot_id, lists what it has, and keeps its turns running."""
    before = probe.server.enroll["enroll"]
    session = await probe.session(container := await probe.container())
    turn, gate = await probe.held_turn(session)
    await probe.reconnect()
    after = probe.server.enroll["enroll"]
    if problem := mismatch(after, ENROLL, "enroll"):
        raise RuleViolation(problem, "enroll")
    same = isinstance(before, dict) and after["boot_id"] == before.get("boot_id")
    require(same, "boot_id should last as long as the process", "enroll")
    require(container in after["containers"], f"enroll should list {container}", "enroll")
    listed = [row["session_id"] for row in after["sessions"]]
    require(session in listed, f"enroll should list {session}", "enroll")
    await probe.gates.release(gate)
    await probe.ended(session, turn, stop_reason="end_turn", exit_code=0)


RULES = {
    "handshake": handshake,
    "enroll": enroll,
    "batch": batch,
    "unknown-frames": unknown,
    "malformed-frames": malformed,
    "reconnect": reconnect,
}
