"""What the transcripts are checked against. None of it comes from the store or the product's code.

A line that was still in a pipe when the runner was killed was never spooled, and may be missing.
So a turn that ended well must have every line, and any other all that its spool file held.
"""

import json
import os
import signal
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..processes import open_processes

LINES_A_TURN = 30


def script(name, runs):
    """Notes that it ran, leaves a process in a session of its own, and prints numbered lines."""
    return f"""
        echo {name} >> "{runs}"
        setsid sleep 900 >/dev/null 2>&1 &
        n=1
        while [ $n -le {LINES_A_TURN} ]; do echo {name} $n; n=$((n + 1)); sleep 0.1; done
    """


class Spooled(NamedTuple):
    """One spool file, as a killed runner left it."""

    session: str
    first_seq: int
    acked: int
    entries: list

    @property
    def unacknowledged(self):
        return self.first_seq - 1 + len(self.entries) - max(self.acked, self.first_seq - 1)


def read_spool(state_dir):
    """By lifetime and first number, so that a later look at a file replaces an earlier one."""
    found = {}
    for path in state_dir.glob("runners/*/spool/*.spool"):
        values = []
        for line in path.read_bytes().splitlines(keepends=True):
            if line[:8] != b"%08x" % zlib.crc32(line[9:]):
                break
            values.append(json.loads(line[12:]))
        if len(values) > 2:
            header, acked, *entries = values
            first = header.get("first_seq", 1)
            found[header["nonce"], first] = Spooled(header["session_id"], first, acked, entries)
    return found


def processes_in(folder):
    """The ids of the processes whose working directory is in this folder."""
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # This is polled, and pathlib is slow.
        with suppress(OSError):
            if f"{os.readlink(f'/proc/{pid}/cwd')}/".startswith(f"{folder}/"):
                pids.append(int(pid))
    return pids


@contextmanager
def open_folder(folder):
    """Give the `Processes` of a new folder, and afterwards kill whatever they have left in it."""
    folder = folder.resolve()
    try:
        with open_processes(folder) as processes:
            yield processes
    finally:
        for pid in processes_in(folder):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def lifetimes_of(entries):
    lifetimes = [[]]
    for entry in entries:
        lifetimes[-1].append(entry.data)
        if entry.data["type"] == "lifetime_end":
            lifetimes.append([])
    return lifetimes


def problems_in(session, entries, spooled, accepted):
    """`accepted` maps the id of each turn that the server accepted to its name."""
    if [entry.seq for entry in entries] != list(range(1, len(entries) + 1)):
        yield f"{session}: the stored numbers are not 1..n"
    *lifetimes, unended = lifetimes_of(entries)
    if unended:
        yield f"{session}: the last lifetime has no lifetime_end"
    for file in spooled:
        part = slice(file.first_seq - 1, file.first_seq - 1 + len(file.entries))
        if file.session == session and all(each[part] != file.entries for each in lifetimes):
            yield f"{session}: no lifetime holds the spool file that ends with {file.entries[-1]}"
    turns = defaultdict(list, {turn: [] for turn in accepted})
    for entry in entries:
        if "turn_id" in entry.data:
            turns[entry.data["turn_id"]].append(entry.data)
    for turn, stored in turns.items():
        if problem := _problem_in_turn(accepted.get(turn), stored):
            yield f"{session}: turn {accepted.get(turn, turn)} {problem}"


def _problem_in_turn(name, stored):
    if name is None:
        return "was never accepted"
    types = [each["type"] for each in stored]
    if types != ["prompt", *["output"] * (len(types) - 2), "turn_end"]:
        return f"is not a prompt, output and one turn_end: {Counter(types)}"
    printed = "".join(each["text"] for each in stored[1:-1])
    whole = "".join(f"{name} {n}\n" for n in range(1, LINES_A_TURN + 1))
    if not whole.startswith(printed) or (stored[-1]["exit_code"] == 0 and printed != whole):
        return f"has lost or repeated a line: {printed!r}"
    return None
