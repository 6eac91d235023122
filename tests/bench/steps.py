"""Durable `true` steps outside git, from submitting the plan to its last event.

The server, the runner and the client share one process, as they do in `compass-runner run`.
"""

import shutil
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import trio

from compass_runner import PlanOptions, Workspace
from compass_runner.local import open_local
from compass_runner.runner.options import RunnerOptions

from .harness import Figure

PARALLEL = 8
WARM_UP = (PARALLEL, False)


async def rate(client, name, steps, chain):
    markdown = f"{'1.' if chain else '-'} run: true\n" * steps
    options = PlanOptions(workspace=Workspace(in_place=True))
    began = time.perf_counter()
    plan = await client.submit_plan(name, markdown=markdown, options=options)
    async for _ in client.plan_events(plan.plan_id, follow=True):
        pass
    seconds = time.perf_counter() - began
    [plan] = await client.list_plans(plan.plan_id)
    if plan.steps != {"done": steps}:
        raise RuntimeError(f"the plan is {plan.state}: {plan.steps}")
    return steps / seconds


async def our_rates(folder, plans):
    (source := folder / "source").mkdir()
    options = RunnerOptions(source=source)
    async with open_local(folder / "state", options, max_parallel=PARALLEL) as local:
        return [await rate(local.client, f"plan-{n}", *plan) for n, plan in enumerate(plans)]


def temporal_rates(plans, scale):
    """The peer's rate for each plan, or why there is none."""
    if scale > 1:
        return ["Temporal: measured only at scale 1"] * len(plans)
    if not (program := shutil.which("temporal")) or not find_spec("temporalio"):
        return ["not measured: needs `temporal` on PATH, and its SDK"] * len(plans)
    from . import temporal_peer

    return temporal_peer.rates(program, plans, PARALLEL)


def figure(work, ours, peer, target):
    mine, goal = f"{ours:,.0f} steps/s", f"over {target} times Temporal"
    if isinstance(peer, str):
        return Figure(work, mine, peer, "", goal, None)
    ratio = ours / peer
    return Figure(work, mine, f"Temporal: {peer:,.0f}/s", f"{ratio:.2f}", goal, ratio > target)


def measure(scale: int) -> list[Figure]:
    wide, long = 200 * scale, 50 * scale
    plans = [WARM_UP, (wide, False), (long, True)]
    with tempfile.TemporaryDirectory() as folder:
        ours = trio.run(our_rates, Path(folder), plans)
    peer = temporal_rates(plans, scale)
    return [
        figure(f"{wide:,} parallel `true` steps, {PARALLEL} at a time", ours[1], peer[1], 1),
        figure(f"{long:,} `true` steps in a chain", ours[2], peer[2], 3),
    ]
