"""100-byte entries from 10 sessions, through the spool and a real websocket into the store.

They go twice: in one process, as in `compass-runner run`; and to a `serve` of its own. The peer is
bare `sqlite3`, writing the store's two rows for each entry with the store's journal and sync.
"""

import sqlite3
import tempfile
import time
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from statistics import median

import trio

from compass_runner import open_client
from compass_runner._nursery import open_service_nursery
from compass_runner.agents.interface import Outcome
from compass_runner.engines.process import ProcessEngine
from compass_runner.link.dial import dial
from compass_runner.local import open_local
from compass_runner.protocol import codec
from compass_runner.protocol.frames import RUNNER_PATH
from compass_runner.runner.options import RunnerOptions
from compass_runner.runner.runner import assemble_runner

from ..processes import open_processes
from .harness import Figure

SESSIONS = 10
ENTRY_BYTES = 100
# About as many entries as the runner's largest commit holds.
BATCH = 1000
TARGET = 0.25
_PADDING = ENTRY_BYTES - len(codec.dumps({"type": "note", "text": ""}))


def text(number):
    return f"{number:0{_PADDING}}"


class Talker:
    """An agent that records as many entries as its prompt says, as fast as there is room."""

    def __init__(self, recorder=None):
        self._recorder = recorder

    @asynccontextmanager
    async def launch(self, context):
        yield Talker(context.recorder)

    async def take_turn(self, turn):
        for number in range(int(turn.text)):
            if number % 100 == 0:  # As if each read of a pipe gave a hundred.
                await trio.lowlevel.checkpoint()
                await self._recorder.room()
            self._recorder.record("note", text=text(number))
        return Outcome("end_turn")


AGENTS = {"talker": Talker()}


async def our_rate(client, each):
    sessions = []
    for number in range(SESSIONS):
        await client.provision(f"c{number}")
        sessions.append(await client.start(f"c{number}", agent="talker"))

    async def talk(session):
        # A turn's end is reported once it is stored, and so are all the entries before it.
        await client.wait(session, await client.prompt(session, str(each)))

    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for session in sessions:
            nursery.start_soon(talk, session)
    seconds = time.perf_counter() - began
    stored = [entry.data.get("text") async for entry in client.transcript(sessions[-1])]
    if stored[2:-1] != [text(number) for number in range(each)]:
        raise RuntimeError("the stored transcript is not what the agent said")
    return SESSIONS * each / seconds


def together(folder, each):
    async def rate():
        async with open_local(folder / "state", agents=AGENTS) as local:
            return await our_rate(local.client, each)

    return trio.run(rate)


def apart(folder, each):
    async def rate():
        engine = ProcessEngine(folder / "containers")
        async with (
            assemble_runner(RunnerOptions(), engine, AGENTS, folder / "spool") as runner,
            open_service_nursery() as nursery,
            open_client(state_dir=processes.state_dir) as client,
        ):
            nursery.start_soon(runner.connect, partial(dial, url, RUNNER_PATH, token))
            return await our_rate(client, each)

    with open_processes(folder) as processes:
        url = processes.serve().url
        token = (processes.state_dir / "runner.token").read_text().strip()
        return trio.run(rate)


def bare(folder, each, batch=BATCH):
    texts = [codec.dumps({"type": "note", "text": text(number)}) for number in range(each)]
    with closing(sqlite3.connect(folder / "db", isolation_level=None)) as db:
        db.executescript("""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            CREATE TABLE entries (session, seq, size, checkpoint, json, PRIMARY KEY (session, seq));
            CREATE TABLE keys (session, key, PRIMARY KEY (session, key)) WITHOUT ROWID;
        """)
        began = time.perf_counter()
        for first in range(0, each, batch):
            numbers = range(first, min(first + batch, each))
            for session in (f"session-{number:08}" for number in range(SESSIONS)):
                db.execute("BEGIN IMMEDIATE")
                keys = [(session, f"0123456789abcdef-{n}") for n in numbers]
                db.executemany("INSERT INTO keys VALUES (?, ?)", keys)
                rows = [(session, n, ENTRY_BYTES, False, texts[n]) for n in numbers]
                db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", rows)
                db.execute("COMMIT")
        return SESSIONS * each / (time.perf_counter() - began)


def measure(scale: int) -> list[Figure]:
    each = 2000 * scale
    rounds = {together: [], apart: [], bare: [], lambda folder, _: bare(folder, 100, 1): []}
    for _ in range(5 if scale == 1 else 3):  # In turns, so that a slow spell falls on all alike.
        for contender, rates in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                rates.append(contender(Path(folder), each))
    one, two, batched, single = map(median, rounds.values())

    def beside(work, ours, peer, rows, target):
        theirs, ratio = f"sqlite3, {rows:,} a commit: {peer:,.0f}/s", ours / peer
        goal, met = (f"at least {target}", ratio >= target) if target else ("", None)
        return Figure(work, f"{ours:,.0f} entries/s", theirs, f"{ratio:.2f}", goal, met)

    work = f"{SESSIONS * each:,} transcript entries from {SESSIONS} sessions"
    return [
        beside(work, one, batched, BATCH, TARGET),
        beside("the same, to a `serve` of its own", two, batched, BATCH, TARGET),
        beside("the same", two, single, 1, None),
    ]
