"""Writes the texts of a step: its prompt, its commit message, its kept branch's name and notes."""

import re
from collections.abc import Iterator, Sequence

from ..protocol.limits import MAX_PROMPT_BYTES, KiB
from ..protocol.plans import Question
from ..protocol.text import abbreviate
from ..protocol.workspaces import Reopened
from .stages import Phase, Stage
from .work import Claim, Inputs

# Inputs take at most this many bytes of a prompt, and less if the rest leaves less.
_INPUTS_IN_PROMPT = 64 * KiB
_INPUTS_BEGIN = (
    "This step follows others. Here is the final message, or the end of the output, of each:"
)
_AGAIN = "You have worked on this step before. Here it is again, and then what is new."
_HAS_WORK = "Its changes are in your workspace. Keep what is right in them, and finish the step."
_CONFLICTS = (
    "Other work has landed meanwhile, and is in your workspace too. Resolve the conflicts in these"
    " files, keeping what both sides meant, and leave no conflict markers:"
)
_MOST_CONFLICTS, _MOST_NAMES = 100, 10
_REFUSED = (
    "The last turn was cut short by an error of the model's provider. Whatever it did is in your"
    " workspace, so go on from there."
)
_INPUTS_CUT = "There is no room here for those of the other steps that it follows."


def script(command: str) -> str:
    """Make a command stop at its first error. It gains no line, so line numbers stay right."""
    return f"set -e; {command}"


def prompt(claim: Claim, reopened: Reopened | None = None) -> str:
    """Return what the step's agent is asked, with what has become of its earlier work.

    Every prompt has the whole step, since not every agent remembers its earlier turns.
    """
    step, stage = claim.step, claim.stage
    if step.run is not None:
        return script(step.run)
    if step.agent == "shell":  # A prompt from the command line is already a script.
        return step.text
    parts = [_AGAIN] if stage.resumes else []
    if claim.context:
        parts += ["This is one step of a plan. The plan's own notes:", claim.context]
        parts.append("Do only this step:")
    parts += [step.text, *_news(stage, reopened or Reopened())]
    text = "\n\n".join(parts)
    room = min(_INPUTS_IN_PROMPT, MAX_PROMPT_BYTES - len(text.encode()))
    return text + _inputs(claim.inputs, room)


def _news(stage: Stage, reopened: Reopened) -> Iterator[str]:
    has_work = stage.has_work and not reopened.missing
    if stage.feedback:
        yield "A person has reviewed the work on this step, and asks for this:"
        yield from stage.feedback
    if failure := stage.failure:
        yield f"An earlier attempt at this step failed: {failure.message}."
        yield _HAS_WORK if has_work else "Its changes are not in your workspace."
        if failure.output:
            # A prompt may become an argument of a process, which cannot hold a NUL.
            yield from ("The end of the output was:", failure.output.replace("\0", ""))
    elif has_work:
        yield f"An earlier attempt at this step did not finish. {_HAS_WORK}"
    if reopened.conflicts:
        yield _CONFLICTS + "".join(f"\n- {path}" for path in reopened.conflicts[:_MOST_CONFLICTS])
    if stage.refused_since is not None:
        yield _REFUSED
    for answer in stage.answers:
        yield from ("You asked a person:", answer.question, "The answer is:", answer.text)


def asks(question: Question) -> str:
    """Return why a step waits for an answer, as one line for the user."""
    options = f" ({' / '.join(question.options)})" if question.options else ""
    printable = "".join(each if each.isprintable() else " " for each in question.text + options)
    return f"it asks: {' '.join(printable.split())}"


def outdated(sent_back: Sequence[str]) -> str:
    """Return the note on a finished step, given the steps before it that were sent back since."""
    return (
        f"it finished before the new work of {abbreviate(sent_back, _MOST_NAMES)}, and has not run"
        " on that; to run it again, use `plan redo`"
    )


def left_behind(plan_id: str, step_id: str, later: Sequence[str], first: Sequence[str]) -> str:
    """Return the warning that the `later` steps do not run again. Redoing the `first` runs all."""
    commands = [f"`plan redo {each} --dependents --plan {plan_id}`" for each in first]
    return (
        f"the steps after {step_id} that used its earlier work do not run again, and keep their"
        f" results and artifacts: {abbreviate(later, _MOST_NAMES)}; to run them again once they"
        f" have ended, use {abbreviate(commands, _MOST_NAMES)}"
    )


def how_it_starts(claim: Claim) -> str | None:
    """Return what is unusual about an attempt's beginning, for the user."""
    stage = claim.stage
    unusual = {
        f"{stage.fallback} takes over": stage.fallback,
        "with feedback": stage.feedback,
        f"with the work of {stage.kept_branch}": stage.kept_branch,
        "only its check is run again": stage.phase != Phase.TURN,
    }
    return "; ".join(what for what, holds in unusual.items() if holds) or None


def _inputs(inputs: Inputs, room: int) -> str:
    """Return the end of a prompt, of at most `room` bytes. A step that said nothing is left out."""
    parts, cut = [], not inputs.complete
    room -= len(f"\n\n{_INPUTS_BEGIN}\n\n{_INPUTS_CUT}")
    if room < 0:
        return ""
    for name, text in inputs.texts.items():
        if text.strip():
            part = f'\n\n<step id="{name}">\n{text.strip()}\n</step>'
            if (room := room - len(part.encode())) < 0:
                cut = True
                break
            parts.append(part)
    if cut:
        parts.append(f"\n\n{_INPUTS_CUT}")
    return "".join([f"\n\n{_INPUTS_BEGIN}", *parts]) if parts else ""


def commit_message(claim: Claim) -> str:
    """Return the step's title as a commit message, with a subject of at most 72 characters."""
    title = " ".join(claim.step.title.replace("\0", "").split()) or claim.step.id
    if claim.stage.feedback and claim.result and claim.result.earlier:
        title = f"Revise: {title}"
    return title if len(title) <= 72 else f"{title[:69]}...\n\n{title[:2000]}"


def kept_branch(claim: Claim) -> str:
    """Return the name of the branch that keeps this attempt's work if it does not land."""
    name = re.sub(r"\W+", "-", claim.step.id)[:32]
    return f"compass-kept/{claim.plan_id}/{name}-{claim.token[:4]}"
