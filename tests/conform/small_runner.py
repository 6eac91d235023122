"""A runner that shares nothing with ours. `python small_runner.py [FLAW]` gives it one flaw.

It keeps everything in memory, and is only as sturdy as `conform` needs.
"""

import asyncio
import itertools
import json
import os
import re
import shutil
import signal
import sys
import uuid
from collections import defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

FLAW = sys.argv[1] if sys.argv[1:] else None
ENV = os.environ
ROOT = Path(ENV["COMPASS_STATE_DIR"])
NEEDS = {
    **dict.fromkeys(["provision", "start", "remove"], "container_name"),
    **dict.fromkeys(["prompt", "cancel", "stop", "reload"], "session_id"),
    "status": None,
}

containers, sessions, homes, ledger, calls, tasks = set(), {}, {}, {}, {}, set()
locks, spools = defaultdict(asyncio.Lock), defaultdict(asyncio.Queue)
slots = asyncio.Semaphore(99 if FLAW == "no-cap" else int(ENV["COMPASS_MAX_PROVISIONS"]))
one_at_a_time = asyncio.Lock() if FLAW == "serial" else nullcontext()
online, link = asyncio.Event(), None


class Refusal(Exception):
    """A code and a message."""


def spawn(coroutine):
    tasks.add(task := asyncio.create_task(coroutine))
    task.add_done_callback(tasks.discard)
    return task


async def send(frame):
    with suppress(ConnectionClosed):
        await link.send(json.dumps([frame] if FLAW == "arrays" else frame))


async def call(kind, **body):
    """The reply's body, or None for an error or a lost link."""
    await online.wait()
    calls[call_id := uuid.uuid4().hex] = reply = asyncio.Future()
    await send({"call_id": call_id, kind: body})
    return (await reply).get(kind)


async def upload(session_id):
    spool = spools[session_id]
    while entry := await spool.get():
        while await call("commit_transcript", session_id=session_id, entries=[entry]) is None:
            if FLAW == "no-retry":
                break
            if FLAW == "new-keys":
                entry["idempotency_key"] += "+"
        spool.task_done()


class Lifetime:
    def __init__(self, session_id, container):
        if session_id not in spools:
            spawn(upload(session_id))
        self.spool, self.container = spools[session_id], container
        self.numbers, self.turns = itertools.count(1), {}
        self.floor = asyncio.Lock()

    def record(self, **entry):
        numbered = {"entry_seq": next(self.numbers), "idempotency_key": uuid.uuid4().hex}
        self.spool.put_nowait({**numbered, "entry_json": json.dumps(entry), "checkpoint": False})

    def prompt(self, turn_id, text):
        self.record(type="prompt", turn_id=turn_id, text=text)
        cancelled = asyncio.Event()
        self.turns[task := spawn(self.turn(turn_id, text, cancelled))] = cancelled
        task.add_done_callback(self.turns.pop)

    async def turn(self, turn_id, text, cancelled):
        async with self.floor:
            end = {"stop_reason": "cancelled", "exit_code": None}
            if not cancelled.is_set():
                pipes = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
                process = await asyncio.create_subprocess_shell(
                    text, cwd=ROOT / self.container, start_new_session=True, **pipes
                )
                output, cut = spawn(process.communicate()), spawn(cancelled.wait())
                await asyncio.wait([output, cut], return_when=asyncio.FIRST_COMPLETED)
                if cut.cancel():
                    for stream, data in zip(("stdout", "stderr"), output.result(), strict=True):
                        self.record(
                            type="output", turn_id=turn_id, stream=stream, text=data.decode()
                        )
                    end = {"stop_reason": "end_turn", "exit_code": process.returncode}
                else:
                    with suppress(ProcessLookupError):
                        how = signal.SIGTERM if FLAW == "term-only" else signal.SIGKILL
                        os.killpg(process.pid, how)
                    await asyncio.wait([output], timeout=0.2)
            self.record(type="turn_end", turn_id=turn_id, **end)

    async def cancel(self):
        for cancelled in self.turns.values():
            cancelled.set()
        await asyncio.gather(*self.turns)


def statuses():
    return [
        {
            "session_id": s,
            "container_name": it.container,
            "state": "WORKING" if it.turns else "READY",
        }
        for s, it in sessions.items()
    ]


async def stop(session_id):
    if lifetime := sessions.pop(session_id, None):
        await lifetime.cancel()
        lifetime.record(type="lifetime_end")


async def bind(session_id, container):
    if session_id not in sessions and FLAW != "no-drain":
        await spools[session_id].join()
    if await call("bind_lifetime", container_name=container, session_id=session_id) is None:
        raise Refusal("INTERNAL", "the bind failed")


async def start(session_id, container, resume):
    if resume and FLAW == "eager-bind":
        await bind(session_id, container)
    if container not in containers:
        raise Refusal("NOT_FOUND", "no such container")
    if session_id in sessions or any(it.container == container for it in sessions.values()):
        raise Refusal("ALREADY_RUNNING", "it is taken")
    if resume and FLAW != "eager-bind":
        await bind(session_id, container)
    after, more = 0, resume
    while more:
        where = {"container_name": container, "session_id": session_id}
        page = await call("fetch_transcript", **where, after_seq=after)
        after = max((entry["entry_seq"] for entry in page["entries"]), default=after)
        more = page["more"] and FLAW != "one-page"
    sessions[session_id] = Lifetime(session_id, container)
    return {"session_id": session_id}


async def provision(name):
    if name not in containers:
        async with slots:
            (ROOT / name).mkdir(exist_ok=True)
            setup = await asyncio.create_subprocess_shell(
                ENV["COMPASS_SETUP"], cwd=ROOT / name, env={**ENV, "COMPASS_CONTAINER": name}
            )
            if await setup.wait():
                raise Refusal("FAILED_PRECONDITION", "the set-up failed")
        containers.add(name)
    return {"container_name": name}


async def perform(request_id, kind, body, session_id, container):
    if kind == "provision":
        return await provision(container)
    if kind == "start":
        return await start(session_id, container, "resume_session_id" in body)
    if kind == "remove":
        for inside in [s for s, it in sessions.items() if it.container == container]:
            await stop(inside)
        containers.discard(container)
        shutil.rmtree(ROOT / container, ignore_errors=True)
    elif kind == "stop":
        await stop(session_id)
    elif session_id and session_id not in sessions:
        raise Refusal("NOT_FOUND", "no such session")
    elif kind == "status":
        return {"statuses": [s for s in statuses() if session_id in (None, s["session_id"])]}
    elif kind == "prompt":
        sessions[session_id].prompt(request_id, body["text"])
        return {"turn_id": request_id}
    elif kind == "cancel":
        await sessions[session_id].cancel()
    else:
        await stop(session_id)
        return await start(session_id, container, resume=True)
    return {}


async def execute(frame):
    kinds = [kind for kind in NEEDS if kind in frame]
    if len(kinds) != 1:
        raise Refusal("INVALID_ARGUMENT" if kinds else "UNIMPLEMENTED", "give one known kind")
    kind, body = kinds[0], frame[kinds[0]]
    name = body.get(NEEDS[kind])
    if NEEDS[kind] and not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,62}", name)):
        raise Refusal("INVALID_ARGUMENT", f"bad {NEEDS[kind]}")
    session_id = body.get("session_id") or body.get("resume_session_id")
    container = body.get("container_name") or homes.get(session_id)
    if kind == "start":
        if not session_id:
            raise Refusal("INVALID_ARGUMENT", "bad session_id")
        if session_id not in sessions:
            homes[session_id] = container
    free = kind in ("status", "cancel") or (FLAW == "unordered" and kind == "start")
    async with one_at_a_time, nullcontext() if free else locks[container]:
        return {kind: await perform(frame["request_id"], kind, body, session_id, container)}


async def answer(frame):
    request_id = frame["request_id"]
    if request_id not in ledger or FLAW == "no-ledger":
        ledger[request_id] = frame, spawn(execute(frame))
    first, execution = ledger[request_id]
    try:
        if first != frame:
            raise Refusal("INVALID_ARGUMENT", "that id had another body")
        outcome = await execution
    except Refusal as refusal:
        outcome = {"error": dict(zip(("code", "message"), refusal.args, strict=True))}
    await send({"request_id": request_id, **outcome})


def take(frame):
    if isinstance(frame, list):
        for each in frame:
            take(each)
    elif isinstance(frame, dict):
        if isinstance(frame.get("request_id"), str) and FLAW != "deaf":
            spawn(answer(frame))
        elif reply := calls.pop(frame.get("call_id"), None):
            reply.set_result(frame)


async def main():
    global link
    identity = {"runner_id": ENV["COMPASS_RUNNER_ID"], "boot_id": uuid.uuid4().hex, "features": []}
    async for link in connect(
        ENV["COMPASS_URL"] + "/v1/runner",
        subprotocols=None if FLAW == "no-subprotocol" else ["compass.v1"],
        additional_headers={"Authorization": f"Bearer {ENV['COMPASS_TOKEN']}"},
    ):
        with suppress(ConnectionClosed):
            held = {"containers": list(containers), "sessions": statuses()}
            if FLAW != "no-enroll":
                await send({"call_id": "enroll", "enroll": identity | held})
            await link.recv()
            online.set()
            async for message in link:
                with suppress(ValueError):
                    take(json.loads(message))
        online.clear()
        while calls:
            calls.popitem()[1].set_result({})
        if FLAW == "ledger-per-link":
            ledger.clear()


asyncio.run(main())
