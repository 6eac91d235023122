"""Builds the OpenAPI document from `table` and the message classes."""

import inspect
import re
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import attrs

from ...protocol.errors import Code
from ...protocol.fields import Count
from ...protocol.plans import DIALECTS, PlanOptions
from ...protocol.schema import Schema, SchemaBuilder
from ...protocol.workspaces import Workspace
from .. import streams
from .decoding import IDEMPOTENCY_KEY
from .table import OPERATIONS, Operation, Shape

_REFUSALS = (400, 401, 403, 404, 408, 409, 413, 429, 500, 501, 503)


@attrs.frozen
class Error:
    """A refusal. `code` is for programs, and `message` gives the cause and the fix."""

    code: Code
    message: str


@attrs.frozen
class ErrorBody:
    error: Error


def document() -> Schema:
    """Return the document. It lacks `servers`, which depends on a proxy's prefix."""
    schemas = SchemaBuilder("#/components/schemas/")
    paths: dict[str, Schema] = {}
    for each in OPERATIONS:
        path = "/v1" + re.sub(r":\w+}", "}", each.path)
        paths.setdefault(path, {})[each.method.lower()] = _describe(each, schemas)
    for kind in (PlanOptions, Workspace):  # Requests hold these, so an unknown field is refused.
        schemas.definitions[kind.__name__]["additionalProperties"] = False
    schemas.definitions["PlanOptions"]["properties"]["dialect"]["enum"] = list(DIALECTS)
    return {
        "openapi": "3.1.0",
        "info": {"title": "compass-runner", "version": version("compass-runner")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": dict(sorted(schemas.definitions.items())),
        },
    }


def _describe(operation: Operation, schemas: SchemaBuilder) -> Schema:
    request = schemas.message(operation.request)
    fields = request["properties"]

    def parameter(name: str, place: str, schema: Schema) -> Schema:
        if "anyOf" in schema:  # The request's field may be null, and a parameter cannot.
            schema = schema["anyOf"][0]
        return {"name": name, "in": place, "required": place == "path", "schema": schema}

    parameters = [parameter(name, "path", fields[name]) for name in operation.in_path]
    described: dict[str, Any] = {}
    if operation.has_body:
        body = {
            "type": "object",
            "properties": {name: fields[name] for name in operation.in_body_or_query},
            "required": [
                name for name in request["required"] if name in operation.in_body_or_query
            ],
            "additionalProperties": False,
        }
        described["requestBody"] = {"required": bool(body["required"]), "content": _json(body)}
    else:
        parameters += [parameter(n, "query", fields[n]) for n in operation.in_body_or_query]
    if operation.method != "GET":
        key = {"type": "string", "pattern": f"^{IDEMPOTENCY_KEY.pattern}$"}
        parameters.append(parameter("Idempotency-Key", "header", key))
    if operation.shape is Shape.TAR:
        content: Schema = {"application/x-tar": {}}
    else:
        content = _json(schemas.of(operation.result))
    if operation.shape is Shape.FOLLOWED:
        content[streams.MEDIA_TYPE] = {}
        parameters.append(parameter("Last-Event-ID", "header", schemas.of(Count)))
    contents = {operation.status: content} | dict.fromkeys(_REFUSALS, _json(schemas.of(ErrorBody)))
    return described | {
        "operationId": "_".join(
            [operation.method.lower(), *re.findall(r"(?<!:)\b\w+", operation.path)]
        ),
        "description": operation.about or inspect.cleandoc(operation.request.__doc__ or ""),
        "parameters": parameters,
        "responses": {
            str(status): {"description": HTTPStatus(status).phrase, "content": each}
            for status, each in contents.items()
        },
    }


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
