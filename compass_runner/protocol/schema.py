"""Builds a JSON Schema of the frames between a runner and its server, from the message classes.

`python -m compass_runner.protocol.schema > docs/protocol.schema.json` renews the published copy.
"""

import enum
import inspect
import json
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import attrs

from . import codec, fields, workspaces
from .commands import Begin, Start
from .errors import Code
from .fields import Id, Range, Text, result_type
from .figures import BUCKETS, Durations
from .frames import RUNNER, SERVER, SUBPROTOCOL, Role

Schema = dict[str, Any]

_DEFS = "#/$defs/"
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_ALIASES = {
    kind: name
    for module in (fields, workspaces)
    for name, kind in vars(module).items()
    if get_origin(kind) is Annotated
}


def _given(*names: str) -> Schema:
    """Return a schema that requires these fields to be present and not null."""
    return {"required": list(names), "properties": {name: {"type": "string"} for name in names}}


# The classes check these rules in `__attrs_post_init__`, so they cannot be read from the types.
_ACROSS_FIELDS: dict[type, Schema] = {
    Durations: {"allOf": [{"properties": {"counts": {"minItems": BUCKETS, "maxItems": BUCKETS}}}]},
    Begin: {
        "allOf": [{"properties": {"timeout": {"exclusiveMinimum": 0, "exclusiveMaximum": 2**53}}}]
    },
    Start: {"oneOf": [_given("session_id"), _given("resume_session_id")]},
    workspaces.Workspace: {
        "if": _given("repository"),
        "then": {"allOf": [_given("branch")], "properties": {"in_place": {"const": False}}},
        "else": {"not": _given("branch")},
    },
}


def _ref(name: str) -> Schema:
    return {"$ref": _DEFS + name}


def _constraint(rule: Text | Range) -> Schema:
    if isinstance(rule, Range):
        return {"type": "integer", "minimum": rule.low, "maximum": rule.high}
    schema: Schema = {"description": rule.expected, "type": "string"}
    if rule.pattern is not None:
        # In some dialects `$` also matches before a last newline.
        schema["pattern"] = rf"^(?:{rule.pattern.pattern})$(?!\n)"
    if rule.max_bytes is not None:
        # JSON Schema counts characters, which is as near to bytes as it can get.
        schema |= {"maxLength": rule.max_bytes, "x-maxBytes": rule.max_bytes}
    return schema


class SchemaBuilder:
    """Turns types into schemas. Those with names go into `definitions`, which is at `home`."""

    def __init__(self, home: str = _DEFS) -> None:
        self._home = home
        self.definitions: dict[str, Schema] = {}

    def _define(self, name: str, schema: Schema) -> Schema:
        if self.definitions.setdefault(name, schema) != schema:
            raise TypeError(f"two types are named {name}; rename one")
        return {"$ref": self._home + name}

    def of(self, kind: Any) -> Schema:
        """Return the schema of a type, or a reference to it."""
        origin, args = get_origin(kind), get_args(kind)
        if kind is Any:
            return {}
        if kind in _SCALARS:
            return {"type": _SCALARS[kind]}
        if origin is Annotated:
            schema = _constraint(args[1])
            return self._define(_ALIASES[kind], schema) if kind in _ALIASES else schema
        if origin in (Union, UnionType):
            return {"anyOf": [self.of(arm) for arm in args]}
        if origin is tuple:
            return {"type": "array", "items": self.of(args[0])}
        if origin is dict:
            key, value = map(self.of, args)
            return {"type": "object", "propertyNames": key, "additionalProperties": value}
        if isinstance(kind, enum.EnumType):
            return self._define(kind.__name__, {"enum": list(map(str, kind))})
        return self._define(kind.__name__, self.message(kind))

    def message(self, kind: type) -> Schema:
        """Return the schema of an attrs class."""
        properties, required = {}, []
        for field in attrs.fields(kind):
            properties[field.name] = self.of(field.type)
            if field.default is attrs.NOTHING:
                required.append(field.name)
            elif isinstance(field.default, str | int | tuple):
                properties[field.name]["default"] = json.loads(codec.dumps(field.default))
        about = {"description": inspect.cleandoc(kind.__doc__)} if kind.__doc__ else {}
        shape = {"type": "object", "properties": properties, "required": required}
        return about | shape | _ACROSS_FIELDS.get(kind, {})

    def _frame(self, id_key: str | None, bodies: Mapping[str, Schema]) -> Schema:
        """Return a schema for exactly one of the bodies, under its kind, with only this id key."""
        ids = {key: key == id_key and self.of(Id) for key in (RUNNER.answers, RUNNER.asks)}
        return {
            "type": "object",
            "properties": {**ids, **bodies},
            "required": [id_key] if id_key else [],
            "oneOf": [{"required": [kind]} for kind in bodies],
        }

    def frames_for(self, role: Role, request: str, answer: str) -> None:
        """Define the requests that `role` takes, and the answers that it gives."""
        refusal = {
            "type": "object",
            "properties": {"code": self.of(Code), "message": self.of(str)},
            "required": ["code"],
        }
        asked = {kind: self.of(body) for kind, body in role.requests.items()}
        answers = {kind: self.of(result_type(body)) for kind, body in role.requests.items()}
        answers["error"] = self._define("Error", refusal)
        self._define(request, self._frame(role.answers, asked))
        self._define(answer, self._frame(role.answers, answers))
        if signals := {kind: self.of(body) for kind, body in role.signals.items()}:
            self._define("SignalFrame", self._frame(None, signals))


def _message_of(*frames: str) -> Schema:
    one = [_ref(frame) for frame in frames]
    return {"anyOf": [*one, {"type": "array", "items": {"anyOf": one}}]}


def render() -> str:
    """Return the text of `docs/protocol.schema.json`."""
    builder = SchemaBuilder()
    builder.frames_for(RUNNER, "CommandFrame", "ResultFrame")
    builder.frames_for(SERVER, "CallFrame", "ReplyFrame")
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": SUBPROTOCOL,
        "description": "A websocket message between a runner and its server. See protocol.md.",
        "anyOf": [_ref("FromRunner"), _ref("FromServer")],
        "$defs": {
            "FromRunner": _message_of("ResultFrame", "CallFrame"),
            "FromServer": _message_of("CommandFrame", "ReplyFrame", "SignalFrame"),
            **dict(sorted(builder.definitions.items())),
        },
    }
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(render())
