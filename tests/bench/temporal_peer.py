"""The same steps on Temporal's dev server, with a database file, and its Python SDK."""

import asyncio
import os
import socket
import subprocess
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from .harness import timing

QUEUE = "steps"
PATIENCE = 600


@activity.defn
async def step() -> None:
    process = await asyncio.create_subprocess_exec("/bin/sh", "-c", "true")
    if await process.wait():
        raise RuntimeError("`true` failed")


@workflow.defn
class Plan:
    @workflow.run
    async def run(self, steps: int, chain: bool) -> None:
        def start():
            return workflow.start_activity(step, start_to_close_timeout=timedelta(seconds=PATIENCE))

        if chain:
            for _ in range(steps):
                await start()
        else:
            await asyncio.gather(*(start() for _ in range(steps)))


@contextmanager
def dev_server(program, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [program, "server", "start-dev", "--headless", "--log-level", "error"]
    argv += ["--ip", "127.0.0.1", "--port", str(port), "--db-filename", f"{folder}/db"]
    # It would otherwise ask its makers for the newest version.
    argv += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    argv += ["--dynamic-config-value", "limit.numPendingActivities.error=100000"]
    env = {"PATH": os.defpath, "HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not server.stdout.readline():  # It prints nothing until it is ready.
                raise RuntimeError("Temporal's dev server did not start")
            yield f"127.0.0.1:{port}", server.pid
        finally:
            server.kill()


async def _speeds(address, pid, plans, parallel):
    client, speeds = await Client.connect(address), []
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[Plan],
        activities=[step],
        max_concurrent_activities=parallel,
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        for number, (steps, chain) in enumerate(plans):
            with timing(speeds, steps, [pid]):
                await client.execute_workflow(
                    Plan.run, args=[steps, chain], id=f"plan-{number}", task_queue=QUEUE
                )
    return speeds


def speeds(program, folder, plans, parallel):
    """The `Speed` of each of `plans`, which are pairs: how many steps, and if in a chain."""
    with dev_server(program, folder) as (address, pid):
        return asyncio.run(asyncio.wait_for(_speeds(address, pid, plans, parallel), PATIENCE))
