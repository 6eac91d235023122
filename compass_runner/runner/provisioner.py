"""Builds containers, and leaves nothing of one that it could not finish.

`provision-cap`: only so many are built at once, and nothing else waits for that.

`bounded-relay`: a build has a deadline, after which it is rolled back and fails like any other.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import trio
from attrs import Factory, define

from ..agents.network import Refusals, open_network
from ..agents.script import run_script
from ..core import ProvisionLimit
from ..engines.interface import Container, Engine
from ..git.workspaces import Workspaces
from ..protocol.commands import Begin, Provision
from ..protocol.errors import Code, CompassError
from ..protocol.limits import MAX_WAITING_PROVISIONS
from ..protocol.workspaces import Workspace
from .artifacts import Artifacts
from .errors import Aborted
from .options import RunnerOptions
from .reporting import Waits
from .source import find_source
from .teardown import Teardowns

_MAX_SETUP_OUTPUT = 2000


@define(eq=False)
class Admission:
    """One provision from its arrival to its end, which is how a `remove` reaches it."""

    scope: trio.CancelScope = Factory(trio.CancelScope)
    waits_for_slot: bool = False
    removed: bool = False


class Provisioner:
    """Admits provisions, and builds each container while it holds a slot."""

    def __init__(
        self, engine: Engine, workspaces: Workspaces, options: RunnerOptions, artifacts: Artifacts
    ) -> None:
        self._artifacts = artifacts
        self._workspaces = workspaces
        self._engine = engine
        self._options = options
        self.teardowns = Teardowns(workspaces)
        self.waits = Waits("slot")
        self.limit = ProvisionLimit(options.max_provisions, time_wait=self.waits.timing)
        self._admissions: dict[str, set[Admission]] = {}
        self._admitted = 0
        self._setup_outputs: dict[str, str] = {}
        # The hosts that each container's set-up was refused, until a session starts there.
        self.setup_refusals: dict[str, list[str]] = {}

    @property
    def running(self) -> int:
        return self.limit.in_use

    @property
    def waiting(self) -> int:
        return self._admitted - self.running

    @contextmanager
    def admit(self, name: str) -> Iterator[Admission]:
        """Count a provision for the block. Do so on arrival, before waiting for the lock."""
        if self.waiting >= MAX_WAITING_PROVISIONS:
            raise CompassError(
                Code.RESOURCE_EXHAUSTED, f"{self.waiting} provisions are waiting; retry later"
            )
        admission = Admission()
        self._admissions.setdefault(name, set()).add(admission)
        self._admitted += 1
        try:
            yield admission
        finally:
            self._admitted -= 1
            self._admissions[name].remove(admission)
            if not self._admissions[name]:
                del self._admissions[name]

    def abort(self, name: str, *, force: bool) -> None:
        """Abort this container's provisions that have to wait for a slot, or with `force` all."""
        for admission in self._admissions.get(name, ()):
            admission.removed = True
            if force or admission.waits_for_slot:
                admission.scope.cancel()

    def take_setup_output(self, name: str) -> str | None:
        """Return the end of what this container's set-up wrote, and forget it.

        It waits here for an answer to carry it, since the link may break before a `begin` ends.
        """
        return self._setup_outputs.pop(name, None)

    async def build(self, command: Provision | Begin, admission: Admission) -> Container:
        """Make the container in a slot. If this fails or is cancelled, nothing is left.

        The caller holds the container's lock already. The other way round, provisions of one
        container would fill every slot while they waited for each other.
        """
        await self.teardowns.finish(command.container_name)
        admission.waits_for_slot = self.limit.full
        if not (admission.removed and admission.waits_for_slot):
            with admission.scope:
                async with self.limit.slot():
                    admission.waits_for_slot = False
                    return await self._make(command)
        doing = "waited for a slot" if admission.waits_for_slot else "was being made"
        raise Aborted(f"removed while it {doing}")

    async def _make(self, command: Provision | Begin) -> Container:
        wanted, limit = command.workspace or Workspace(), self._options.provision_timeout
        plans_setup, restores, outputs = command.setup, command.restore_artifacts, []
        commit = command.commit if isinstance(command, Begin) else None
        waiting_for, refusals = "the engine", Refusals()
        with trio.move_on_after(limit):
            needs_source = wanted.in_place or wanted.copy
            source = await find_source(self._options.source) if needs_source else None
            borrowed = source if wanted.in_place else None
            container = await self._engine.create(command.container_name, borrowed)
            try:
                waiting_for = "its workspace to be cloned or copied"
                await self._workspaces.fill(container, wanted, source, commit)
                if self._options.setup:
                    waiting_for = "the --setup command"
                    script = self._options.setup
                    outputs += [await self._set_up(container, waiting_for, script, {}, refusals)]
                if plans_setup:
                    waiting_for = "the plan's set-up (the `setup` of compass.toml)"
                    script, env = f"set -e; {plans_setup.script}", plans_setup.env
                    outputs += [await self._set_up(container, waiting_for, script, env, refusals)]
                if restores:  # This comes last, since a set-up may clean the folders of a build.
                    waiting_for = "its artifacts to be restored"
                    await self._artifacts.restore(container)
                if self._options.setup or plans_setup or restores:
                    waiting_for = "git to read its workspace"
                    await self._workspaces.note_set_up(container)
                waiting_for = "the engine"
                await container.commit()
            except BaseException:
                await self._roll_back(container)
                raise
            if refused := refusals.take():
                self.setup_refusals[container.name] = refused
            if outputs:
                self._setup_outputs[container.name] = "".join(outputs)[-_MAX_SETUP_OUTPUT:]
            return container
        problem = (
            f"after {limit:g} s, the provision of {command.container_name} was still waiting for"
            f" {waiting_for}; fix what hangs, or raise --provision-timeout"
        )
        raise CompassError(Code.FAILED_PRECONDITION, refusals.added_to(problem))

    async def _set_up(
        self,
        container: Container,
        name: str,
        script: str,
        env: Mapping[str, str],
        refusals: Refusals,
    ) -> str:
        if source := self._options.source:
            env = {**env, "COMPASS_SOURCE": str(source.absolute())}
        async with open_network(container, refusals):
            code, output = await run_script(container, script, env, grace=0)
        if code != 0:
            problem = f"{name} exited with status {code}: {output.strip() or 'it printed nothing'}"
            raise CompassError(Code.FAILED_PRECONDITION, refusals.added_to(problem))
        return output

    async def _roll_back(self, container: Container) -> None:
        with suppress(CompassError):  # The provision's own error is the one to report.
            await self.teardowns.destroy(container, is_rollback=True)
