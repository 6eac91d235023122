"""Reads a trace that `trace_writer` wrote, even one that is cut short or still growing."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, get_args

from attrs import Factory, define

from ..tracing import Outcome, Span, Wait
from .failures import Refused

_CHUNK = 1 << 16


@define
class Recorded:
    """The commands in a trace, and how many more its writer had to drop."""

    spans: list[Span] = Factory(list)
    dropped: int = 0


def read(path: Path) -> Recorded:
    """Read a trace, whole or cut short. This blocks, and raises `Refused` for any other file."""
    recorded = Recorded()
    tracks: dict[object, Span] = {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, event in enumerate(_events(file), 1):
                try:
                    _apply(event, tracks, recorded)
                except (LookupError, TypeError, ValueError):
                    raise ValueError(f"event {number} is not one that a runner writes") from None
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise Refused(
            f"{path} is not a trace: {why}; record one with `run --trace` or `connect --trace`"
        ) from None
    return recorded


def _events(file: TextIO) -> Iterator[Any]:
    """Yield the array's items, without holding all of its text in memory."""
    text = file.read(_CHUNK)
    if not (start := re.match(r'\s*(\{\s*"traceEvents"\s*:\s*)?\[', text)):
        raise ValueError("it is not a JSON array" if text else "it is empty")
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[^\s,]|\Z")
    position, count = start.end(), 0
    while found := gap.search(text, position):
        if found.group() == "]":
            return
        try:
            event, position = decode(text, found.start())
        except (ValueError, RecursionError):
            text, position = text[found.start() :], 0
            if len(text) < _CHUNK and (more := file.read(_CHUNK)):
                text += more
            elif count and len(text) < _CHUNK and "\n" not in text.rstrip():
                return  # The writer was killed, perhaps within a line.
            else:
                raise ValueError(f"event {count + 1} is not JSON") from None
        else:
            count += 1
            yield event


def _apply(event: Any, tracks: dict[object, Span], recorded: Recorded) -> None:
    """Add one event to `recorded`. `tracks` holds the command that is open on each track."""
    match event:
        case {"ph": "M"}:
            return
        case {"ph": "i", "name": "dropped", "args": {"commands": int(count)}}:
            recorded.dropped += count
            return
        case {"ts": int(ts) | float(ts), "tid": track} if abs(ts) < 1e18:
            time = ts / 1e6
        case _:
            raise ValueError
    if (event["cat"], event["ph"]) == ("command", "B") and isinstance(event["name"], str):
        tracks[track] = Span(event["name"], time, time)
        recorded.spans.append(tracks[track])
        return
    span = tracks[track]
    if time < span.began:
        raise ValueError
    match event:
        case {"cat": "queue"}:
            span.began = time
        case {"cat": "wait", "ph": "B", "name": str(reason)}:
            span.waits.append(Wait(reason, time))
        case {"cat": "wait", "ph": "E", "name": reason}:
            [w for w in span.waits if w.reason == reason and w.ended is None][-1].ended = time
        case {"cat": "command", "ph": "E", "args": {"outcome": how}} if how in get_args(Outcome):
            span.ended, span.outcome = time, how
            del tracks[track]
        case _:
            raise ValueError
