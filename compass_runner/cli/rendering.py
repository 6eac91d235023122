"""Transcript entries as text. Any runner may have written them, so no field is taken on trust."""

import json
import re

from ..client import Entry
from ..protocol.api import TurnEnd
from .output import STDERR, STDOUT

_LONGEST_HELD = 1024 * 1024  # Characters of one unfinished line.


def output_of(entry: Entry) -> tuple[int, str]:
    """Where an entry of a live turn is shown, and as what. The text is empty for most kinds."""
    data = entry.data
    text = data.get("text") if data["type"] in ("output", "background") else None
    fd = STDERR if data.get("stream") == "stderr" else STDOUT
    return fd, text if isinstance(text, str) else ""


def ending(end: TurnEnd) -> str:
    if end.ok:
        return "done"
    how = f"exit code {end.exit_code}" if end.exit_code else end.stop_reason
    return f"{how}: {end.message}" if end.message else how


def as_json(entry: Entry) -> str:
    return json.dumps({**entry.data, "entry_seq": entry.seq, "checkpoint": entry.checkpoint}) + "\n"


class Story:
    """A whole transcript for people: output as it was written, and a line for each other entry."""

    def __init__(self) -> None:
        self._mid_line = False

    def tell(self, entry: Entry) -> str:
        _, text = output_of(entry)
        if not text:
            text = "\n" * self._mid_line + _describe(entry) + "\n"
        self._mid_line = not text.endswith("\n")
        return text


def _describe(entry: Entry) -> str:
    match entry.data:
        case {"type": "prompt", "text": str(text)}:
            return "> " + text.rstrip("\n").replace("\n", "\n> ")
        case {"type": "turn_end", "stop_reason": str(reason)}:
            end = TurnEnd(reason, entry.data.get("exit_code"), entry.data.get("message"))
            return f"[{ending(end)}]"
        case {"type": "lifetime_start"}:
            return "[session resumed]" if entry.data.get("resumed") else "[session started]"
    kind = "session ended" if entry.data["type"] == "lifetime_end" else entry.data["type"]
    details = [str(entry.data[key]) for key in ("reason", "message", "text") if entry.data.get(key)]
    return f"[{': '.join([kind, *details])}]"


class LabelledLines:
    """One stream of one prompt among several, cut into whole lines so that they do not mix."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        # A lone CR ends a line of a progress bar. The last character may be half of a CRLF.
        cut = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        whole, self._held = text[:cut], text[cut:]
        lines = "".join(self._label + line for line in re.findall(r"[^\r\n]*(?:\r\n?|\n)", whole))
        return lines + self.finish() if len(self._held) > _LONGEST_HELD else lines

    def finish(self) -> str:
        held, self._held = self._held, ""
        return f"{self._label}{held}\n" if held else ""
