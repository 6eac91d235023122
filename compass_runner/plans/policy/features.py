"""The features that a step needs of its runner. One without them would ignore new fields."""

from ...protocol.peers import PEER_TOOLS, QUESTION_TOOLS
from ...protocol.plans import PlanOptions
from ...protocol.steps import PlanStep

# A further turn resumes the step's session, and only `begin` has the field for that.
FOR_REPAIR = ("begin", "repair")


def required(step: PlanStep, options: PlanOptions, *, restores: bool) -> tuple[str, ...]:
    """Return the features. `restores` says that artifacts are to be restored in its workspace."""
    tools = gateway(step, options)
    wanted = {
        "artifacts": step.artifacts or restores,
        "setup": options.setup,
        "inputs": names_inputs(step),
        "model": step.model and step.agent != "shell",
        "repair": step.approve == "land" or QUESTION_TOOLS in tools,
        "gateway": tools,
        # Only that command has the fields for these.
        "begin": restores or options.setup or names_inputs(step) or step.approve == "land" or tools,
    }
    return tuple(feature for feature, is_needed in wanted.items() if is_needed)


def gateway(step: PlanStep, options: PlanOptions) -> tuple[str, ...]:
    """Return the groups of tools that the step's session gets."""
    # A command's next prompt is a script, so it could not be given an answer.
    may_ask = options.allow_questions and step.agent != "shell"
    return (PEER_TOOLS,) * bool(options.max_peers) + (QUESTION_TOOLS,) * may_ask


def names_inputs(step: PlanStep) -> bool:
    """Return whether one of the step's commands mentions the folder of its inputs."""
    command = step.text if step.run is None and step.agent == "shell" else step.run
    return any("COMPASS_INPUTS" in each for each in (command, step.check) if each)
