"""The same steps on DBOS, with a SQLite file in WAL mode and full sync, as ours is.

A plan is a workflow for each lane, which runs its steps one after another. In one form each step is
a child workflow, whose start is recorded too, as our claim is. In the other it is a bare step, of
which only the end is recorded.

This is a program of its own, since DBOS keeps global state and threads. Its argument is the JSON
for `main`, and it prints its measurements.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

from dbos import DBOS


@DBOS.step()
def bare_step():
    subprocess.run(["/bin/sh", "-c", "true"], check=True)


@DBOS.workflow()
def workflow_step():
    bare_step()


@DBOS.workflow()
def lane(steps, bare):
    for _ in range(steps):
        bare_step() if bare else workflow_step()


def measure(steps, lanes, bare):
    began, used = time.perf_counter(), sum(os.times()[:4])
    shares = (len(range(first, steps, lanes)) for first in range(lanes))
    for handle in [DBOS.start_workflow(lane, share, bare) for share in shares]:
        handle.get_result()
    return steps / (time.perf_counter() - began), (sum(os.times()[:4]) - used) / steps


def main(database, plans, parallel, bare):
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        if db.execute("PRAGMA synchronous").fetchone() != (2,):
            raise RuntimeError("this SQLite does not sync fully by default")
    url = f"sqlite:///{database}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    print(json.dumps([measure(steps, 1 if chain else parallel, bare) for steps, chain in plans]))
    DBOS.destroy()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
