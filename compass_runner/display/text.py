"""Small pieces of formatting that several views share."""

import re
import time
from collections.abc import Iterable, Sequence


def strip_colours(text: str) -> str:
    """Remove colour codes, which would clutter an excerpt of output once they were escaped."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the rows in aligned columns under `head`, with no final newline."""
    cells = [head, *(tuple(map(str, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def timestamp(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


def duration(seconds: float) -> str:
    """Return a length of time in a short form, such as `1.3s`, `1m05s` or `1h02m`."""
    seconds = max(seconds, 0)  # The server's clock may be ahead of ours.
    minutes, whole = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{whole:02}s" if minutes else f"{seconds:.1f}s"


def edited_note(plan_id: str, step_id: str) -> str:
    """Return the note on a step that was edited after it finished."""
    return (
        "it was edited after it finished, and the new version has not run; to run it, use"
        f" `plan redo {step_id} --plan {plan_id}`"
    )
