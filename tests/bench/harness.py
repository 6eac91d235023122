"""What the benchmark's rows share."""

import os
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
        if not (name.startswith("COMPASS_") or name.upper().endswith("_PROXY"))
    }
    return inherited | {
        "COMPASS_STATE_DIR": f"{folder}/state",
        "GIT_CEILING_DIRECTORIES": str(folder),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
