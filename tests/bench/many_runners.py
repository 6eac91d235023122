"""One server, a big fleet, and a restart: `python -m tests.bench.many_runners [RUNNERS EACH]`.

The server is a real `serve`. The runners are tasks in this process, with no containers or agents,
but with real websockets, the real protocol and the real backoff.
"""

import argparse
import json
import logging
import os
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import trio

from compass_runner._nursery import open_service_nursery
from compass_runner.cli.this_process import raise_open_files_limit
from compass_runner.client import open_client
from compass_runner.link.dial import dial
from compass_runner.link.link import Link
from compass_runner.link.redial import redial
from compass_runner.protocol import calls, commands, frames
from compass_runner.protocol.tokens import new_token
from compass_runner.store import tokens
from compass_runner.store.database import Database

from ..processes import open_processes
from ..waiting import eventually

AT_ONCE = 50
# Two rounds of pings.
IDLE = 20
PATIENCE = 300
TURN = ("prompt", "output", "turn_end")


class SimulatedRunner:
    def __init__(self, name):
        self.name = name
        self.token = new_token(name)
        self.enrolls = 0
        self.disowned = []
        self._containers = set()
        self._sessions = {}
        self._written = {}

    async def run(self, url):
        await redial(partial(dial, url, frames.RUNNER_PATH, self.token), self._serve)

    async def _serve(self, transport):
        link = Link(transport, frames.RUNNER)
        await link.serve(partial(self._obey, link), partial(self._enroll, link))

    async def _enroll(self, link):
        has = tuple(self._containers), tuple(self._sessions.values()), tuple(self._sessions)
        enrolled = await link.call(calls.Enroll(self.name, "boot", ("batch",), *has))
        link.allow_batches()
        self.disowned += enrolled.disowned
        self.enrolls += 1

    async def _obey(self, link, asked):
        match asked.body:
            case commands.Provision(container):
                self._containers.add(container)
                link.reply(asked, commands.Provisioned(container))
            case commands.Start(container, session):
                ready = commands.SessionStatus(session, container, commands.State.READY)
                self._sessions[session], self._written[session] = ready, 0
                link.reply(asked, commands.Started(session))
            case commands.Status():
                link.reply(asked, commands.Statuses(tuple(self._sessions.values())))
            case commands.Prompt(session, text):
                link.reply(asked, commands.Prompted(asked.id))
                entries = self._turn(session, asked.id, text)
                await link.call(calls.CommitTranscript(session, entries), bulk=True)
            case other:
                raise AssertionError(f"{self.name} did not expect {other}")

    def _turn(self, session, turn, text):
        bodies = (
            {"text": text},
            {"stream": "stdout", "text": text},
            {"stop_reason": "end_turn", "exit_code": 0},
        )
        entries = []
        for kind, body in zip(TURN, bodies, strict=True):
            seq = self._written[session] = self._written[session] + 1
            entry = json.dumps({"type": kind, "turn_id": turn, **body})
            entries.append(calls.NewEntry(seq, entry, f"key-{seq}", False))
        return tuple(entries)


def cpu_of(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def report(what, server, since, cpu_before=0):
    wall, cpu = time.perf_counter() - since, cpu_of(server.pid) - cpu_before
    status = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    now, peak = (
        next(int(line.split()[1]) for line in status if line.startswith(name)) / 1024
        for name in ("VmRSS", "VmHWM")
    )
    print(
        f"{what:44}{wall:6.1f} s; server: {cpu:5.1f} s CPU ({cpu / wall:4.0%}),"
        f" {now:.0f} MiB RSS, peak {peak:.0f}",
        flush=True,
    )


@contextmanager
def measured(what, server):
    since, cpu = time.perf_counter(), cpu_of(server.pid)
    with trio.fail_after(PATIENCE):
        yield
    report(what, server, since, cpu)


async def for_each(items, work):
    async def worker(queue):
        for item in queue:
            await work(item)

    queue = iter(items)
    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(worker, queue)


async def take_turn(client, session):
    assert (await client.wait(session, await client.prompt(session, "hello"))).ok


async def measure(processes, fleet, each, serve):
    sessions = []

    def enrolled(times):
        return eventually(lambda: all(runner.enrolls >= times for runner in fleet), PATIENCE)

    async def begin(client, place):
        runner, container = place
        await client.provision(container, runner=runner)
        sessions.append(await client.start(container))

    async def check_status(client, turns):
        found = {one.session_id: (one.state, one.entries) for one in await client.status()}
        assert found == dict.fromkeys(sessions, ("READY", turns * len(TURN)))

    server = await trio.to_thread.run_sync(serve)
    async with open_service_nursery() as nursery:
        with measured(f"{len(fleet)} runners enroll", server):
            for runner in fleet:
                nursery.start_soon(runner.run, server.url)
            await enrolled(1)
        async with open_client(state_dir=processes.state_dir) as client:
            places = [(runner.name, f"{runner.name}-{n}") for n in range(each) for runner in fleet]
            with measured(f"{len(places)} sessions start", server):
                await for_each(places, partial(begin, client))
            with measured("a turn in each", server):
                await for_each(sessions, partial(take_turn, client))
        with measured("idle", server):
            await trio.sleep(IDLE)
        assert all(runner.enrolls == 1 for runner in fleet), "a link broke before the restart"

        killed_at = time.perf_counter()
        await trio.to_thread.run_sync(server.end, signal.SIGKILL)
        same_port = partial(serve, listen=server.url.removeprefix("ws://"))
        server = await trio.to_thread.run_sync(same_port)
        report("from SIGKILL until it listens again", server, killed_at)
        await enrolled(2)
        report("from SIGKILL until all have enrolled again", server, killed_at)

        assert not any(runner.disowned for runner in fleet)
        async with open_client(state_dir=processes.state_dir) as client:
            with measured("status: every session is intact", server):
                await check_status(client, turns=1)
            with measured("another turn in each", server):
                await for_each(sessions, partial(take_turn, client))
            await check_status(client, turns=2)
    assert "Traceback" not in server.errors, server.errors


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.many_runners")
    parser.add_argument("runners", type=int, nargs="?", default=500)
    parser.add_argument("each", type=int, nargs="?", default=10, help="sessions on each runner")
    parser.add_argument("--db", help="the URL of an empty database, instead of SQLite")
    options = parser.parse_args()
    raise_open_files_limit()
    logging.getLogger("compass_runner.link.redial").setLevel(logging.ERROR)
    fleet = [SimulatedRunner(f"r{n}") for n in range(options.runners)]

    def admit(db):
        for runner in fleet:
            tokens.create(db, runner.token, tokens.Identity(runner_id=runner.name))

    with tempfile.TemporaryDirectory() as folder, open_processes(Path(folder)) as processes:
        processes.state_dir.mkdir(mode=0o700)
        database = Database(options.db or processes.state_dir / "compass.db")
        database.write(admit)
        database.close()
        serve = partial(processes.serve, *(("--db", options.db) if options.db else ()))
        trio.run(measure, processes, fleet, options.each, serve)


if __name__ == "__main__":
    sys.exit(main())
