"""Reads an agent's JSON. A value of the wrong type counts as empty."""

import math
from collections.abc import Callable
from typing import Any

from ...protocol.text import replace_surrogates

Json = dict[str, Any]

_DEPTH = 8
# Each value costs this much beyond its text, so that many small ones are bounded too.
_OVERHEAD = 8


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return replace_surrogates(value) if isinstance(value, str) else ""


def as_amount(value: object) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e15:
        return value
    return None


def clip(value: object, characters: int, mask: Callable[[str], str]) -> Any:
    """Return a copy of at most about that size. It masks first, as a cut could halve a secret."""
    left = characters

    def copy(value: object, depth: int) -> object:
        nonlocal left
        left -= _OVERHEAD
        if isinstance(value, str):
            text, room = mask(as_text(value)), max(0, left)
            left -= min(len(text), room)
            return text if len(text) <= room else text[:room] + "…"
        if isinstance(value, dict | list) and depth == _DEPTH:
            return "…"
        if isinstance(value, dict):
            return {copy(k, depth): copy(v, depth + 1) for k, v in value.items() if left > 0}
        if isinstance(value, list):
            return [copy(each, depth + 1) for each in value if left > 0]
        if isinstance(value, int | float) and not -math.inf < value < math.inf:
            return None
        left -= len(str(value))
        return value

    return copy(value, 0)
