"""Plans under plain `run`, and the faults that hit that one process."""

import signal
import subprocess
from contextlib import suppress

import trio

from ..processes import PATIENCE
from ..waiting import eventually
from .plan_evidence import processes_left
from .plan_storm import STEPS_AT_ONCE, STOP_GRACE, PlanStorm

# The most runs in a row that may end with no fault.
_MOST_RUNS = 5


class LocalStorm(PlanStorm):
    name = "run"

    def __init__(self, *args):
        super().__init__(*args)
        self._child = None
        # The plan that is not done yet, and whether its next run continues it.
        self._plan, self._continued = None, False
        # Whether the last run has finished its plan with no signal, and so has cleaned up.
        self._is_tidy = False
        self._start_up_seconds = 1

    def faults(self):
        weights = {self.kill_run: 8, self.ctrl_c: 5, self.ctrl_c_twice: 6, self.freeze_run: 12}
        weights |= {self.kill_and_replace_run: 1, self.kill_run_as_it_starts: 2}
        for fault in self.deal(weights):
            if fault == self.kill_run_as_it_starts:  # Give it something to recover.
                yield self.kill_run
            yield fault

    def _start(self):
        if self._plan is None:
            self._plan, self._continued = self.new_plan(), False
        path = self.processes.folder / f"{self._plan}.md"
        path.write_text(self.markdown(self._plan))
        flags = ["--max-parallel", str(STEPS_AT_ONCE), *STOP_GRACE, "-v"]
        flags += ["--continue"] if self._continued else []
        self._child = self.processes.spawn("run", path, *flags, stdout=subprocess.DEVNULL)
        self.note(f"{self._child.log.name} runs {self._plan} {' '.join(flags)}")
        self.figures["plans continued"] += self._continued

    def _has_begun(self):
        return any(f"plan {how}" in self._child.errors for how in ("started", "continued"))

    async def _collect(self, *signals):
        """Wait for `run` to exit, perhaps by one of these signals."""
        code = await self.exited(self._child)
        if code not in (0, 1, *(-each for each in signals)):
            self.problems.append(f"{self._child.log} exited with {code}")
        self._continued |= self._has_begun()
        self._child = None
        self.remember_spool()
        if code == 0:
            self._plan = None
        # We look now, since a later run would remove what this one has left.
        self._is_tidy = code == 0 and not signals
        if self._is_tidy:
            self.problems += self.leftovers()
        elif code != -signal.SIGKILL:  # After Ctrl-C, only files may wait for the next run.
            with suppress(trio.TooSlowError):
                await eventually(lambda: not list(processes_left(self.processes.folder)), 2)
            self.problems += processes_left(self.processes.folder)

    async def keep_busy(self):
        if self._child and self._child.poll() is not None:
            await self._collect()
        if self._child is None:
            began = trio.current_time()
            self._start()
            await eventually(lambda: self._child.poll() is not None or self._has_begun(), PATIENCE)
            assert self._has_begun(), f"{self._child.log} did not begin: {self._child.errors}"
            self._start_up_seconds = trio.current_time() - began

    async def before(self, fault, phase):
        if fault == self.kill_run_as_it_starts:
            self._start()
            await trio.sleep(self._start_up_seconds * self.random.uniform(0.7, 1))
            return {"start-up"}
        for _ in range(_MOST_RUNS):
            await self.keep_busy()
            if self.random.random() < 0.5:  # Otherwise few steps would ever end.
                await self._one_more_step()
            met = await super().before(fault, phase)
            if self._child.poll() is None:  # Otherwise its plan has ended, and we take the next.
                return met
        raise AssertionError("each run ends before a fault can hit it")

    async def _one_more_step(self):
        child, before = self._child, self._child.errors.count("] done")
        await eventually(
            lambda: child.errors.count("] done") > before or child.poll() is not None, PATIENCE
        )

    async def finish(self):
        for _ in range(_MOST_RUNS):
            if self._child or not self._is_tidy:
                if self._child is None:
                    self._start()
                await self._collect()
        self.problems += self.leftovers()

    async def freeze_run(self):
        await self.freeze(self._child)

    async def kill_run(self):
        self._child.send_signal(signal.SIGKILL)
        await self._collect(signal.SIGKILL)

    async def kill_run_as_it_starts(self):
        await self.kill_run()

    async def kill_and_replace_run(self):
        await self.kill_run()
        self._continued = False

    async def ctrl_c(self):
        self._child.send_signal(signal.SIGINT)
        await self._collect(signal.SIGINT)

    async def ctrl_c_twice(self):
        self._child.send_signal(signal.SIGINT)
        await trio.sleep(self.random.uniform(0.005, 0.15))
        await self.ctrl_c()
