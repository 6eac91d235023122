"""Nothing gated starts or lands unapproved, the cap holds, and each piece of work lands once."""

import os
import shutil
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given, settings
from trio.testing import MockClock

from compass_runner._nursery import open_service_nursery
from compass_runner.agents.interface import Outcome
from compass_runner.link.calls import new_id
from compass_runner.plans.stages import Phase, Wait
from compass_runner.plans.transactions import stopping
from compass_runner.plans.work import Ending
from compass_runner.protocol import plans as asks
from compass_runner.protocol.workspaces import Workspace
from compass_runner.server import client_handler
from compass_runner.store import claims

from ..cli.repos import git, make_repository
from ..waiting import eventually
from . import overnight
from .parts import open_parts
from .support import ME, open_world, settled, suspension, verdict

EXAMPLES = int(os.environ.get("OVERNIGHT_EXAMPLES", "20"))


class Night:
    """What both worlds share: one plan, a supervisor that can be restarted, and gated turns."""

    def __init__(self, store, server, supervising, ledger, text, options):
        self.store, self.server, self.supervising = store, server, supervising
        self.ledger, self.text, self.options = ledger, text, options
        self.gates = {}

    @asynccontextmanager
    async def running(self):
        async with open_service_nursery() as self.nursery:
            await self.nursery.start(self._supervise)
            self.plan = await self.resume(continued=False)
            await self.settle()
            yield

    async def _supervise(self, task_status):
        self.stop, self.stopped = trio.Event(), trio.Event()
        async with self.supervising():
            task_status.started()
            await self.stop.wait()
        self.stopped.set()

    async def restart(self, *, interrupt):
        self.stop.set()
        await self.stopped.wait()
        if interrupt:
            await self.store.write(stopping.interrupt_all, "")
        await self.nursery.start(self._supervise)

    async def ask(self, request):
        return await client_handler.answer(self.server.api, ME, request, new_id())

    async def resume(self, continued=True):
        given = {"markdown": self.text, "options": self.options, "continued": continued}
        return (await self.ask(asks.SubmitPlan(name="p", origin="p", **given))).plan_id

    async def state(self):
        return (await self.ask(asks.ListPlans(self.plan))).plans[0].state

    async def steps(self):
        return (await self.ask(asks.ReadSteps(self.plan))).steps

    def turning(self):
        return [name for name, gate in self.gates.items() if not gate.over.is_set()]

    def begin_turn(self, name):
        assert name not in self.turning(), f"{name} has two turns at once"
        version = self.ledger.turn(name)
        gate = self.gates[name] = SimpleNamespace(over=trio.Event(), how=None, version=version)
        assert len(self.turning()) <= self.options.max_parallel
        return gate

    def end_turn(self, name, how):
        self.gates[name].how = how
        self.gates[name].over.set()

    async def check_cap(self):
        held = await self.store.read(claims.held, "")
        assert sum(each.parked is None for each in held) <= self.options.max_parallel
        return held


class QuickNight(Night):
    """Its workers follow the stages as real ones do, with dictionaries for containers."""

    def __init__(self, *args):
        super().__init__(*args)
        self.rounds, self.work, self.kept, self.faults = {}, {}, {}, []

    def begin(self, claim):
        async def perform():
            try:
                return await self._perform(claim)
            except AssertionError as fault:  # The supervisor would take it for the step's error.
                self.faults.append(fault)
                raise

        async def clean_up(ended):
            if claim.step.id in self.turning():
                self.end_turn(claim.step.id, "stopped")
            if ended.ending != Ending.DONE and claim.token in self.work:
                self.kept[claim.token] = self.work[claim.token]
                ended = verdict(ended.ending, message="no", kept_branch=claim.token)
            return ended, None

        return SimpleNamespace(perform=perform, clean_up=clean_up)

    async def _perform(self, claim):
        name, stage = claim.step.id, claim.stage
        if stage.phase == Phase.RESTORE:
            self.work[claim.token] = self.kept[stage.kept_branch]
        elif stage.phase == Phase.TURN:
            if claim.request_id not in self.rounds:
                self.rounds[claim.request_id] = self.begin_turn(name)
            turn = self.rounds[claim.request_id]
            await turn.over.wait()
            if turn.how == "refused":
                return suspension(Wait.PROVIDER)
            self.work[claim.token] = f"{turn.version} {turn.how}"
        if "good" not in (work := self.work[claim.token]):
            can_repair = claim.failures < claim.step.retries
            return suspension(Wait.SLOT) if can_repair else verdict(Ending.FAILED)
        if claim.step.approve == "land" and not stage.approved:
            return suspension(Wait.APPROVAL, output=work)
        self.ledger.land(name, work)
        return verdict()

    def shown_for_approval(self, step):
        return step.result.output

    async def wait(self):
        await trio.sleep(6)

    async def settle(self):
        await settled()
        assert not self.faults
        await self.check_cap()


@pytest.mark.slow
@settings(max_examples=EXAMPLES, deadline=None, derandomize=True)
@given(plan=overnight.plans(), day=overnight.days(40))
def test_overnight_on_a_virtual_clock(empty_database, plan, day):
    text, gates, cap = plan

    async def main(database):
        async with open_world(database) as world:

            @asynccontextmanager
            async def supervising():
                async with world.supervisor(begin=night.begin) as supervisor:
                    yield
                    await supervisor.drain(0)

            ledger, options = overnight.Ledger(gates), asks.PlanOptions(agent="x", max_parallel=cap)
            night = QuickNight(world.store, world.server, supervising, ledger, text, options)
            async with night.running():
                await overnight.live(night, ledger, day)

    with tempfile.TemporaryDirectory() as folder:
        database = Path(shutil.copy(empty_database, folder))
        trio.run(main, database, clock=MockClock(autojump_threshold=0))


class RealNight(Night):
    """Its agent writes each version to a file, and the ledger reads the branch."""

    faults = ()
    commits_read = 0

    @asynccontextmanager
    async def launch(self, context):
        async def take_turn(turn):
            name = turn.text.partition("Write ")[2][0]
            try:
                gate = self.begin_turn(name)
            except AssertionError as fault:
                self.faults += (fault,)
                raise
            try:
                await gate.over.wait()
            finally:
                gate.over.set()
            if gate.how == "refused":
                return Outcome("error", None, "429", {"cause": "quota", "retry_after": 0})
            await trio.Path(context.container.workspace, name).write_text(
                f"{gate.version} {gate.how}"
            )
            return Outcome()

        yield SimpleNamespace(take_turn=take_turn)

    def _git(self, *args):
        return git(self.options.workspace.repository, *args)

    def shown_for_approval(self, step):
        return self._git("show", f"{step.result.kept_branch}:{step.id}")

    async def wait(self):
        async def no_step_waits_for_a_provider():
            return self.turning() or all(s.waits_for != "provider" for s in await self.steps())

        await eventually(no_step_waits_for_a_provider)

    async def settle(self):
        async def is_still():
            held, steps = await self.check_cap(), await self.steps()
            busy = [s.id for s in steps if s.state == "running" and s.waits_for is None]
            can_begin = len(busy) < self.options.max_parallel and any(
                s.waits_for == "slot" for s in steps
            )
            is_over = not held and all(s.waits_for is None for s in steps)
            if await self.state() != "running":
                return True
            halted = any(each.halt for each in held)
            return set(busy) == set(self.turning()) and not (can_begin or halted or is_over)

        await eventually(lambda: self.faults or is_still())
        assert not self.faults
        commits = self._git("rev-list", "--reverse", "--ignore-missing", "main..night").split()
        for commit in commits[self.commits_read :]:
            [name] = self._git("show", "--format=", "--name-only", commit).split()
            self.ledger.land(name, self._git("show", f"{commit}:{name}"))
        self.commits_read = len(commits)


@pytest.mark.slow
@pytest.mark.timeout(300)
@settings(max_examples=EXAMPLES // 4, deadline=None, derandomize=True)
@given(plan=overnight.plans(), day=overnight.days(25))
def test_overnight_with_a_real_runner_and_repository(plan, day):
    text, gates, cap = plan

    async def main(folder):
        workspace = Workspace(repository=str(make_repository(folder / "repo")), branch="night")
        options = asks.PlanOptions(agent="actor", max_parallel=cap, workspace=workspace)
        async with open_parts(folder) as parts:
            ledger = overnight.Ledger(gates)
            night = RealNight(parts.store, parts.server, parts.supervising, ledger, text, options)
            async with parts.booted(night), parts.linked(), night.running():
                await overnight.live(night, ledger, day)

    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder))
