"""The checks after plans have run under faults. Each yields one line for each problem.

They compare the repository, the transcripts and the disk with what the workload is known to do.
The store is asked only for what it must hold, or must no longer hold.
"""

import json
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

from .evidence import processes_in
from .workload import git

# As documented, a step is begun again this often before an interruption fails it.
INTERRUPTIONS_ALLOWED = 3
_ENTRY_LETTERS = {
    "lifetime_start": "S",
    "prompt": "p",
    "output": "o",
    "turn_end": "t",
    "lost": "L",
    "lifetime_end": "E",
}
# A session has at most one turn. The server writes the ends of one that is lost, at any point. One
# whose start never reached its runner has no entries.
_WELL_FORMED = re.compile(r"S(po*t)?E|S?Lt?E|Spo*(Lt|tL)E|")
_LEFT_IN_STORE = {
    "session {} is still held": "SELECT id FROM sessions WHERE held",
    "the claim on {} is left": "SELECT container FROM claims",
    "the row of container {} is left": "SELECT name FROM containers",
    "the removal of {} is still due": "SELECT container FROM removals",
    "plan {} is still running": "SELECT id FROM plans WHERE state = 'running'",
}


def query(state_dir, sql):
    """The first column of each row."""
    with closing(sqlite3.connect(f"{(state_dir / 'compass.db').as_uri()}?mode=ro", uri=True)) as db:
        return [row[0] for row in db.execute(sql)]


def read_branch(repository, branch):
    """The commits that `main` lacks, oldest first. Each maps a path to the lines that it adds."""
    log = git(repository, "log", "--reverse", "-p", "--format=%x00", f"main..{branch}")
    commits = []
    for patch in log.split("\0")[1:]:
        files = re.split(r"^diff --git a/(\S+) .*$", patch, flags=re.MULTILINE)[1:]
        added = (re.findall(r"^\+(?!\+\+ )(.*)$", each, re.MULTILINE) for each in files[1::2])
        commits.append(dict(zip(files[::2], added, strict=True)))
    return commits


def problems_on_branch(branch, commits, steps, done):
    """The steps in `done` must be there. Any other may be, as it can land before it is recorded."""
    by_path = {f"work/{step.id}": step for step in steps}
    landed = Counter()
    for commit in commits:
        if len(commit) != 1 or any(p not in by_path or len(commit[p]) != 1 for p in commit):
            yield f"{branch}: a commit is not the work of one attempt at one step: {commit}"
        for step in (by_path[path] for path in commit if path in by_path):
            if missing := [each for each in step.after if not landed[each]]:
                yield f"{branch}: {step.id} landed before {', '.join(missing)}"
            landed[step.id] += 1
    for step in steps:
        if landed[step.id] > 1 or (step.id in done and not landed[step.id]):
            yield f"{branch}: {step.id} landed {landed[step.id]} times"


def problems_in_events(plan, events):
    """No command of the workload fails, so only too many interruptions may fail a step."""
    interruptions = Counter()
    for event in events:
        if event.kind == "step.retrying":
            interruptions[event.step] += 1
        elif event.kind in ("worker.dispatch_error", "step.paused") or (
            event.kind == "step.failed" and interruptions.pop(event.step, 0) < INTERRUPTIONS_ALLOWED
        ):
            yield f"{plan}: event {event.seq}, {event.kind} of {event.step}: {event.message}"


def problems_in_marks(marks, steps, landed):
    """`steps` are by id, and `landed` maps each session whose work is on a branch to its step."""
    by_session, by_container = defaultdict(list), defaultdict(list)
    for mark in marks:
        by_session[mark.session].append(mark)
        by_container[mark.container].append(mark.command)
    for session, its in by_session.items():
        if len(its) > 1:
            yield f"{session}: the {its[0].command} of {its[0].step} ran {len(its)} times"
    for container, commands in by_container.items():
        if commands.count("turn") != 1:
            yield f"{container}: one attempt ran its turn {commands.count('turn')} times"
    for session, step in landed.items():
        turn = next(iter(by_session[session]), None)
        if turn is None or (turn.command, turn.step) != ("turn", step):
            yield f"{session}: it landed {step}, but never ran it"
        elif steps[step].checked and "check" not in by_container[turn.container]:
            yield f"{session}: {step} landed with no check"


def is_lost(entries):
    return any(entry.data["type"] == "lost" for entry in entries)


def problems_in_transcript(session, entries, whole, landed=False, spooled=()):
    """`whole` is all that its command prints, or None if it left no mark."""
    stored = [entry.data for entry in entries]
    if [entry.seq for entry in entries] != list(range(1, len(entries) + 1)):
        yield f"{session}: the stored numbers are not 1..n"
    letters = "".join(_ENTRY_LETTERS.get(each["type"], "?") for each in stored)
    if not _WELL_FORMED.fullmatch(letters):
        types = [each["type"] for each in stored if each["type"] != "output"]
        yield f"{session}: it is not one closed lifetime with at most one turn: {types}"
    if whole is not None and "p" not in letters and not is_lost(entries):
        yield f"{session}: its command ran, but it has no prompt"
    printed = "".join(each["text"] for each in stored if each.get("stream") == "stdout")
    ended_well = any(each.get("exit_code") == 0 for each in stored)
    if not (whole or "").startswith(printed) or ((ended_well or landed) and printed != whole):
        yield f"{session}: it has lost or repeated a line, and ends with {printed[-60:]!r}"
    if landed and not ended_well:
        yield f"{session}: its work landed, but its turn did not end well"
    for file in () if is_lost(entries) else spooled:
        if stored[file.first_seq - 1 :][: len(file.entries)] != file.entries:
            yield f"{session}: it lacks entries that were in a killed runner's spool"


def processes_left(folder, running=()):
    """`running` has the pids of the server and the runner."""
    for pid in set(processes_in(folder)) - set(running):
        with suppress(OSError):
            argv = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
            yield f"process {pid} is left: {argv}, in {Path(f'/proc/{pid}/cwd').readlink()}"


def leftovers(folder, state_dir, running=()):
    """What is left once every plan has ended."""
    yield from processes_left(folder, running)
    for pattern in ("containers/*", "git/clones/*", "spool/*"):
        for path in state_dir.glob(f"runners/*/{pattern}"):
            if path.name != "set-aside":
                yield f"{path.relative_to(state_dir)} is left"
    for problem, sql in _LEFT_IN_STORE.items():
        yield from map(problem.format, query(state_dir, sql))


def problems_set_aside(paths, lost):
    """A runner sets aside the unsent entries of sessions that were `lost`, and must no others."""
    for path in paths:
        session = None
        with suppress(ValueError, KeyError):
            session = json.loads(path.read_bytes().partition(b"\n")[0][12:])["session_id"]
        if session not in lost:
            yield f"{path} was set aside, but its session was not lost"
