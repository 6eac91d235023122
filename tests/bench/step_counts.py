"""Counts what a `true` step asks of the link, the store, the disk and other threads."""

import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import trio

from compass_runner import Workspace
from compass_runner.link.calls import Calls
from compass_runner.local import open_local
from compass_runner.runner.options import RunnerOptions
from compass_runner.store.database import Database

from .steps import PARALLEL, WARM_UP, run_plans

STEPS = 200
COUNTED = {
    "round trips": (Calls, "submit"),
    "transactions": (Database, "write"),
    "reads of the store": (Database, "read"),
    "syncs of the spool": (os, "fdatasync"),
    "thread hops": (trio.to_thread, "run_sync"),
}


def counting(counts, name, original):
    def counted(*args, **kwargs):
        counts[name] += 1
        return original(*args, **kwargs)

    return counted


async def measure(folder, counts):
    options, in_place = RunnerOptions(source=folder), Workspace(in_place=True)
    async with open_local(folder / "state", options, max_parallel=PARALLEL) as local:
        await run_plans(local.client, in_place, [WARM_UP])
        for shape, chain in ("side by side", False), ("in a chain", True):
            counts.clear()
            await run_plans(local.client, in_place, [(STEPS, chain)])
            print(f"{shape}:", ", ".join(f"{counts[each] / STEPS:.1f} {each}" for each in COUNTED))


def main():
    counts = Counter()
    for name, (owner, attribute) in COUNTED.items():
        mock.patch.object(
            owner, attribute, counting(counts, name, getattr(owner, attribute))
        ).start()
    with tempfile.TemporaryDirectory() as folder:
        trio.run(measure, Path(folder), counts)


if __name__ == "__main__":
    main()
