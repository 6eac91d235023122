"""100-byte entries from 10 sessions, through the spool and a real websocket into the store.

The server and the runner share one process, as they do in `compass-runner run`. The peer is
bare `sqlite3`, writing the store's two rows for each entry with the store's journal and sync.
"""

import sqlite3
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import trio

from compass_runner.agents.interface import Outcome
from compass_runner.local import open_local
from compass_runner.protocol import codec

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
    async def launch(self, surroundings):
        yield Talker(surroundings.recorder)

    async def take_turn(self, turn):
        for number in range(int(turn.text)):
            if number % 100 == 0:  # As if each read of a pipe gave a hundred.
                await trio.lowlevel.checkpoint()
                await self._recorder.room()
            self._recorder.record("note", text=text(number))
        return Outcome("end_turn")


async def our_rate(folder, each):
    async with open_local(folder / "state", agents={"talker": Talker()}) as local:
        client, sessions = local.client, []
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


def bare_rate(path, each, batch):
    texts = [codec.dumps({"type": "note", "text": text(number)}) for number in range(each)]
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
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
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = trio.run(our_rate, folder, each)
        batched = bare_rate(folder / "batched.db", each, BATCH)
        single = bare_rate(folder / "single.db", 100, 1)

    def beside(peer, rows, target, met):
        work = f"{SESSIONS * each:,} transcript entries from {SESSIONS} sessions"
        theirs = f"sqlite3, {rows:,} a commit: {peer:,.0f}/s"
        return Figure(work, f"{ours:,.0f} entries/s", theirs, f"{ours / peer:.2f}", target, met)

    return [
        beside(batched, BATCH, f"{TARGET} times sqlite3", ours / batched >= TARGET),
        beside(single, 1, "for contrast", None),
    ]
