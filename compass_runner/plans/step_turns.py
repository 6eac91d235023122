"""The turns of one round: ours, and then any that a person has sent to steer the step."""

import math

import trio
from attrs import evolve

from ..protocol.plans import StepResult
from ..protocol.workspaces import Workspace
from ..store import sessions
from ..store.store import Store
from . import evidence
from .evidence import Evidence
from .metering import CostMeter
from .stages import Phase
from .step_container import StepContainer, turn_id
from .work import Claim

# How many seconds to wait for the last entries of a session that has been stopped.
_LAST_ENTRIES = 5


class StepTurns:
    """Runs them in the step's own session, and adds up their evidence."""

    def __init__(self, store: Store, claim: Claim, container: StepContainer) -> None:
        self._store = store
        self._claim = claim
        self._container = container
        self._first = turn_id(claim.request_id)
        # This is set once every turn has ended, or the session has been stopped.
        self.evidence: Evidence | None = None

    async def have_begun(self) -> bool:
        """Return whether the store knows that the runner has accepted our turn."""
        return (await self._container.read_progress(self._claim.session_id, self._first)).accepted

    async def begin(self, text: str, workspace: Workspace | None, *, again: bool) -> None:
        """Send our turn. With a `workspace`, the container is made first."""
        claim = self._claim
        if claim.stage.resumes and claim.stage.round == 0:
            await self._container.recall_session()
        await self._container.begin_turn(
            claim.agent, text, claim.request_id, workspace, again=again
        )

    async def follow(self) -> Evidence:
        """Return once every accepted turn has ended, and the session has stopped.

        Raises as `following.follow` and `CostMeter.check_peers_not_capped` do.
        """
        claim, container, found = self._claim, self._container, None
        stall, cap, meter = math.inf, claim.options.spend_cap, None
        if claim.agent != "shell":
            stall = claim.options.stall_timeout
            meter = None if cap is None else CostMeter(self._store, claim, cap)
        turn: str | None = self._first
        while turn is not None:
            progress = await container.follow("step.working", claim.session_id, turn, stall, meter)
            assert progress.evidence is not None
            if meter is not None:
                await meter.note(turn, progress.evidence.usage.get("cost", 0))
            found = progress.evidence.after(found)
            turn = await container.next_turn(claim.session_id, turn, progress)
        assert found is not None
        self.evidence = found
        if cap is not None and claim.options.max_peers:
            await CostMeter(self._store, claim, cap).check_peers_not_capped()
        return found

    async def add_evidence(self, result: StepResult) -> StepResult:
        """Return the result with the output and the last words of the step's turns.

        Usage and denials are added only for this round's turns, so that each counts once.
        """
        claim, found = self._claim, self.evidence
        if found is None and claim.stage.phase == Phase.TURN:
            return result
        if claim.agent != "shell":
            said = await self._store.read(evidence.closing_message, claim.session_id)
            result = evolve(result, final_message=said)
        if not (result.output or result.check_failed):
            output = (
                found.output
                if found
                else await self._store.read(evidence.last_output, claim.session_id)
            )
            result = evolve(result, output=output)
        if found is None:
            return result
        denied = tuple(dict.fromkeys((*found.denied, *result.denied)))
        return evolve(result, usage=found.usage, currency=found.currency, denied=denied)

    async def read_after_stop(self) -> bool:
        """Gather what evidence a stopped session has, and return false if no turn had begun."""
        claim = self._claim
        if self.evidence is not None:
            return True
        # Only the session's last entry tells for sure that its turn never began.
        with trio.move_on_after(_LAST_ENTRIES):
            progress = await self._container.final_progress(claim.session_id, self._first)
            began = progress.accepted
            while progress.evidence is not None:
                self.evidence = progress.evidence.after(self.evidence)
                if (turn := progress.next_turn) is None:
                    break
                progress = await self._container.read_progress(claim.session_id, turn)
            return began
        # A dead supervisor may have left it never begun.
        await self._store.write(sessions.release_unwritten, claim.session_id)
        return True
