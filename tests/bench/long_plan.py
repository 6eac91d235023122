"""Whether a step costs more in a long plan: `python -m tests.bench.long_plan [SHORT LONG]`.

Every step is a real `true`, in place, in a container and a session of its own.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import trio

from compass_runner.local import open_local
from compass_runner.protocol.plans import PlanOptions
from compass_runner.protocol.workspaces import Workspace
from compass_runner.runner.options import RunnerOptions

HEADINGS = 5
PARALLEL = 8
TARGET = 1.5


def plan_of(steps):
    lines = []
    for number in range(steps):
        if number % max(1, steps // HEADINGS) == 0:
            lines.append(f"\n## From {number}\n")
        lines.append(f"- Step {number}\n  run: `true`")
    return "\n".join(lines)


def clocks():
    """Wall time, and the CPU time of this process and its children."""
    return time.perf_counter(), sum(os.times()[:4])


def per_step(since, steps):
    return [(now - then) / steps * 1000 for now, then in zip(clocks(), since, strict=True)]


async def measure(steps, folder):
    (source := folder / "source").mkdir()
    runner = RunnerOptions(source=source)
    options = PlanOptions(workspace=Workspace(in_place=True))
    async with open_local(folder / "state", runner, max_parallel=PARALLEL) as local:
        begun = lap = clocks()
        plan = await local.client.submit_plan("long.md", markdown=plan_of(steps), options=options)
        done = 0
        async for event in local.client.plan_events(plan.plan_id, follow=True):
            if event.kind == "step.done" and (done := done + 1) % 500 == 0:
                wall, cpu = per_step(lap, 500)
                print(f"  {done:6} done: {wall:.1f} ms wall, {cpu:.1f} ms CPU", file=sys.stderr)
                lap = clocks()
        wall, cpu = per_step(begun, steps)
        [plan] = await local.client.list_plans(plan.plan_id)
    if plan.steps != {"done": steps}:
        sys.exit(f"the plan is {plan.state}: {plan.steps}")
    print(f"{steps:6} steps: {wall:.1f} ms wall and {cpu:.1f} ms CPU a step", flush=True)
    return wall, cpu


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.long_plan")
    parser.add_argument("short", type=int, nargs="?", default=1000)
    parser.add_argument("long", type=int, nargs="?", default=10_000)
    sizes, costs = parser.parse_args(), []
    for steps in (sizes.short, sizes.long):
        with tempfile.TemporaryDirectory() as folder:
            costs.append(trio.run(measure, steps, Path(folder)))
    wall, cpu = (long / short for short, long in zip(*costs, strict=True))
    print(f"ratio: {wall:.2f} wall and {cpu:.2f} CPU; the target is at most {TARGET}")
    return int(max(wall, cpu) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
