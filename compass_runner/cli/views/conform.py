"""Formats what `conform` prints."""

import json
import textwrap
from collections import Counter
from collections.abc import Sequence

from attrs import asdict

from ...conform.suite import RULES, Verdict
from .text import duration, strip_colours

_WIDTH = max(map(len, RULES))


def describe(verdict: Verdict) -> str:
    """Return the line for one rule, followed by the evidence if it failed."""
    remark = f"Not checked: {verdict.problem}." if verdict.outcome == "skip" else verdict.summary
    line = f"{verdict.outcome.upper()}  {verdict.rule:{_WIDTH}}  {remark}\n"
    if verdict.outcome != "fail":
        return line
    details = [str(verdict.problem), *verdict.frames]
    if verdict.stderr:
        details += ["The end of its stderr:", textwrap.indent(strip_colours(verdict.stderr), "  ")]
    return line + textwrap.indent("\n".join(details), " " * 6) + "\n"


def totals(verdicts: Sequence[Verdict], seconds: float) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts)
    tally = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
    return f"\n{tally} in {duration(seconds)}"


def as_json(verdicts: Sequence[Verdict], seconds: float, *, passed: bool) -> str:
    rules = [{**asdict(verdict), "summary": verdict.summary} for verdict in verdicts]
    return json.dumps({"passed": passed, "seconds": round(seconds, 2), "rules": rules})
