"""`verified-done`: takes a step's work from the end of its turns to the plan's branch.

The work is merged with the branch's tip and checked there. Its artifacts are stored, and a person
approves it if the step asks for that. Only then does it land.
"""

from collections.abc import Awaitable, Callable

from attrs import evolve

from ..link.calls import new_id
from ..protocol.artifacts import SaveArtifacts
from ..protocol.errors import Code, CompassError
from ..protocol.plans import StepResult
from ..protocol.workspaces import Merged, Merging
from ..store import artifacts
from ..store.store import Store
from . import texts
from .git_attempt import BranchUnavailable, GitAttempt
from .landing import BranchLock, land_in_turn
from .retrying import pause_before_retry
from .stages import TO_LAND, Phase, Suspension, Wait
from .step_container import StepContainer, turn_id
from .work import Claim, ContainerLost, LimitExceeded, WorkFailed

_EMPTY = "its agent's turn had no message, no tool call and no change"


class Verifier:
    """Verifies and lands the work of one round. Its methods raise `WorkFailed` for bad work."""

    def __init__(
        self,
        store: Store,
        claim: Claim,
        container: StepContainer,
        git: GitAttempt | None,
        branch_lock: BranchLock,
    ) -> None:
        self._store = store
        self._claim = claim
        self._step = claim.step
        self._container = container
        self._git = git
        self._branch_lock = branch_lock
        self._needs_approval = claim.step.approve == "land" and not claim.stage.approved
        # The hosts that the last check was not allowed to reach.
        self.denied: tuple[str, ...] = ()

    async def finish(self, result: StepResult, *, is_empty: bool) -> StepResult | Suspension:
        """Return the result of work that is done, or else what the work must wait for.

        `result` is that of the turns. `is_empty` says that they fail unless they changed a file.
        """
        result = evolve(result, ok=True, checked=self._step.check is not None)
        if (git := self._git) is None:
            if self._claim.stage.phase != Phase.LAND:
                await self._check()
                await self._save_artifacts()
            return self._awaiting_approval(result) if self._needs_approval else result

        async def merge_and_check() -> Merged:
            return await self._merge_and_check(git, result.final_message or "", is_empty)

        try:
            return await self._land(git, result, merge_and_check)
        except BranchUnavailable as why:
            result = evolve(result, changed=git.changed, notes=git.notes, diffstat=git.diffstat)
            return Suspension(
                waits_for=Wait.BRANCH, phase=why.phase, result=result, reason=str(why)
            )
        except CompassError as error:
            if error.code == Code.FAILED_PRECONDITION:  # The work or the repository is at fault.
                raise WorkFailed(error.message) from None
            raise

    async def _land(
        self, git: GitAttempt, result: StepResult, merge_and_check: Callable[[], Awaitable[Merged]]
    ) -> StepResult | Suspension:
        merged = None
        if self._claim.stage.phase == Phase.LAND:
            merged = Merged(Merging.MERGED if git.changed else Merging.NO_CHANGES)
        elif self._needs_approval:
            merged = await merge_and_check()
            if merged.outcome != Merging.LANDED:
                return await self._show_for_approval(git, result)
        # Like a check, an upload is slow, and so is done before the step queues for the branch.
        is_slow = result.checked or bool(self._step.artifacts)
        commit = await land_in_turn(
            self._branch_lock, merge_and_check, git.land, has_check=is_slow, merged=merged
        )
        if commit is None and result.checked:
            await git.land()  # This lands nothing, but sees what became of the branch.
        return evolve(
            result,
            changed=commit is not None,
            commit=commit,
            notes=git.notes,
            diffstat=git.diffstat if commit else None,
        )

    async def _show_for_approval(self, git: GitAttempt, result: StepResult) -> Suspension:
        """Put the work on a branch of its own, where it can be read even if its runner is away."""
        kept = await self._container.call(git.keep_command())
        result = evolve(result, changed=git.changed, kept_branch=kept.branch)
        return self._awaiting_approval(evolve(result, notes=git.notes, diffstat=git.diffstat))

    def _awaiting_approval(self, result: StepResult) -> Suspension:
        return Suspension(waits_for=Wait.APPROVAL, phase=Phase.LAND, result=result, reason=TO_LAND)

    async def _merge_and_check(self, git: GitAttempt, summary: str, is_empty: bool) -> Merged:
        """Merge with the branch's tip and check the result, unless the work has already landed."""
        await self._container.stop_sessions()  # No process may change what is checked.
        merged = await git.merge(summary)
        if merged.outcome == Merging.CONFLICT:
            files = ", ".join(merged.conflicts[:20])
            raise WorkFailed(
                f"its work conflicts with what has landed, in {files}", repairable=True
            )
        if merged.outcome == Merging.NO_CHANGES and is_empty:
            raise WorkFailed(_EMPTY)
        if merged.outcome != Merging.LANDED or await self.lacks_artifacts():
            await self._check()
        await self._save_artifacts()
        return merged

    async def lacks_artifacts(self) -> bool:
        """Return whether the step has artifacts that this attempt has yet to store."""
        if not self._step.artifacts:
            return False
        return await self._store.read(artifacts.stored_by, self._claim.token) is None

    async def _save_artifacts(self) -> None:
        """Have the artifacts stored, once. Only that is repeated after a transient error."""
        container, failures = self._container, 0
        while await self.lacks_artifacts():
            await container.stop_sessions()
            try:
                await container.call(SaveArtifacts(container.name, self._step.artifacts))
                return
            except CompassError as error:
                if error.code == Code.FAILED_PRECONDITION:
                    raise WorkFailed(error.message) from None
                if error.code == Code.UNIMPLEMENTED:
                    raise ContainerLost(
                        "its runner no longer has the `artifacts` feature"
                    ) from None
                if not error.code.transient:
                    raise
                await container.report_wait(error)
            failures += 1
            await pause_before_retry(failures)

    async def _check(self) -> None:
        if self._step.check is None:
            return
        container, request_id = self._container, new_id()
        await container.stop_sessions()
        session_id = await container.begin_turn("shell", texts.script(self._step.check), request_id)
        try:
            progress = await container.follow("step.checking", session_id, turn_id(request_id))
        except LimitExceeded as why:
            raise WorkFailed(str(why), repairable=True, in_check=True) from None
        found = progress.evidence
        assert found is not None
        self.denied = found.denied
        if found.cause == "runner":  # The work is still there, so only the check is repeated.
            raise CompassError(Code.UNAVAILABLE, found.reason)
        if not found.end.ok:
            message = f"its check failed ({found.reason})"
            raise WorkFailed(message, found.output, repairable=True, in_check=True)
