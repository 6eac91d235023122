"""Turns an HTTP request into a request of the server's API.

On the websocket an unknown field is skipped, since it may come from a newer client. Here it is
refused, since it is more likely a mistake in a script, such as a misspelt `spend_cap`.
"""

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import attrs
from starlette.requests import Request as HttpRequest

from ...link.calls import new_id
from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...protocol.fields import Count, Request
from ...protocol.limits import MAX_ID_LENGTH
from .table import Operation

IDEMPOTENCY_KEY = re.compile(rf"[!-~]{{1,{MAX_ID_LENGTH}}}")


async def decode(operation: Operation, http: HttpRequest) -> Request[Any]:
    """Return the request. Raises `INVALID_ARGUMENT`, which names the field."""
    in_query = () if operation.has_body else operation.in_body_or_query
    refuse_unknown(http.query_params, in_query, "the query")
    fields = attrs.fields_dict(operation.request)
    if operation.has_body:
        given = await json_object(http)
        refuse_unknown(given, operation.in_body_or_query, "the body")
        _refuse_unknown_within(given, operation.request, "")
    else:
        given = {
            name: _literal(text) if isinstance(fields[name].default, int) else text
            for name, text in http.query_params.items()
        }
    request: Request[Any] = codec.structure(given | http.path_params, operation.request, "request")
    return request


async def json_object(http: HttpRequest) -> dict[str, Any]:
    """Return the body, whatever its `Content-Type` is. An empty one counts as `{}`."""
    try:
        body = codec.loads((await http.body()).decode("utf-8-sig") or "{}")
    except ValueError as error:
        raise _invalid(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise _invalid("the body must be a JSON object")
    return body


def request_id(http: HttpRequest) -> str:
    """Return the `Idempotency-Key`, or else a new id."""
    key = http.headers.get("idempotency-key")
    if key is not None and not IDEMPOTENCY_KEY.fullmatch(key):
        raise _invalid(f"Idempotency-Key must be 1 to {MAX_ID_LENGTH} visible ASCII characters")
    return key or new_id()


def count_in(values: Mapping[str, str], name: str) -> int | None:
    """Return the number that a query or the headers have under this name, if any."""
    if name not in values:
        return None
    return codec.structure(_literal(values[name]), Count, name)


def refuse_unknown(given: Collection[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name[:100], known, 1)
            fix = (
                f"did you mean {near[0]}?" if near else f"it takes {', '.join(known) or 'nothing'}"
            )
            raise _invalid(f"{where} has the unknown field {name[:100]!r}; {fix}")


def _refuse_unknown_within(given: dict[str, Any], kind: type, path: str) -> None:
    for name, value in given.items():
        inner = attrs.fields_dict(kind)[name].type
        if isinstance(value, dict) and inner is not None and attrs.has(inner):
            refuse_unknown(value, attrs.fields_dict(inner), path + name)
            _refuse_unknown_within(value, inner, f"{path}{name}.")


def _literal(text: str) -> object:
    """Read a number, `true` or `false`. The codec refuses anything else by its field's name."""
    with suppress(ValueError):
        return codec.loads(text)
    return text


def _invalid(message: str) -> CompassError:
    return CompassError(Code.INVALID_ARGUMENT, message)
