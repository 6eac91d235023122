"""How long the program takes from start to exit. There is no size here, so no scale."""

import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from ..processes import PATIENCE, PROGRAM
from .harness import Figure, dbos_command, environment


def seconds(*argv):
    """One run, in an empty folder and with a new state folder."""
    with tempfile.TemporaryDirectory() as folder:
        cwd, env = Path(folder, "cwd"), environment(folder)
        cwd.mkdir()
        began = time.perf_counter()
        # With pipes, the wait ends on their close. Without, a timeout would make it poll.
        subprocess.run(argv, cwd=cwd, env=env, capture_output=True, check=True, timeout=PATIENCE)
        return time.perf_counter() - began


def measure(scale):
    pairs = [(seconds(*PROGRAM, "--help"), seconds(sys.executable, "-c", "pass")) for _ in range(9)]
    usage, bare = map(median, zip(*pairs, strict=True))
    ours, theirs = [], []
    for _ in range(7):
        ours.append(seconds(*PROGRAM, "run", "--agent", "shell", "-p", "true"))
        if find_spec("dbos"):
            theirs.append(seconds(*dbos_command(".", [(1, True)], 1, bare=True)))
    run, peer, ratio = median(ours), "DBOS: not installed", ""
    if theirs:
        peer, ratio = f"DBOS, one step: {median(theirs):.2f} s", f"{run / median(theirs):.2f}"
    return [
        Figure(
            "`--help`",
            f"{usage * 1000:.0f} ms",
            f"`python -c pass`: {bare * 1000:.0f} ms",
            f"{usage / bare:.1f}",
            "at most 4, or under 150 ms",
            usage <= 4 * bare or usage < 0.15,
        ),
        Figure(
            "`run -p true`, with a new state folder",
            f"{run:.2f} s",
            peer,
            ratio,
            "under 1 s",
            run < 1,
        ),
    ]
