"""Durable `true` steps outside git, from submitting the plan to its last event.

They run twice: in one process, as in `compass-runner run` and in DBOS; and with `serve` and
`connect` as processes of their own, as Temporal's server and worker are.
"""

import json
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import trio

from compass_runner import PlanOptions, Workspace, open_client
from compass_runner.local import open_local
from compass_runner.runner.options import RunnerOptions

from ..processes import open_processes
from .harness import Figure, Speed, dbos_command, environment, timing

PARALLEL = 8
WARM_UP = (PARALLEL, False)


async def run_plans(client, workspace, plans, pids=()):
    speeds, options = [], PlanOptions(workspace=workspace)
    for steps, chain in plans:
        markdown = f"{'1.' if chain else '-'} run: true\n" * steps
        with timing(speeds, steps, pids):
            plan = await client.submit_plan("plan.md", markdown=markdown, options=options)
            async for _ in client.plan_events(plan.plan_id, follow=True):
                pass
        [plan] = await client.list_plans(plan.plan_id)
        if plan.steps != {"done": steps}:
            raise RuntimeError(f"the plan is {plan.state}: {plan.steps}")
    return speeds


def together(folder, plans):
    async def speeds():
        options = RunnerOptions(source=source)
        async with open_local(
            folder / "state", options, max_parallel=PARALLEL, in_memory=True
        ) as local:
            return await run_plans(local.client, Workspace(in_place=True), plans)

    (source := folder / "source").mkdir()
    return trio.run(speeds)


def apart(folder, plans):
    async def speeds():
        async with open_client(state_dir=processes.state_dir) as client:
            return await run_plans(client, Workspace(), plans, [server.pid, runner.pid])

    with open_processes(folder) as processes:
        server, runner = processes.serve("--max-parallel", str(PARALLEL)), processes.connect()
        return trio.run(speeds)


def dbos(folder, plans, *, bare):
    command = dbos_command(folder, plans, PARALLEL, bare=bare)
    printed = subprocess.check_output(command, cwd=folder, env=environment(folder), timeout=600)
    return [Speed(*each) for each in json.loads(printed)]


def temporal(folder, plans):
    from . import temporal_peer

    return temporal_peer.speeds(shutil.which("temporal"), folder, plans, PARALLEL)


def contenders():
    """Return those that are installed, by name."""
    found = {"together": together, "apart": apart}
    if find_spec("dbos"):
        found["DBOS, a workflow each"] = partial(dbos, bare=False)
        found["DBOS, bare steps"] = partial(dbos, bare=True)
    if shutil.which("temporal") and find_spec("temporalio"):
        found["Temporal"] = temporal
    return found


def show(speed):
    return f"{speed.rate:,.0f} steps/s ({speed.cpu * 1000:.1f} ms of CPU each)"


def figure(work, speeds, ours, peer, target=None):
    goal = "" if target is None else f"at least {target}"
    if peer not in speeds:
        return Figure(work, show(speeds[ours]), f"{peer}: not installed", "", goal, None)
    ratio = speeds[ours].rate / speeds[peer].rate
    met = None if target is None else ratio >= target
    return Figure(
        work, show(speeds[ours]), f"{peer}: {show(speeds[peer])}", f"{ratio:.2f}", goal, met
    )


def measure(scale: int) -> list[Figure]:
    wide, long = 200 * scale, 50 * scale
    plans = [WARM_UP, (wide, False), (long, True)]
    rounds = {name: [] for name in contenders()}
    for _ in range(5 if scale == 1 else 3):  # In turns, so that a slow spell falls on all alike.
        for name, contender in contenders().items():
            with tempfile.TemporaryDirectory() as folder:
                rounds[name].append(contender(Path(folder), plans))
    figures = []
    for at, work, times_temporal in (
        (1, f"{wide:,} parallel `true` steps, {PARALLEL} at a time", 1),
        (2, f"{long:,} `true` steps in a chain", 3),
    ):
        speeds = {
            name: Speed(*map(median, zip(*(each[at] for each in measured), strict=True)))
            for name, measured in rounds.items()
        }
        elsewhere = "the same, with `serve` and `connect`"
        figures += [
            figure(work, speeds, "together", "DBOS, a workflow each", 1),
            figure("the same", speeds, "together", "DBOS, bare steps"),
            figure(elsewhere, speeds, "apart", "Temporal", times_temporal),
        ]
    return figures
