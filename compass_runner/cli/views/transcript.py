"""Turns transcript entries into text. Any runner may have written them, so no field is trusted."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...client import Entry
from ...protocol.api import TurnEnd
from ..output import STDERR, STDOUT

_MAX_PARTIAL_LINE = 1024 * 1024  # In characters.
_LABELS = {"thought": "(thinking) ", "agent_log": "(agent log) "}
_TICKS = {"completed": "x", "in_progress": ">"}
_TOOL_LINES = 8


def output_of(entry: Entry) -> tuple[int, str]:
    """Return the descriptor and the text for a live turn's entry. Most kinds have no text."""
    data = entry.data
    if data["type"] == "message_break":
        return STDOUT, "\n"
    text = data.get("text") if data["type"] in ("output", "background", "message") else None
    fd = STDERR if data.get("stream") == "stderr" else STDOUT
    return fd, text if isinstance(text, str) else ""


def describe_end(end: TurnEnd) -> str:
    """Say in a few words how a turn ended."""
    if end.ok:
        return "done"
    how = f"exit code {end.exit_code}" if end.exit_code else end.stop_reason
    return f"{how}: {end.message}" if end.message else how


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
            line = _describe_agent(entry.data) or _describe(entry)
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


def _describe_agent(data: Mapping[str, Any]) -> str | None:
    """Describe an entry that only a coding agent writes, or return None for any other."""
    match data:
        case {"type": "tool_call", "title": str(title)}:
            status = data.get("status", "in_progress")
            line = f"[tool {status}: {title or data.get('kind')}]".replace("\n", " ")
            return "\n".join([line, *_tool_output(data)])
        case {"type": "permission", "decision": str(decision), "title": str(title)}:
            why = f" ({data['reason']})" if data.get("reason") else ""
            return f"[{decision}: {title}{why}]"
        case {"type": "plan", "steps": list(steps)}:
            lines = [
                f"  [{_TICKS.get(str(step.get('status')), ' ')}] {step.get('content', '')}"
                for step in steps
                if isinstance(step, dict)
            ]
            return "\n".join(["[plan]", *lines])
        case {"type": "usage"}:
            parts = []
            if "context_used" in data:
                parts.append(f"{data['context_used']} of {data.get('context_size', '?')} tokens")
            if isinstance(cost := data.get("total_cost"), int | float):
                amount = f"{cost:.4f}" if isinstance(cost, float) else cost
                parts.append(f"{amount} {data.get('currency', '')}".rstrip() + " so far")
            return f"[usage: {', '.join(parts)}]"
        case {"type": "update", "kind": str(kind)}:
            return f"[update: {kind}]"
        case {"type": "agent_session", "how": "new"}:
            return "[the agent began a new conversation]"
        case {"type": "agent_session", "how": "history"}:
            part = "the newest part of " if data.get("shortened") else ""
            return f"[the agent is given {part}the stored history: {data.get('reason')}]"
        case {"type": "agent_session"}:
            return "[the agent restored its own state]"
    return None


def _tool_output(data: Mapping[str, Any]) -> list[str]:
    lines: list[str] = []
    blocks = data.get("content") if data.get("status") in ("completed", "failed") else None
    for block in blocks if isinstance(blocks, list) else ():
        match block:
            case {"content": {"text": str(text)}}:
                lines += text.splitlines()
            case {"type": "diff", "path": str(path)}:
                lines.append(f"changed {path}")
    if len(lines) > _TOOL_LINES:
        lines[_TOOL_LINES:] = ["… (`logs --json` has more)"]
    return [f"  {line[:200]}" for line in lines]


def _describe(entry: Entry) -> str:
    match entry.data:
        case {"type": "prompt", "text": str(text)}:
            return "> " + text.rstrip("\n").replace("\n", "\n> ")
        case {"type": "turn_end", "stop_reason": str(reason)}:
            end = TurnEnd(reason, entry.data.get("exit_code"), entry.data.get("message"))
            return f"[{describe_end(end)}]"
        case {"type": "lifetime_start"}:
            return "[session resumed]" if entry.data.get("resumed") else "[session started]"
    kind = "session ended" if entry.data["type"] == "lifetime_end" else entry.data["type"]
    details = [str(entry.data[key]) for key in ("reason", "message", "text") if entry.data.get(key)]
    return f"[{': '.join([kind, *details])}]"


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
