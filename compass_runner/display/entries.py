"""Puts transcript entries into words. Any runner may have written them, so no field is trusted."""

from collections.abc import Mapping
from typing import Any

from ..protocol.api import TurnEnd

_TICKS = {"completed": "x", "in_progress": ">"}
_TOOL_LINES = 8


def describe_end(end: TurnEnd) -> str:
    """Say in a few words how a turn ended."""
    if end.ok:
        return "done"
    how = f"exit code {end.exit_code}" if end.exit_code else end.stop_reason
    return f"{how}: {end.message}" if end.message else how


def describe_entry(data: Mapping[str, Any]) -> str:
    """Describe an entry that is not a piece of running text, in a line or a few."""
    return _describe_agent(data) or _describe_other(data)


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


def _describe_other(data: Mapping[str, Any]) -> str:
    match data:
        case {"type": "prompt", "text": str(text)}:
            return "> " + text.rstrip("\n").replace("\n", "\n> ")
        case {"type": "turn_end", "stop_reason": str(reason)}:
            end = TurnEnd(reason, data.get("exit_code"), data.get("message"))
            return f"[{describe_end(end)}]"
        case {"type": "gateway_call", "tool": str(tool)}:
            return f"[gateway: {tool}{f' failed: {why}' if (why := data.get('error')) else ''}]"
        case {"type": "lifetime_start"}:
            return "[session resumed]" if data.get("resumed") else "[session started]"
    kind = "session ended" if data["type"] == "lifetime_end" else data["type"]
    details = [str(data[key]) for key in ("reason", "message", "text") if data.get(key)]
    return f"[{': '.join([kind, *details])}]"
