"""Short ways to read a rig."""

from contextlib import contextmanager

import trio


@contextmanager
def at_once():
    """No timeout may be what lets the block finish."""
    began = trio.current_time()
    yield
    assert trio.current_time() == began


def types(rig, session_id):
    transcript = rig.transcript(session_id)
    assert list(transcript) == list(range(1, len(transcript) + 1))
    return [entry["type"] for entry in transcript.values()]


def of_type(rig, session_id, kind):
    return [entry for entry in rig.transcript(session_id).values() if entry["type"] == kind]


def output(rig, session_id):
    return "".join(entry["text"] for entry in of_type(rig, session_id, "output"))


def stop_reasons(rig, session_id):
    return [entry["stop_reason"] for entry in of_type(rig, session_id, "turn_end")]


async def states(rig):
    return {each["session_id"]: each["state"] for each in (await rig.send("status"))["statuses"]}


async def codes(*replies):
    return [await reply.code() for reply in replies]


def resume(rig, container, session_id, **more):
    return rig.send("start", container_name=container, resume_session_id=session_id, **more)


async def turn(rig, session_id, text, **more):
    """Run a quick turn, and return what it printed."""
    before = output(rig, session_id)
    await rig.send("prompt", session_id=session_id, text=text, **more)
    await rig.settle()
    return output(rig, session_id).removeprefix(before)
