"""Formats what `conform` prints."""

import json
import textwrap
from collections import Counter
from collections.abc import Sequence

from attrs import asdict

from ...conform.suite import RULES, RuleResult
from ...display.text import duration, strip_colours

_WIDTH = max(map(len, RULES))


def describe(result: RuleResult) -> str:
    """Return the line for one rule, followed by the evidence if it failed."""
    unchecked = result.outcome in ("skip", "n/a")
    remark = f"Not checked: {result.problem}." if unchecked else result.summary
    line = f"{result.outcome.upper():4}  {result.rule:{_WIDTH}}  {remark}\n"
    if result.outcome not in ("fail", "warn"):
        return line
    details = [str(result.problem), *result.frames]
    if result.stderr:
        details += ["The end of its stderr:", textwrap.indent(strip_colours(result.stderr), "  ")]
    return line + textwrap.indent("\n".join(details), " " * 6) + "\n"


def totals(results: Sequence[RuleResult], seconds: float) -> str:
    counts = Counter[str](result.outcome for result in results)
    tally = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
    for outcome, words in (("warn", "warned"), ("n/a", "not offered")):
        if counts[outcome]:
            tally += f", {counts[outcome]} {words}"
    return f"\n{tally} in {duration(seconds)}"


def as_json(results: Sequence[RuleResult], seconds: float, *, passed: bool) -> str:
    rules = [{**asdict(result), "summary": result.summary} for result in results]
    return json.dumps({"passed": passed, "seconds": round(seconds, 2), "rules": rules})
