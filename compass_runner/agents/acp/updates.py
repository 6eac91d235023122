"""Turn what an agent reports into transcript entries of bounded size."""

from typing import Any

from ..interface import Recorder, TextSink, Turn
from .policy import Tool
from .shapes import Json, as_amount, as_object, as_objects, as_text, clip

_DETAIL, _TITLE = 8192, 200  # Characters.
_MAX_TOOLS, _MAX_DENIED = 256, 20
_STREAMS = {"agent_message_chunk": "message", "agent_thought_chunk": "thought"}
_TOKENS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "thoughtTokens": "thought_tokens",
    "cachedReadTokens": "cached_read_tokens",
    "cachedWriteTokens": "cached_write_tokens",
    "totalTokens": "total_tokens",
}


class UpdateRecorder:
    """Records an ACP agent's session updates as transcript entries."""

    def __init__(self, recorder: Recorder) -> None:
        # While this is true, updates repeat what is stored already, so they are only counted.
        self.replaying = False
        self.replayed = 0
        # ACP reports cost as a running total.
        self.total_cost = 0.0
        self._recorder = recorder
        self._turn: Turn | None = None
        self._sinks: dict[str, TextSink] = {}
        self._mid_line = False
        self._tools: dict[str, Tool] = {}
        # The ids of the tool calls whose last entry does not show that they have ended.
        self._open_calls: set[str] = set()
        self._usage: dict[str, float] = {}
        self._currency = ""
        self._denied: list[str] = []

    def begin(self, turn: Turn) -> None:
        self.flush()
        self.replaying = False
        self._turn, self._usage, self._denied = turn, {}, []

    def add_tokens(self, result: Json) -> None:
        """Add the tokens in the answer to a prompt to the turn's usage."""
        tokens = as_object(result.get("usage"))
        for theirs, ours in _TOKENS.items():
            if (amount := as_amount(tokens.get(theirs))) is not None:
                self._usage[ours] = self._usage.get(ours, 0) + amount

    def end(self) -> None:
        """Fail the tool calls that are still open, and leave the turn's totals in its `extra`."""
        self.flush()
        for name in sorted(self._open_calls):
            self._abandon(name)
        if self._turn is not None:
            currency = self._currency if "cost" in self._usage else None
            found = {"usage": self._usage, "currency": currency, "denied": self._denied}
            self._turn.extra.update({name: value for name, value in found.items() if value})
        self._turn, self._usage, self._denied = None, {}, []

    def flush(self) -> None:
        """Close the text streams. The agent has finished its text, so no secret is cut in two."""
        while self._sinks:
            self._sinks.popitem()[1].close()
        if self._mid_line:
            self._mid_line = False
            self.record("message_break")

    def record(self, type: str, **fields: Any) -> None:
        self._recorder.record(type, **self._where(), **fields)

    def clip(self, value: object, characters: int = _DETAIL) -> Any:
        return clip(value, characters, self._recorder.mask)

    def log_stdout(self, line: str) -> None:
        """Record a line of stdout that is not a message."""
        self._recorder.record("agent_log", stream="stdout", text=self.clip(line) + "\n")

    def tool(self, call: Json) -> Tool:
        """Merge an update into what is known of its tool call, and return the result."""
        name = self._call_id(call)
        title = self.clip(as_text(call.get("title")), _TITLE)
        tool = self._tools.pop(name, Tool()).updated(call, title)
        if name:
            self._tools[name] = tool
        if len(self._tools) > _MAX_TOOLS:
            # An open call is forgotten only if all are open.
            ended = (each for each in self._tools if each not in self._open_calls and each != name)
            oldest = next(ended, next(iter(self._tools)))
            self._abandon(oldest)
            del self._tools[oldest]
        return tool

    def decision(self, tool: Tool, decision: str, reason: str | None) -> None:
        title = tool.title or tool.kind
        why = {"reason": reason} if reason else {}
        self.record("permission", title=title, kind=tool.kind, decision=decision, **why)
        if decision == "denied" and title not in self._denied and len(self._denied) < _MAX_DENIED:
            self._denied.append(title)

    def notification(self, method: str, params: Json) -> None:
        """Record a notification. One of an unknown kind becomes an `update` entry."""
        update = as_object(params.get("update")) if method == "session/update" else {}
        kind = as_text(update.get("sessionUpdate"))
        if kind == "usage_update":
            self._count(update)
        elif self.replaying:
            self.replayed += 1
        elif kind in _STREAMS and as_object(update.get("content")).get("type") == "text":
            self._say(_STREAMS[kind], as_text(update["content"].get("text")))
        elif kind in ("tool_call", "tool_call_update"):
            self._tool_call(update, first=kind == "tool_call")
        elif kind == "plan":
            steps = [
                {"status": as_text(each.get("status")), "content": as_text(each.get("content"))}
                for each in as_objects(update.get("entries"))
            ]
            self.record("plan", steps=self.clip(steps))
        else:
            name = self.clip(kind or method, _TITLE)
            self.record("update", kind=name, data=self.clip(update or params))

    def _where(self) -> dict[str, Any]:
        return {"turn_id": self._turn.id} if self._turn else {}

    def _say(self, type: str, text: str) -> None:
        if type not in self._sinks:
            self._sinks[type] = self._recorder.text(type, **self._where())
        self._sinks[type].write(text)
        if type == "message" and text:
            self._mid_line = not text.endswith("\n")

    def _call_id(self, call: Json) -> str:
        return str(self.clip(as_text(call.get("toolCallId")), _TITLE))

    def _tool_call(self, call: Json, *, first: bool) -> None:
        name = self._call_id(call)
        if first:
            self.flush()
            self._tools.pop(name, None)  # Some agents reuse ids.
        tool = self.tool(call)
        if tool.ended:
            self._open_calls.discard(name)
        else:
            self._open_calls.add(name)
        details = {
            "paths": list(tool.paths or ()),
            "input": call.get("rawInput"),
            "content": call.get("content"),
            "output": call.get("rawOutput"),
        }
        self.record(
            "tool_call",
            id=name,
            title=tool.title,
            kind=tool.kind,
            status=tool.status,
            **{key: self.clip(value) for key, value in details.items() if value},
        )

    def _abandon(self, name: str) -> None:
        """If this tool call is open, record that it failed, as its end will not be recorded."""
        if name in self._open_calls:
            self._open_calls.remove(name)
            tool = self._tools.get(name, Tool())
            self.record("tool_call", id=name, title=tool.title, kind=tool.kind, status="failed")

    def _count(self, update: Json) -> None:
        cost = as_object(update.get("cost"))
        fields: Json = {
            "context_used": as_amount(update.get("used")),
            "context_size": as_amount(update.get("size")),
        }
        if (total := as_amount(cost.get("amount"))) is not None:
            # A total that fell belongs to an agent that began to count anew.
            spent = total - self.total_cost if total >= self.total_cost else total
            self._usage["cost"] = round(self._usage.get("cost", 0) + spent, 10)
            self.total_cost = float(total)
            self._currency = self.clip(as_text(cost.get("currency")), 20) or self._currency
            fields |= {"total_cost": float(total), "currency": self._currency or None}
        if self._turn is not None:
            fields["turn_cost"] = self._usage.get("cost")
        self.record("usage", **{name: each for name, each in fields.items() if each is not None})
