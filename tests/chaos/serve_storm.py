"""Plans on `serve` and `connect`, and the faults that hit either side or the link between them."""

import signal
import subprocess
from contextlib import suppress

import trio

from compass_runner.protocol.plans import PlanOptions
from compass_runner.protocol.workspaces import Workspace

from ..processes import PATIENCE
from ..waiting import eventually
from .plan_storm import STEPS_AT_ONCE, STOP_GRACE, PlanStorm
from .proxy import open_proxy

_KEEPALIVE = ("--keepalive", "0.25")
_MOST_PLANS = 6
# Containers may be removed after their plan has ended, but within this many seconds.
_CLEAN_UP = 15


class ServeStorm(PlanStorm):
    name = "serve"

    async def run(self, faults):
        # The plans that are not done, and those of them that a killed server's claims hold up.
        self._open, self._held_up = {}, set()
        async with open_proxy(patient=True) as self._proxy:
            await self._start_server()
            self._start_runner()
            await super().run(faults)

    def faults(self):
        light = {self.cut_link: 5, self.black_hole_link: 3, self.freeze_server: 3}
        light |= {self.freeze_runner: 3, self.kill_server: 1, self.terminate_server: 1}
        heavy = {self.kill_runner: 3, self.terminate_runner: 2, self.lose_runner: 1}
        light, heavy = self.deal(light), self.deal(heavy)
        while True:
            # A runner redials ever more slowly, and only a new one begins afresh.
            yield from (next(light), next(light), next(light), next(heavy))

    async def _start_server(self):
        flags = ("--lost-after", "3", "--max-parallel", "100", *_KEEPALIVE, "-v")
        self._server = await trio.to_thread.run_sync(self.processes.serve, *flags)
        self._proxy.server_port = int(self._server.url.rpartition(":")[2])
        self.note(f"{self._server.log.name} is the server")

    def _start_runner(self):
        token = self.processes.state_dir / "runner.token"
        flags = ("--token-file", token, "--drain-timeout", "0.2", *_KEEPALIVE, *STOP_GRACE)
        self._runner = self.processes.connect(self._proxy.url, *flags, stdout=subprocess.DEVNULL)
        self.note(f"{self._runner.log.name} is the runner")

    async def _link(self):
        def look():
            for child in (self._server, self._runner):
                assert child.poll() is None, f"{child.log} exited by itself: {child.errors}"
            return self._proxy.link()

        return await eventually(look, PATIENCE)

    async def _submit(self, client, name, continued=False):
        workspace = Workspace(repository=str(self.repository), branch=f"compass/{name}")
        options = PlanOptions(workspace=workspace, max_parallel=STEPS_AT_ONCE)
        plan = await client.submit_plan(
            name, markdown=self.markdown(name), options=options, origin=name, continued=continued
        )
        self._open[name] = plan.plan_id
        self.note(f"{name} is {'continued' if continued else 'submitted'} as {plan.plan_id}")

    async def _follow_plans(self, client):
        """Forget the plans that are done, and continue those that have failed."""
        for name, plan_id in list(self._open.items()):
            [plan] = await client.list_plans(plan_id)
            if plan.state == "done":
                del self._open[name]
            elif plan.state != "running":
                self.figures["plans continued"] += 1
                await self._submit(client, name, continued=True)

    async def keep_busy(self):
        await self._link()
        with trio.fail_after(PATIENCE):
            async with self.client() as client:
                await self._follow_plans(client)
                # A killed server's steps wait 10 s for the next, so other plans meet the faults.
                while len(self._open.keys() - self._held_up) < 2 and len(self._open) < _MOST_PLANS:
                    await self._submit(client, self.new_plan())

    async def finish(self):
        async def all_done():
            await self._link()
            await self._follow_plans(client)
            await trio.sleep(0.2)
            return not self._open

        async with self.client() as client:
            await eventually(all_done, 2 * PATIENCE)
        # We look while the runner still runs, since it ends every process when it exits.
        with suppress(trio.TooSlowError):
            await eventually(lambda: not self.leftovers(self._server, self._runner), _CLEAN_UP)
        self.problems += self.leftovers(self._server, self._runner)
        await self._terminate(self._runner)
        await self._terminate(self._server)
        self.problems += self.leftovers()

    async def _terminate(self, child):
        child.send_signal(signal.SIGTERM)
        if code := await self.exited(child):
            self.problems.append(f"{child.log} exited with {code} after SIGTERM")

    async def cut_link(self):
        (await self._link()).cut()

    async def black_hole_link(self):
        directions = self.random.choice([("up", "down"), ("down",), ("up",)])
        (await self._link()).black_hole(directions)

    async def freeze_server(self):
        await self.freeze(self._server)

    async def freeze_runner(self):
        await self.freeze(self._runner)

    async def kill_server(self):
        self._proxy.server_port = None
        self._held_up = set(self._open)
        await self.kill(self._server)
        await self._start_server()

    async def terminate_server(self):
        self._proxy.server_port = None
        await self._terminate(self._server)
        await self._start_server()

    async def kill_runner(self):
        await self.kill(self._runner)
        self._replace_runner()

    async def terminate_runner(self):
        await self._terminate(self._runner)
        self._replace_runner()

    def _replace_runner(self):
        self._proxy.cut_all()
        self.remember_spool()
        self._start_runner()

    async def lose_runner(self):
        """Keep the runner away until the server has given it up, and then let it return."""
        how = self.random.choice(["cut off", "frozen", "killed"])
        self.note(f"the runner is {how}")
        port, self._proxy.server_port = self._proxy.server_port, None
        if how == "frozen":
            self._runner.send_signal(signal.SIGSTOP)
        elif how == "killed":
            await self.kill(self._runner)
        self._proxy.cut_all()

        async def is_lost():
            await trio.sleep(0.1)
            return [runner.state for runner in await client.runners()] == ["lost"]

        async with self.client() as client:
            await eventually(is_lost, PATIENCE)
        self._proxy.server_port = port
        if how == "frozen":
            self._runner.send_signal(signal.SIGCONT)
        elif how == "killed":
            self._replace_runner()
