"""The part of the Model Context Protocol that a server with only tools needs. It has no state."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import trio
from attrs import frozen

from ...agents.acp.rpc import INVALID_REQUEST, METHOD_NOT_FOUND
from ...agents.interface import GATEWAY_NAME
from ...protocol import codec
from ...protocol.errors import Code, CompassError, as_refusal
from .turns import TurnTracker

_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_PARSE_ERROR, _INVALID_PARAMS = -32700, -32602

Json = dict[str, Any]


@frozen
class Argument:
    """One argument of a tool."""

    # The codec checks a value against this type, and the model reads the schema.
    type: Any
    schema: Json
    required: bool = True


@frozen
class Tool:
    """`run` takes the arguments by name. It raises `CompassError`, worded for a model."""

    run: Callable[..., Awaitable[Json]]
    description: str
    arguments: Mapping[str, Argument]
    # This says what a model can do about a call that has passed its deadline.
    if_late: str = "Try again."

    @property
    def name(self) -> str:
        return self.run.__name__

    def describe(self) -> Json:
        schema = {
            "type": "object",
            "properties": {name: each.schema for name, each in self.arguments.items()},
            "required": [name for name, each in self.arguments.items() if each.required],
            "additionalProperties": False,
        }
        return {"name": self.name, "description": self.description, "inputSchema": schema}

    def read_arguments(self, given: Json) -> Json:
        """Return the values for `run`. Raises `INVALID_ARGUMENT`, which names the argument."""
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - self.arguments.keys():
            known = ", ".join(self.arguments) or "none"
            problem = f"{self.name} has no argument {min(unknown)!r:.80}; it takes {known}"
            raise CompassError(Code.INVALID_ARGUMENT, problem)
        for name, argument in self.arguments.items():
            if argument.required and name not in given:
                raise CompassError(Code.INVALID_ARGUMENT, f"{name}: this argument is required")
        return {
            name: codec.structure(value, self.arguments[name].type, name)
            for name, value in given.items()
        }


async def answer(
    tools: Sequence[Tool], deadline: float, turns: TurnTracker, body: bytes
) -> Json | None:
    """Return the response to one JSON-RPC message, or None if it needs none."""
    try:
        message = codec.loads(body.decode())
    except ValueError as error:
        return _error(None, _PARSE_ERROR, f"the body is not JSON: {error}")
    match message:
        case {"id": str() | int() as id_, "method": str(method)}:
            params = message.get("params")
        case {"method": str()} if "id" not in message:
            return None
        case _:
            return _error(None, INVALID_REQUEST, "send one JSON-RPC request, and not a batch")
    match method, params:
        case "initialize", {"protocolVersion": theirs}:
            ours = await trio.to_thread.run_sync(version, "compass-runner")
            result: Json = {
                "protocolVersion": theirs if theirs in _VERSIONS else _VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": GATEWAY_NAME, "version": ours},
                # Codex hides the tools until the model searches, and shows only this of them.
                "instructions": f"Its tools are {', '.join(each.name for each in tools)}.",
            }
        case "ping", _:
            result = {}
        case "tools/list", _:
            result = {"tools": [tool.describe() for tool in tools]}
        case "tools/call", {"name": str(name)}:
            tool = next((each for each in tools if each.name == name), None)
            if tool is None or not isinstance(arguments := params.get("arguments") or {}, dict):
                names = ", ".join(each.name for each in tools)
                return _error(id_, _INVALID_PARAMS, f"call one of {names}, with an object")
            result = await _call(tool, arguments, deadline, turns)
        case "initialize" | "tools/call", _:
            return _error(id_, _INVALID_PARAMS, f"{method} lacks a parameter")
        case _:
            return _error(id_, METHOD_NOT_FOUND, "Method not found")
    return {"jsonrpc": "2.0", "id": id_, "result": result}


async def _call(tool: Tool, arguments: Json, deadline: float, turns: TurnTracker) -> Json:
    """`bounded-relay`: return by the deadline, with a result that says how the call went."""
    problem = f"no answer came in {deadline:g} s, as a runner or the server is away. {tool.if_late}"
    found, began = None, False
    with trio.move_on_after(deadline) as timeout:
        try:
            await turns.recorder.room()
            began = True
            found = await tool.run(**tool.read_arguments(arguments))
        except trio.Cancelled:
            # The call may have taken effect, and it shows that the agent has not stalled.
            if began and turns.turn and not timeout.cancel_called:
                turns.record_call(tool.name, "the agent did not wait for the answer")
            raise
        except Exception as error:
            problem = as_refusal(error, tool.name).message
    turns.record_call(tool.name, problem if found is None else None)
    if found is None:
        return {"content": [{"type": "text", "text": problem}], "isError": True}
    text = json.dumps(found, ensure_ascii=False)
    return {
        "content": [{"type": "text", "text": text}],
        "structuredContent": found,
        "isError": False,
    }


def _error(id_: object, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": id_, "error": {"code": code, "message": message}}
