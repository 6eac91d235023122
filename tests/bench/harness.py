"""What the benchmark's rows share."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Figure(NamedTuple):
    """One line of the table. `met` is `None` if there is no target, or no peer to judge by."""

    work: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool | None


def environment(folder):
    """For a process that runs this tree, keeps its state in `folder`, and has no user settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("COMPASS_", "DBOS")) or name.upper().endswith("_PROXY"))
    }
    return inherited | {
        "COMPASS_STATE_DIR": f"{folder}/state",
        "GIT_CEILING_DIRECTORIES": str(folder),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }


class Speed(NamedTuple):
    """Steps a second, and the processor seconds that each took in all the processes involved."""

    rate: float
    cpu: float


def _cpu_seconds(pids):
    ticks = 0
    for pid in pids:  # The four fields are the process's own times, and those of its children.
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        ticks += sum(map(int, fields[11:15]))
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


@contextmanager
def timing(speeds, steps, pids=()):
    """Add the block's `Speed` to `speeds`. It counts this process, `pids`, and their children."""
    began, used = time.perf_counter(), _cpu_seconds(pids)
    yield
    speeds.append(Speed(steps / (time.perf_counter() - began), (_cpu_seconds(pids) - used) / steps))


def dbos_command(folder, plans, parallel, *, bare):
    """Return the command line that runs these plans on DBOS."""
    asked = {"database": f"{folder}/dbos.db", "plans": plans, "parallel": parallel, "bare": bare}
    return [sys.executable, "-P", str(Path(__file__).with_name("dbos_peer.py")), json.dumps(asked)]
