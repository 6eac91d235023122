"""Durable `true` steps outside git, from submitting the plan to its last event.

They run twice: in one process, as in `compass-runner run`; and with `serve` and `connect` as
processes of their own, as Temporal's server and worker are.
"""

import shutil
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import trio

from compass_runner import PlanOptions, Workspace, open_client
from compass_runner.local import open_local
from compass_runner.runner.options import RunnerOptions

from ..processes import open_processes
from .harness import Figure

PARALLEL = 8
WARM_UP = (PARALLEL, False)


async def rate(client, workspace, steps, chain):
    markdown = f"{'1.' if chain else '-'} run: true\n" * steps
    options = PlanOptions(workspace=workspace)
    began = time.perf_counter()
    plan = await client.submit_plan("plan.md", markdown=markdown, options=options)
    async for _ in client.plan_events(plan.plan_id, follow=True):
        pass
    seconds = time.perf_counter() - began
    [plan] = await client.list_plans(plan.plan_id)
    if plan.steps != {"done": steps}:
        raise RuntimeError(f"the plan is {plan.state}: {plan.steps}")
    return steps / seconds


def together(folder, plans):
    async def rates():
        options = RunnerOptions(source=source)
        async with open_local(folder / "state", options, max_parallel=PARALLEL) as local:
            return [await rate(local.client, Workspace(in_place=True), *plan) for plan in plans]

    (source := folder / "source").mkdir()
    return trio.run(rates)


def apart(folder, plans):
    async def rates():
        async with open_client(state_dir=processes.state_dir) as client:
            return [await rate(client, Workspace(), *plan) for plan in plans]

    with open_processes(folder) as processes:
        processes.serve("--max-parallel", str(PARALLEL))
        processes.connect()
        return trio.run(rates)


def temporal(folder, plans):
    if not (program := shutil.which("temporal")) or not find_spec("temporalio"):
        return [0] * len(plans)
    from . import temporal_peer

    return temporal_peer.rates(program, folder, plans, PARALLEL)


def figure(work, ours, peer, target):
    mine, goal = f"{ours:,.0f} steps/s", f"over {target} times Temporal"
    if not peer:
        return Figure(work, mine, "needs `temporal` on PATH, and its SDK", "", goal, None)
    ratio = ours / peer
    return Figure(work, mine, f"Temporal: {peer:,.0f}/s", f"{ratio:.2f}", goal, ratio > target)


def measure(scale: int) -> list[Figure]:
    wide, long = 200 * scale, 50 * scale
    plans = [WARM_UP, (wide, False), (long, True)]
    rounds = {together: [], apart: [], temporal: []}
    for _ in range(3 if scale == 1 else 1):  # In turns, so that a slow spell falls on all alike.
        for contender, rates in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                rates.append(contender(Path(folder), plans)[1:])
    one, two, peer = (list(map(median, zip(*each, strict=True))) for each in rounds.values())
    elsewhere = "the same, with `serve` and `connect`"
    return [
        figure(f"{wide:,} parallel `true` steps, {PARALLEL} at a time", one[0], peer[0], 1),
        figure(elsewhere, two[0], peer[0], 1),
        figure(f"{long:,} `true` steps in a chain", one[1], peer[1], 3),
        figure(elsewhere, two[1], peer[1], 3),
    ]
