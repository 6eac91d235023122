"""Reads a length of time, as users write it in a plan or on the command line."""

import re

MAX_SECONDS = 1e12
_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}


def parse_duration(text: str) -> float | None:
    """Return the seconds in text such as `90`, `1.5s`, `10 min` or `1h30m`, or else None."""
    if len(text) >= 100 or _PART.sub("", text).strip():
        return None
    parts = _PART.findall(text)
    if len(parts) == 1 and not parts[0][1]:
        parts = [(parts[0][0], "s")]
    if not parts or any(unit not in _UNITS for _, unit in parts):
        return None
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in parts)
    return seconds if seconds <= MAX_SECONDS else None
