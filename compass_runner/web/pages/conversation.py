"""Arranges entries for reading: pieces of text are joined, and each tool call is one item.

Any runner may have written the entries, so no field is trusted.
"""

import json
from collections.abc import Mapping
from typing import Any

from attrs import define, frozen

from ...display.entries import describe_entry
from ...protocol.api import Excerpt

_TEXTS = ("output", "background", "message", "thought", "agent_log")
_UNSHOWN = ("agent_state", "usage", "update")


@define
class Item:
    """`kind` is `prompt`, `tool`, `note`, or the type of an entry that holds running text."""

    seq: int
    kind: str
    text: str
    title: str = ""
    # This is a tool call's status, a text's stream, or `failed` for a turn that did.
    status: str = ""


@frozen
class Part:
    items: tuple[Item, ...]
    # If there is more, these are the `before` and the `after` that show it.
    earlier: int | None
    later: int | None


def arrange(excerpt: Excerpt, turn_id: str | None) -> Part:
    """Turn entries into the items of a page. With a `turn_id`, other turns are left out."""
    items: list[Item] = []
    tools: dict[str, tuple[Item, dict[str, Any]]] = {}
    for entry in excerpt.entries:
        data, seq = json.loads(entry.entry_json), entry.entry_seq
        kind, text = data["type"], data.get("text")
        if kind in _UNSHOWN or (turn_id and data.get("turn_id", turn_id) != turn_id):
            continue
        if kind == "message_break":
            kind, text = "message", "\n"
        if kind == "tool_call":
            key = f"{data.get('turn_id')} {data.get('id')}"
            if key not in tools:
                tools[key] = Item(seq, "tool", ""), {}
                items.append(tools[key][0])
            tools[key][1].update({name: value for name, value in data.items() if value})
        elif kind in _TEXTS and isinstance(text, str):
            stream = "stderr" if data.get("stream") == "stderr" else ""
            if items and (items[-1].kind, items[-1].status) == (kind, stream):
                items[-1].text += text
            else:
                items.append(Item(seq, kind, text, status=stream))
        elif kind == "prompt" and isinstance(text, str):
            items.append(Item(seq, kind, text))
        else:
            failed = kind == "turn_end" and (
                data.get("exit_code") or data.get("stop_reason") != "end_turn"
            )
            items.append(Item(seq, "note", describe_entry(data), status="failed" if failed else ""))
    for item, call in tools.values():
        item.title = str(call.get("title") or call.get("kind") or "tool call")
        item.status, item.text = str(call.get("status", "in_progress")), _details(call)
    seqs = [entry.entry_seq for entry in excerpt.entries] or [excerpt.first_seq, excerpt.last_seq]
    return Part(
        tuple(item for item in items if item.kind not in _TEXTS or item.text.strip()),
        earlier=seqs[0] if seqs[0] > excerpt.first_seq else None,
        later=seqs[-1] if seqs[-1] < excerpt.last_seq else None,
    )


def _details(call: Mapping[str, Any]) -> str:
    """Return what a tool was given, and what it answered."""
    parts = [_as_text(call["input"])] if "input" in call else []
    blocks = call.get("content") or ([call["output"]] if "output" in call else [])
    for block in blocks if isinstance(blocks, list) else [blocks]:
        match block:
            case {"content": {"text": str(text)}}:
                parts.append(text)
            case {"type": "diff", "path": str(path), "newText": str(text)}:
                parts.append(f"{path}:\n{text}")
            case _:
                parts.append(_as_text(block))
    return "\n\n".join(parts)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
