"""What an attempt asks of git: the plan's branch, a workspace on it, a merge and a landing.

`done-stays-done`: each of these commands names the commits of the steps that have finished, and the
runner refuses it if the branch lacks their work.
"""

import itertools
from collections.abc import Callable
from functools import partial

from attrs import evolve

from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..protocol.workspaces import (
    Diffstat,
    Keep,
    Land,
    Merge,
    Merged,
    Merging,
    Reopen,
    Reopened,
    ReserveBranch,
    Workspace,
)
from ..server.runner_api import RunnerApi
from ..store import plans
from ..store.store import Store
from . import retrying, texts
from .stages import Phase
from .step_container import StepContainer
from .transactions import submitting
from .work import Blocked, Claim, WorkEdited


class BranchUnavailable(Exception):
    """The plan's branch is checked out, or its repository does not answer."""

    def __init__(self, message: str, phase: Phase) -> None:
        super().__init__(message)
        self.phase = phase


class GitAttempt:
    """The git commands of one claim."""

    def __init__(
        self, store: Store, runners: RunnerApi, claim: Claim, container: StepContainer
    ) -> None:
        self._store = store
        self._runners = runners
        self._claim = claim
        self._container = container
        # The commits that the last merge is known to contain.
        self.contains: tuple[str, ...] = ()
        # What the runner has said about the last merge and its check.
        self.notes: tuple[str, ...] = ()
        self.diffstat: Diffstat | None = None
        self.changed: bool | None = None
        if claim.stage.phase == Phase.LAND and (before := claim.result) is not None:
            self.notes, self.diffstat, self.changed = before.notes, before.diffstat, before.changed

    async def workspace(self) -> Workspace:
        """Return the container's workspace, first reserving the plan's branch if it has none."""
        claim = self._claim
        workspace, branch = claim.options.workspace, claim.branch
        if branch is None:
            # The server runs it, so that the steps that begin together share one branch.
            reserve = partial(self._reserve_branch, await self._container.runner_id())
            try:
                workspace, branch = await self._runners.run_shared(
                    ("branch", claim.plan_id), reserve
                )
            except CompassError as error:
                if error.code.transient:
                    raise
                raise Blocked(error.message) from None
        return evolve(workspace, branch=branch, holds=claim.holds, since=claim.since)

    async def _reserve_branch(self, runner_id: str) -> tuple[Workspace, str]:
        store, claim, wanted = self._store, self._claim, self._claim.options.workspace
        while (plan := await store.read(plans.get, claim.plan_id)).branch is None:
            if (wanted.base or wanted.exact) and not self._container.runner_has("branches"):
                raise CompassError(
                    Code.UNIMPLEMENTED,
                    f"the runner {runner_id} is too old for --base and --branch; upgrade it",
                )
            reserved = await self._runners.call(runner_id, ReserveBranch(wanted, claim.plan_id))
            await store.write(submitting.set_branch, claim.plan_id, reserved)
        return plans.options(plan).workspace, plan.branch

    async def reopen(self) -> Reopened:
        """Put the work so far, or the kept work of an earlier attempt, on the branch's tip."""
        claim = self._claim
        holds = await self._store.read(plans.holds, claim.plan_id)
        kept = None if claim.stage.round else claim.stage.kept_branch
        return await self._container.call(Reopen(claim.container, holds, kept))

    async def merge(self, summary: str) -> Merged:
        """Merge the work with the branch's tip. `summary` is for the commit's message."""
        claim = self._claim
        merge = partial(Merge, claim.container, claim.key, texts.commit_message(claim), summary)
        merge = partial(merge, artifacts=claim.step.artifacts)
        merged, holds = await self._until_answered(merge, Phase.CHECK)
        # If an earlier merge has landed, we cannot tell what that one contained.
        self.contains = () if merged.outcome == Merging.LANDED else holds
        self.notes, self.diffstat = merged.notes, merged.diffstat
        self.changed = merged.outcome != Merging.NO_CHANGES
        return merged

    async def land(self) -> str | None:
        """Land the last merge and return its commit, or return None if the branch has moved."""
        claim = self._claim
        land = partial(Land, claim.container, can_wait=True, checked=claim.step.check is not None)
        shown = texts.kept_branch(claim) if claim.stage.approved else None
        land = partial(land, drop_kept=tuple(filter(None, (claim.stage.kept_branch, shown))))
        landed, _ = await self._until_answered(land, Phase.LAND)
        if landed.edited:
            raise WorkEdited("its work was changed on its kept branch, and needs a new approval")
        self.notes += landed.notes
        return landed.commit

    def keep_command(self) -> Keep:
        claim = self._claim
        return Keep(
            claim.container, claim.key, texts.commit_message(claim), texts.kept_branch(claim)
        )

    async def _until_answered(
        self, command: Callable[[tuple[str, ...]], Request[R]], phase: Phase
    ) -> tuple[R, tuple[str, ...]]:
        """Repeat just this command after each transient error, so that no check runs again.

        Returns its result, and the commits that it required. If it is the repository that is
        unavailable, this raises `BranchUnavailable`, for the attempt to go on later from `phase`.
        """
        for failures in itertools.count(1):
            try:
                holds = await self._store.read(plans.holds, self._claim.plan_id)
                return await self._container.call(command(holds)), holds
            except CompassError as error:
                if not error.code.transient:
                    raise
                if error.code == Code.UNAVAILABLE and self._container.is_reachable:
                    raise BranchUnavailable(error.message, phase) from None
                await self._container.report_wait(error)
            await retrying.pause_before_retry(failures)
        raise AssertionError("unreachable")
