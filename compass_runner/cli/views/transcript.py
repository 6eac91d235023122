"""Turns transcript entries into text. Any runner may have written them, so no field is trusted."""

import json
import re

from ...client import Entry
from ...display.entries import describe_entry
from ..output import STDERR, STDOUT

_MAX_PARTIAL_LINE = 1024 * 1024  # In characters.
_LABELS = {"thought": "(thinking) ", "agent_log": "(agent log) "}


def output_of(entry: Entry) -> tuple[int, str]:
    """Return the descriptor and the text for a live turn's entry. Most kinds have no text."""
    data = entry.data
    if data["type"] == "message_break":
        return STDOUT, "\n"
    text = data.get("text") if data["type"] in ("output", "background", "message") else None
    fd = STDERR if data.get("stream") == "stderr" else STDOUT
    return fd, text if isinstance(text, str) else ""


def as_json(entry: Entry) -> str:
    return json.dumps({**entry.data, "entry_seq": entry.seq, "checkpoint": entry.checkpoint}) + "\n"


class TranscriptFormatter:
    """Formats a transcript for people: output as it was written, and a line for other entries."""

    def __init__(self) -> None:
        self._mid_line = False
        self._label = ""
        self._last_tool = ""

    def format(self, entry: Entry) -> str:
        """Return the text for the next entry, which may be empty."""
        kind, label = entry.data["type"], ""
        if kind == "agent_state" or (kind == "message_break" and not self._mid_line):
            return ""
        _, text = output_of(entry)
        if kind in _LABELS and isinstance(entry.data.get("text"), str):
            label, text = _LABELS[kind], entry.data["text"]
            if not text:
                return ""
        if not text:
            line = describe_entry(entry.data)
            if kind == "tool_call":  # A running tool may report many times.
                if (tool := f"{entry.data.get('id')} {line}") == self._last_tool:
                    return ""
                self._last_tool = tool
            text = "\n" * self._mid_line + line + "\n"
        elif label != self._label and kind != "message_break":
            text = "\n" * self._mid_line + label + _labelled(text, label)
        else:
            text = label * (not self._mid_line) + _labelled(text, label)
        self._label, self._mid_line = label, not text.endswith("\n")
        return text


def _labelled(text: str, label: str) -> str:
    return text[:-1].replace("\n", "\n" + label) + text[-1]


class LabelledLines:
    """Cuts one stream into whole labelled lines, so that several prompts' output does not mix."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._held = ""

    def feed(self, text: str) -> str:
        """Return the lines that `text` completes, and hold back the rest."""
        text = self._held + text
        # A lone CR ends a line of a progress bar. The last character may be half of a CRLF.
        cut = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        whole, self._held = text[:cut], text[cut:]
        lines = "".join(self._label + line for line in re.findall(r"[^\r\n]*(?:\r\n?|\n)", whole))
        return lines + self.finish() if len(self._held) > _MAX_PARTIAL_LINE else lines

    def finish(self) -> str:
        """Return what was held back, as a line."""
        held, self._held = self._held, ""
        return f"{self._label}{held}\n" if held else ""
