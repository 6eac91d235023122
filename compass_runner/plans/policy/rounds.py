"""Which stage follows another: within an attempt, and from one attempt to the next."""

from attrs import evolve

from ...protocol.plans import StepResult
from ...protocol.steps import PlanStep
from ..stages import AnsweredQuestion, Phase, Stage, Suspension, Wait
from ..work import Ending

# A prompt repeats only so many pieces of feedback, and so many answers.
_FEEDBACK, _ANSWERS = 5, 10


def after_suspension(stage: Stage, suspension: Suspension, now: float) -> Stage:
    """Return the stage with which a claim is parked."""
    stage = evolve(stage, resumes=stage.resumes or stage.phase == Phase.TURN)
    match suspension.waits_for:
        case Wait.PROVIDER:
            is_first = stage.refused_since is None or suspension.progressed
            return evolve(_next_turn(stage), refused_since=now if is_first else stage.refused_since)
        case Wait.SLOT:
            return evolve(_next_turn(stage), failure=suspension.result, has_work=True)
        case Wait.ANSWER:
            return evolve(_next_turn(stage), question=suspension.question)
        case Wait.BRANCH:
            return evolve(stage, phase=suspension.phase, branch_tries=stage.branch_tries + 1)
        case _:
            return evolve(stage, phase=suspension.phase)


def after_feedback(stage: Stage, text: str) -> Stage:
    """Return the stage in which work that waits for approval goes back to its agent."""
    feedback = (*stage.feedback, text)[-_FEEDBACK:]
    return evolve(_next_turn(stage), failure=None, feedback=feedback)


def after_answer(stage: Stage, text: str) -> Stage:
    """Return the stage in which an agent that has asked a question goes on."""
    assert stage.question is not None
    answers = (*stage.answers, AnsweredQuestion(stage.question.text, text))[-_ANSWERS:]
    return evolve(stage, question=None, answers=answers)


def _next_turn(stage: Stage) -> Stage:
    """A turn may change the work, so no approval outlasts one."""
    return evolve(
        stage,
        round=stage.round + 1,
        phase=Phase.TURN,
        approved=False,
        refused_since=None,
        branch_tries=0,
    )


def next_opening(
    step: PlanStep, stage: Stage, ending: Ending, result: StepResult, *, again: bool
) -> Stage:
    """Return how the step's next attempt begins, now that one has ended without being done.

    `again` says that it follows at once. A retry of that kind starts afresh, since the work could
    not be repaired. Any other attempt is offered the work that was kept.
    """
    is_fault = ending in (Ending.FAILED, Ending.KILLED)
    failure = result if is_fault else stage.failure
    if again and is_fault:
        return Stage(feedback=stage.feedback, answers=stage.answers, failure=failure)
    kept = result.kept_branch or stage.kept_branch
    was_checked = stage.phase == Phase.LAND and not is_fault
    return Stage(
        phase=Phase.RESTORE if kept and was_checked and not step.artifacts else Phase.TURN,
        resumes=stage.resumes or was_checked,
        kept_branch=kept,
        failure=failure,
        only_check_failed=ending == Ending.FAILED and result.check_failed,
        feedback=stage.feedback,
        answers=stage.answers,
    )


def revised_opening(opening: Stage, text: str) -> Stage:
    """Return how the next attempt begins, now that a person has given feedback on the last."""
    return evolve(with_turn(opening), resumes=True, feedback=(*opening.feedback, text))


def with_turn(opening: Stage) -> Stage:
    """Return an opening that has a turn, whatever later becomes of the step's check."""
    return evolve(opening, phase=Phase.TURN, only_check_failed=False)


def first_stage(
    step: PlanStep, opening: Stage, *, in_place: bool, can_repair: bool, has_history: bool
) -> Stage:
    """Return as much of `opening` as the step and its runner can use."""
    if not can_repair or (step.agent == "shell" and opening.phase == Phase.TURN):
        opening = Stage(
            fallback=opening.fallback,
            failure=opening.failure,
            feedback=opening.feedback,
            answers=opening.answers,
        )
    return evolve(
        opening,
        resumes=opening.resumes and has_history,
        has_work=opening.kept_branch is not None or (in_place and opening.failure is not None),
    )
