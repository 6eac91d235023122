"""A server, a runner and ten busy sessions, and the faults that hit them."""

import random
import signal
from collections import Counter

import trio

from compass_runner.client import open_client
from compass_runner.protocol.errors import Code, CompassError

from ..processes import PATIENCE
from ..waiting import eventually
from . import evidence
from .proxy import open_proxy

SESSIONS = 10


class Talker:
    """Keeps one session printing. A prompt resumes it whenever its runner has died."""

    def __init__(self, name, session, runs):
        self._name = name
        self._runs = runs
        self._turn = None
        self.session = session
        self.accepted = {}

    async def talk(self, client, enough):
        """May be cancelled and called again: a prompt is repeated under the same request id."""
        while True:
            name = f"{self._name}-{len(self.accepted)}"
            try:
                if self._turn is None:
                    script = evidence.script(name, self._runs)
                    self._turn = await client.prompt(self.session, script, request_id=name)
                    self.accepted[self._turn] = name
                await client.wait(self.session, self._turn)
                self._turn = None
                if enough.is_set():
                    return
            except CompassError as error:
                if error.code != Code.UNAVAILABLE:
                    raise
                await trio.sleep(0.1)


class Storm:
    def __init__(self, processes, proxy, seed):
        self._processes = processes
        self._proxy = proxy
        self._random = random.Random(seed)
        self._runs = processes.folder / "runs"
        self._runs.touch()
        self._talkers = []
        self._talking = trio.CancelScope()
        self._enough = trio.Event()
        self._spooled = {}
        self._server = self._runner = None
        self.figures = Counter()

    def _client(self):
        return open_client(state_dir=self._processes.state_dir)

    async def _start_server(self):
        self._server = await trio.to_thread.run_sync(self._processes.serve)
        self._proxy.server_port = int(self._server.url.rpartition(":")[2])

    def _start_runner(self):
        token = self._processes.state_dir / "runner.token"
        self._runner = self._processes.connect(
            self._proxy.url, "--token-file", token, "--keepalive", "0.25", "--stop-grace", "1"
        )

    async def _link(self):
        def look():
            assert self._runner.poll() is None, f"the runner exited: {self._runner.errors}"
            return self._proxy.link()

        return await eventually(look, PATIENCE)

    def _ran(self):
        return self._runs.read_text().split()

    async def _all_print_again(self):
        before = len(self._ran())
        await eventually(
            lambda: len({name.split("-")[0] for name in self._ran()[before:]}) == SESSIONS, PATIENCE
        )

    async def _talk(self):
        """A new client for each server, since an old one's backoff would only slow the run."""
        while True:
            with trio.CancelScope() as self._talking:
                await eventually(lambda: self._proxy.server_port, PATIENCE)
                async with self._client() as client, trio.open_nursery() as nursery:
                    for talker in self._talkers:
                        nursery.start_soon(talker.talk, client, self._enough)
                return

    async def _kill(self, child):
        assert child.poll() is None, f"it had exited by itself: {child.errors}"
        await trio.to_thread.run_sync(child.end, signal.SIGKILL)

    async def cut(self):
        (await self._link()).cut()

    async def black_hole(self):
        # With only one direction silent, commits land and their acknowledgements are lost.
        directions = self._random.choice([("up", "down"), ("down",)])
        (await self._link()).black_hole(directions)

    async def kill_server(self):
        self._proxy.server_port = None
        self._talking.cancel()
        await self._kill(self._server)
        await self._start_server()

    async def kill_runner(self):
        await self._kill(self._runner)
        self._proxy.cut_all()
        self._spooled |= evidence.read_spool(self._processes.state_dir)
        self._start_runner()
        if self._random.random() < 0.75:  # Otherwise the next fault meets the recovery.
            await self._all_print_again()

    async def run(self, faults, progress):
        await self._start_server()
        self._start_runner()
        await self._link()
        async with self._client() as client:
            for name in (f"c{number}" for number in range(SESSIONS)):
                await client.provision(name)
                self._talkers.append(Talker(name, await client.start(name), self._runs))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._talk)
            await self._all_print_again()
            deck = []
            for number in range(1, faults + 1):
                kinds = [self.cut, self.black_hole, self.kill_server, self.kill_runner]
                deck = deck or self._random.sample(kinds, len(kinds))
                await trio.sleep(self._random.uniform(0, 0.3))
                await (fault := deck.pop())()
                self.figures[fault.__name__.replace("_", " ")] += 1
                progress(f"{number}/{faults} {fault.__name__}")
            self._enough.set()
            nursery.cancel_scope.relative_deadline = PATIENCE
        assert not nursery.cancel_scope.cancelled_caught, "the last turns never ended"

    async def problems(self):
        """Stop everything gently, and compare the store with the evidence."""
        problems = []
        with trio.fail_after(PATIENCE):
            async with self._client() as client:
                for talker in self._talkers:
                    await client.stop(talker.session)
                for talker in self._talkers:
                    entries = [e async for e in client.transcript(talker.session, follow=True)]
                    problems += evidence.problems_in(
                        talker.session, entries, self._spooled.values(), talker.accepted
                    )
                    self.figures["turns"] += len(talker.accepted)
                    self.figures["entries stored"] += len(entries)
                    self.figures["lines stored"] += sum(
                        e.data["text"].count("\n") for e in entries if e.data["type"] == "output"
                    )
        for file in self._spooled.values():
            self.figures["entries read from a killed runner's spool"] += len(file.entries)
            self.figures["entries unacknowledged when last read"] += file.unacknowledged
        problems += [f"{name} ran {n} times" for name, n in Counter(self._ran()).items() if n > 1]
        for child in (self._runner, self._server):
            if code := await trio.to_thread.run_sync(child.end):
                problems.append(f"{child.args[3]} exited with {code}")
        folder = self._processes.folder
        problems += [f"process {pid} is left" for pid in evidence.processes_in(folder)]
        problems += [f"{path} was set aside" for path in folder.rglob("set-aside/*.spool")]
        logs = folder.glob("stderr-*.log")
        problems += [f"{log} has a traceback" for log in logs if "Traceback" in log.read_text()]
        return problems


def run_storm(folder, faults, seed, progress=lambda line: None):
    """Returns what went wrong, and figures. The seed fixes the faults, but not their timing."""

    async def main(processes):
        async with open_proxy() as proxy:
            storm = Storm(processes, proxy, seed)
            await storm.run(faults, progress)
            return await storm.problems(), storm.figures

    with evidence.open_folder(folder) as processes:
        return trio.run(main, processes)
