"""Seeded plans of shell steps, whose commands leave evidence that does not depend on the product.

Each command first appends a mark to a file outside its workspace, and then prints numbered lines.
A step's work is to append its session's id to `work/STEP`, so work that landed twice would show.
"""

import os
import random
import subprocess
from typing import NamedTuple

STEPS_A_PLAN = 12
CHECK_LINES = 3
_BACKGROUND = (
    "setsid sleep 900 >/dev/null 2>&1 &",
    "sleep 900 &",  # This one holds the turn's pipes open.
    "(trap '' TERM; exec sleep 900) >/dev/null 2>&1 &",
)


class Step(NamedTuple):
    id: str
    after: tuple = ()
    lines: int = 1
    # The seconds between lines.
    pause: float = 0
    checked: bool = False
    background: str = ""

    def output(self, command):
        """All that its `turn` or its `check` prints."""
        lines = self.lines if command == "turn" else CHECK_LINES
        return "".join(f"{self.id} {command} {n}\n" for n in range(1, lines + 1))


class Mark(NamedTuple):
    """One run of a step's `turn` or `check`."""

    command: str
    step: str
    session: str
    container: str
    pid: str


def read_marks(path):
    *whole_lines, _ = path.read_text().split("\n")
    return [Mark(*line.split()) for line in whole_lines]


def make_steps(name, seed):
    """The steps of the plan `name`. Each depends on up to two of the four before it."""
    draw = random.Random(f"{seed} {name}")
    steps = []
    for number in range(STEPS_A_PLAN):
        recent = [step.id for step in steps[-4:]]
        after = draw.sample(recent, min(draw.choice([0, 1, 1, 2]), len(recent)))
        lines, pause = draw.choice([(1, 0), (1, 0), (8, 0.05), (5000, 0)])
        background = draw.choice(_BACKGROUND) if draw.random() < 0.3 else ""
        checked = draw.random() < 0.5
        steps.append(Step(f"{name}-{number}", tuple(after), lines, pause, checked, background))
    return steps


def markdown(steps, marks):
    def field(name, step, command, lines, pause, rest):
        script = [
            f'echo {command} {step.id} $COMPASS_SESSION $COMPASS_CONTAINER $$ >> "{marks}"',
            *(f"test -f work/{each}" for each in step.after),
            *rest,
            f"for n in $(seq {lines}); do",
            f"  echo {step.id} {command} $n" + (f"; sleep {pause}" if pause else ""),
            "done",
        ]
        return [f"  {line}" for line in (f"{name}:", "```sh", *filter(None, script), "```")]

    text = []
    for step in steps:
        text += [f"- Step {step.id}", f"  id: {step.id}"]
        text += [f"  after: {', '.join(step.after) or 'none'}"]
        work = ["mkdir -p work", f"echo $COMPASS_SESSION >> work/{step.id}", step.background]
        text += field("run", step, "turn", step.lines, step.pause, work)
        if step.checked:
            text += field("check", step, "check", CHECK_LINES, 0.03, [f"test -f work/{step.id}"])
    return "\n".join(text) + "\n"


def git(repository, *args):
    identity = ("-c", "user.name=chaos", "-c", "user.email=chaos@localhost")
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    argv = ["git", "-C", repository, *identity, *args]
    return subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_repository(folder):
    git(folder, "init", "-q", "--initial-branch=main")
    git(folder, "commit", "-q", "--allow-empty", "-m", "Begin")
