"""One worker's part of an attempt at a step: a round, as `stages` describes, and the cleaning up.

`perform` makes the container or reopens the work in it, has the turns taken, and hands the work to
the `Verifier`. If the attempt has ended, `clean_up` then stops whatever still runs, and keeps work
that did not land. The container is removed afterwards.

Any of it may run again, in another process, after a crash at any point. So each part either repeats
harmlessly, or has a request id that comes from the claim.
"""

from functools import partial
from weakref import WeakValueDictionary

from attrs import evolve

from ..protocol.errors import Code, CompassError
from ..protocol.plans import Question, StepResult
from ..protocol.workspaces import Reopened, Workspace
from ..server.runner_api import RunnerApi
from ..store.removals import Removal
from ..store.store import Store
from . import texts
from .evidence import Evidence
from .git_attempt import GitAttempt
from .landing import BranchLock
from .policy.features import FOR_REPAIR
from .retrying import pause_before_retry, retry_transient
from .stages import Phase, Suspension, Wait
from .step_container import StepContainer
from .step_turns import StepTurns
from .verifying import Verifier
from .work import (
    Blocked,
    Claim,
    ContainerLost,
    Ending,
    LimitExceeded,
    Verdict,
    WorkEdited,
    WorkFailed,
)

# A provider's refusals of these kinds pass by themselves.
_PASSING = ("quota", "outage")
_ENDINGS = {
    "runner": Ending.INTERRUPTED,
    **dict.fromkeys(("auth", "billing", *_PASSING), Ending.BLOCKED),
}


class Attempts:
    """Makes an `Attempt` for each claim. Those of one plan share a lock for its branch."""

    def __init__(self, store: Store, runners: RunnerApi) -> None:
        self._store = store
        self._runners = runners
        self._branch_locks = WeakValueDictionary[str, BranchLock]()

    def __call__(self, claim: Claim) -> "Attempt":
        lock = self._branch_locks.setdefault(claim.plan_id, BranchLock())
        return Attempt(self._store, self._runners, claim, lock)


class Attempt:
    """The `StepWork` that does a step on a real runner."""

    def __init__(
        self, store: Store, runners: RunnerApi, claim: Claim, branch_lock: BranchLock
    ) -> None:
        self._claim = claim
        self._stage = claim.stage
        self._container = container = StepContainer(store, runners, claim)
        in_git = claim.options.workspace.repository is not None
        self._git = GitAttempt(store, runners, claim, container) if in_git else None
        self._turns = StepTurns(store, claim, container)
        self._verifier = Verifier(store, claim, container, self._git, branch_lock)
        self._kept = claim.verdict is not None

    async def perform(self) -> Verdict | Suspension:
        """Do the round, starting over after each transient error.

        Any other `CompassError` is raised. If this is cancelled, the agent may still be running and
        the work may have landed. `clean_up` deals with both.
        """
        begun = self._claim.inherited
        while True:
            try:
                return self._with_check_denials(await self._do_round(begun))
            except WorkFailed as failure:
                return self._with_check_denials(await self._repair_or_fail(failure))
            except (Blocked, ContainerLost, LimitExceeded, WorkEdited) as why:
                return Verdict(why.ending, StepResult(ok=False, message=str(why)))
            except CompassError as error:
                if error.code in (Code.WORK_MISSING, Code.PERMISSION_DENIED):
                    return Verdict(Ending.BLOCKED, StepResult(ok=False, message=error.message))
                if not error.code.transient:
                    raise
                await self._container.report_wait(error)
            begun = True
            await pause_before_retry()

    def _with_check_denials(self, outcome: Verdict | Suspension) -> Verdict | Suspension:
        denied = tuple(dict.fromkeys((*outcome.result.denied, *self._verifier.denied)))
        return evolve(outcome, result=evolve(outcome.result, denied=denied))

    async def _do_round(self, begun: bool) -> Verdict | Suspension:
        is_empty = False
        if self._stage.phase == Phase.TURN:
            found = await self._take_turns(begun)
            await self._container.end_peers()
            # The agent was promised an answer, also if its provider has refused it since.
            if found.question and self._can_go_on and (found.end.ok or found.cause in _PASSING):
                return await self._for_an_answer(found.question)
            if not found.end.ok:
                return await self._wait_or_end(found)
            is_empty = found.is_empty and self._claim.agent != "shell"
        elif self._stage.phase == Phase.RESTORE:
            await self._restore_for_check()
        result = await self._turns.add_evidence(StepResult(ok=True))
        outcome = await self._verifier.finish(result, is_empty=is_empty)
        if isinstance(outcome, Suspension):
            await self._container.stop_sessions()
            return outcome
        return Verdict(Ending.DONE, outcome, self._git.contains if self._git else ())

    async def _take_turns(self, begun: bool) -> Evidence:
        """Run the agent's turn, or reattach to it if it may have `begun` already."""
        if not (begun and await self._turns.have_begun()):
            workspace, reopened = None, None
            if self._stage.round or self._stage.kept_branch:
                reopened = await self._reopen()
            else:
                workspace = await self._workspace()
            await self._turns.begin(texts.prompt(self._claim, reopened), workspace, again=begun)
        return await self._turns.follow()

    async def _workspace(self) -> Workspace:
        return await self._git.workspace() if self._git else self._claim.options.workspace

    async def _reopen(self) -> Reopened:
        """Have the container hold the work so far. In the first round, that is kept work."""
        if self._stage.round == 0:
            await self._container.provision(await self._workspace())
        reopened = await self._git.reopen() if self._git else Reopened()
        if reopened.missing and self._stage.round == 0:
            notice = f"{self._stage.kept_branch} is gone, so it begins without that work"
            await self._container.add_event("plan.notice", notice)
        return reopened

    async def _restore_for_check(self) -> None:
        reopened = await self._reopen()
        if reopened.missing or reopened.conflicts:
            self._kept = True  # The container has nothing that is not on that branch.
            raise ContainerLost("its kept work no longer fits the branch, so it needs a turn")

    @property
    def _can_go_on(self) -> bool:
        """Return whether the agent can be given a further turn in this container."""
        return self._claim.agent != "shell" and all(map(self._container.runner_has, FOR_REPAIR))

    async def _wait_or_end(self, found: Evidence) -> Verdict | Suspension:
        """Deal with a turn that has ended badly."""
        result = StepResult(ok=False, message=found.reason)
        if not (found.cause in _PASSING and self._can_go_on):
            return Verdict(_ENDINGS.get(str(found.cause), Ending.FAILED), result)
        suspension = await self._for_another_turn(Wait.PROVIDER, result)
        progressed = "tool_call" in found.types
        return evolve(suspension, retry_after=found.retry_after, progressed=progressed)

    async def _repair_or_fail(self, failure: WorkFailed) -> Verdict | Suspension:
        has_retry = self._claim.failures < self._claim.step.retries
        if failure.repairable and has_retry and self._can_go_on:
            return await self._for_another_turn(Wait.SLOT, failure.result)
        return Verdict(Ending.FAILED, failure.result)

    async def _for_an_answer(self, question: Question) -> Suspension:
        result = StepResult(ok=False, message=texts.asks(question))
        return evolve(await self._for_another_turn(Wait.ANSWER, result), question=question)

    async def _for_another_turn(self, waits_for: Wait, result: StepResult) -> Suspension:
        await self._container.stop_sessions()
        result, reason = await self._turns.add_evidence(result), str(result.message)
        return Suspension(waits_for=waits_for, phase=Phase.TURN, result=result, reason=reason)

    async def clean_up(self, verdict: Verdict) -> tuple[Verdict, Removal | None]:
        """Stop the agent and keep unlanded work. Return the completed verdict, and what to remove.

        If this is cancelled, the claim's next worker repeats it.
        """
        claim = self._claim
        if claim.verdict is not None:
            await self._container.stop_sessions()
        elif verdict.ending == Ending.DONE:
            await self._container.stop_last_session()
        else:
            await self._container.stop_sessions()
            await self._container.end_peers()
            verdict = await self._keep_work(verdict)
            verdict = evolve(verdict, result=await self._turns.add_evidence(verdict.result))
        if verdict.result.kept_container is not None or claim.runner is None:
            return verdict, None
        # If the clone could not be reached, or its turn seemed not to have begun, it may still hold
        # work. Keeping one that has none does nothing.
        unkept = verdict.ending != Ending.DONE and not self._kept
        return verdict, Removal(
            tenant=claim.who.tenant,
            container=claim.container,
            plan_id=claim.plan_id,
            step_id=claim.step.id,
            keep=self._git.keep_command() if self._git and unkept else None,
            runner_id=claim.runner.id,
        )

    async def _keep_work(self, verdict: Verdict) -> Verdict:
        """Keep the work on a branch, or else in its container, and say where in the verdict."""
        container, stage, result = self._container, self._stage, verdict.result
        is_idle = stage.phase == Phase.TURN and not await self._turns.read_after_stop()
        if self._claim.options.workspace.in_place or self._kept or (is_idle and not stage.round):
            return verdict
        if self._git is not None:
            try:
                kept = await retry_transient(partial(container.call, self._git.keep_command()))
                self._kept = True
            except ContainerLost:
                return self._with_reviewed_branch(verdict)
            except CompassError as error:
                if error.message != result.message:
                    notice = f"no branch has its work: {error.message}"
                    await container.add_event("plan.notice", notice)
                if error.code == Code.UNAVAILABLE:  # Its removal will keep the work first.
                    return self._with_reviewed_branch(verdict)
            else:
                if kept.landed is None:
                    return evolve(verdict, result=evolve(result, kept_branch=kept.branch))
                if await self._verifier.lacks_artifacts():
                    notice = (
                        "its work has landed, but it is not done until its artifacts are stored"
                    )
                    await container.add_event("plan.notice", notice)
                    return verdict
                # It was stopped too late, and what lands has been checked.
                checked = self._claim.step.check is not None
                done = StepResult(ok=True, checked=checked, changed=True, commit=kept.landed)
                return Verdict(Ending.DONE, evolve(done, notes=kept.notes))
        return evolve(verdict, result=evolve(result, kept_container=container.name))

    def _with_reviewed_branch(self, verdict: Verdict) -> Verdict:
        """Work that has been put up for approval outlives its container."""
        if self._stage.phase != Phase.LAND or (before := self._claim.result) is None:
            return verdict
        return evolve(verdict, result=evolve(verdict.result, kept_branch=before.kept_branch))
