"""An agent spawns peers in several loops while their provisions hang, on `serve` and `connect`.

Half the loops get a place, wait until the spawn gives up, and despawn. The others are refused at
the cap, again and again. Meanwhile a client times `status` and `stop` for other sessions, in turns
with the same commands to an idle server and runner.
"""

import json
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import trio

from compass_runner import open_client
from compass_runner.runner.options import RunnerOptions

from ..processes import PATIENCE, is_running, open_processes, until
from .harness import Figure
from .latency import against_idle

CAP = 4
LOOPS = 8
# A loop pauses for this many seconds after each spawn. A model would take longer.
PAUSE = 0.05
DEADLINE = RunnerOptions().relay_timeout
# A peer's provision leaves a file named after its process, logs how many of those processes are
# alive, and then hangs. That number can only rise here, so no peak is missed.
SETUP = """case $COMPASS_CONTAINER in peer-*)
    touch $$; live=0
    for pid in [0-9]*; do [ -d /proc/$pid ] && live=$((live + 1)); done
    echo $live >> live; exec tail --pid=$PPID -f /dev/null
esac"""


class Timer:
    """Times commands on one server, in a container that has nothing to do with the peers."""

    def __init__(self, client):
        self._client = client
        self.seconds = {"status": [], "stop": []}

    async def prepare(self):
        for name in ("idle", "stopped"):
            await self._client.provision(name)
        self._sessions = {
            "status": await self._client.start("idle"),
            "stop": await self._client.start("stopped"),
        }

    async def time(self, command):
        began = time.perf_counter()
        await getattr(self._client, command)(self._sessions[command])
        self.seconds[command].append(time.perf_counter() - began)
        if command == "stop":
            self._sessions["stop"] = await self._client.start("stopped")


async def time_in_turns(timers, seconds):
    """Each goes first in every other round, so that a busy moment falls on both alike."""
    end = trio.current_time() + seconds
    while trio.current_time() < end:
        for command in ("status", "status", "stop"):
            for timer in timers:
                await timer.time(command)
        timers = timers[::-1]


def hanging(marks):
    return [each.name for each in marks.glob("[0-9]*") if is_running(each.name)]


def peer_folders(processes):
    return list(processes.state_dir.glob("*/*/containers/peer-*"))


async def wait_for(condition):
    with trio.move_on_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def count_peers(client, busy, marks):
    """Return how many live sessions, processes and containers the peers have."""
    live = [each for each in await client.status() if each.state != "STOPPED"]
    sessions = sum(each.container_name.startswith("peer-") for each in live)
    return sessions, len(hanging(marks)), len(peer_folders(busy))


async def stop_parent(client, parent, busy, marks):
    """Stop the parent while its peers hang, and say what is left of them."""
    await wait_for(lambda: len(hanging(marks)) == len(peer_folders(busy)) == CAP)
    if not all(await count_peers(client, busy, marks)):
        raise RuntimeError("no peer's provision is hanging, so there is nothing to remove")
    began = time.perf_counter()
    await client.stop(parent)
    stopped = time.perf_counter() - began
    while any(left := await count_peers(client, busy, marks)):
        if time.perf_counter() - began > PATIENCE:
            break
        await trio.sleep(0.01)
    removed = time.perf_counter() - began
    return Figure(
        f"what is left of {CAP} such peers once their parent is stopped",
        "{} sessions, {} processes and {} containers after {:,.0f} ms".format(*left, removed * 1e3),
        f"the parent's `stop`: {stopped * 1000:,.0f} ms",
        "",
        "nothing",
        not any(left),
    )


def judge_calls(calls):
    spawns = [each for each in calls if each["tool"] == "spawn_peer"]
    despawns = [each for each in calls if each["tool"] == "despawn_peer"]
    in_band = [each for each in spawns if each["outcome"] == "tool error"]
    refused = sum("live peers is reached" in each["text"] for each in in_band)
    hung = sum("has not started" in each["text"] for each in in_band)
    if not despawns or any(each["outcome"] != "ok" for each in despawns):
        raise RuntimeError(f"the loops did not free their places: {despawns}")
    slowest = max(each["seconds"] for each in spawns)
    yield Figure(
        "the slowest of those spawns",
        f"{slowest:.2f} s",
        f"its deadline: {DEADLINE:g} s",
        f"{slowest / DEADLINE:.2f}",
        "at most 1",
        slowest <= DEADLINE,
    )
    yield Figure(
        "those spawns that failed in-band, as tool errors",
        f"{len(in_band):,} ({refused:,} at the cap, {hung:,} on a hung provision)",
        f"all that ended: {len(spawns):,}",
        f"{len(in_band) / len(spawns):.2f}",
        "all",
        len(in_band) == len(spawns),
    )


async def run_scenario(busy, idle, marks, seconds):
    log, agent = marks / "calls", Path(__file__).with_name("spawning_agent.py")
    async with (
        open_client(state_dir=busy.state_dir) as client,
        open_client(state_dir=idle.state_dir) as idle_client,
    ):
        timers = ours, theirs = Timer(client), Timer(idle_client)
        for timer in timers:
            await timer.prepare()
        await client.provision("parent")
        parent = await client.start("parent", max_peers=CAP)
        argv = [sys.executable, "-I", agent, log, LOOPS, PAUSE]
        await client.prompt(parent, shlex.join(map(str, argv)))
        await wait_for(lambda: len(hanging(marks)) >= CAP)
        await time_in_turns(timers, seconds)
        # The calls that the stop cuts short get no answer, since their agent is ended too.
        calls = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        left = await stop_parent(client, parent, busy, marks)

    load = f"while {LOOPS} loops spawn peers, {PAUSE * 1000:g} ms apart, and provisions hang"
    latencies = [
        against_idle(f"`{command}` {load}", taken, theirs.seconds[command], "an idle server")
        for command, taken in ours.seconds.items()
    ]
    counts = [int(line) for line in (marks / "live").read_text().split()]
    peak = Figure(
        f"the most of those peers that were live at once, of {len(counts)}",
        str(max(counts)),
        f"the cap: {CAP}",
        f"{max(counts) / CAP:.2f}",
        "at most 1",
        max(counts) <= CAP,
    )
    return [*latencies, peak, *judge_calls(calls), left]


def measure(scale):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (marks := folder / "marks").mkdir()
        busy, idle = (stack.enter_context(open_processes(folder / name)) for name in ("b", "i"))
        for processes in (busy, idle):
            processes.serve()
            runner = processes.connect("--setup", f"cd {shlex.quote(str(marks))}; {SETUP}")
            until(lambda runner=runner: "enrolled" in runner.errors)
        return trio.run(run_scenario, busy, idle, marks, DEADLINE * scale)
