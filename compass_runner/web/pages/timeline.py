"""Places steps on an axis of time."""

import math
import time
from collections.abc import Sequence

from attrs import frozen

from ...protocol.plans import PlanInfo, StepInfo


@frozen
class Timeline:
    began: float
    seconds: float
    # Each step that has started has the start and the length of its bar, as percentages.
    bars: dict[str, tuple[float, float]]


def lay_out(plan: PlanInfo, steps: Sequence[StepInfo]) -> Timeline | None:
    """Return None if none of the steps has started."""
    started = {step.id: step.started_at for step in steps if step.started_at is not None}
    if not started:
        return None
    began = min(started.values())
    now = plan.ended_at or began + _rounded(time.time() - began)
    ended = {
        s.id: now if s.state == "running" else s.ended_at or now for s in steps if s.id in started
    }
    seconds = max(max(ended.values()) - began, 0.001)
    bars = {}
    for name, start in started.items():
        length = max(100 * (ended[name] - start) / seconds, 0.4)  # A thinner bar is not seen.
        bars[name] = round(min(100 * (start - began) / seconds, 100 - length), 2), round(length, 2)
    return Timeline(began, seconds, bars)


def _rounded(seconds: float) -> float:
    """Round up by under 1 %, so that a plan that waits all night does not redraw all night."""
    step = 2.0 ** math.floor(math.log2(max(seconds / 100, 1)))
    return math.ceil(seconds / step) * step
