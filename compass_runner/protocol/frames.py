"""Reads and writes frames.

A frame is a JSON object that holds a message's body under its kind, and the id that pairs a request
with its reply. The two ends use different keys for their ids, so the key tells a request from a
reply. A `Role` says which is which for one end.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from attrs import field, frozen

from . import codec
from .calls import Call
from .commands import SIGNALS, Command
from .errors import Code, CompassError
from .fields import Done, R, Request, Signal, result_type
from .limits import MAX_ID_LENGTH, MAX_MESSAGE_BYTES
from .text import replace_surrogates

SUBPROTOCOL = "compass.v1"
RUNNER_PATH = "/v1/runner"
CLIENT_PATH = "/v1/client"


def _by_kind(classes: Iterable[Any]) -> dict[str, Any]:
    return {each.kind: each for each in classes}


@frozen
class Role:
    """One end of a link: the keys of the ids it answers and asks with, and what it understands."""

    answers: str
    asks: str
    requests: Mapping[str, type[Request[Any]]] = field(converter=_by_kind)
    signals: Mapping[str, type[Signal]] = field(converter=_by_kind, default=())


RUNNER = Role("request_id", "call_id", get_args(Command), SIGNALS)
SERVER = Role("call_id", "request_id", get_args(Call))


@frozen
class Asked:
    """A request that has arrived."""

    id: str
    body: Request[Any]
    # This is when it was read, if a trace is being recorded.
    arrived: float | None = field(default=None, eq=False)


@frozen
class Malformed:
    """A request that cannot be run, but can be answered."""

    id: str
    error: CompassError


@frozen
class Answered:
    """A reply that has arrived. Only its caller knows its type, and decodes it by `read_reply`."""

    id: str
    frame: dict[str, Any]


@frozen
class _Error:
    code: str
    message: str = ""


def split(message: str | bytes) -> list[Any]:
    """Return the frames of a websocket message. Raises `ValueError` if it is not JSON text."""
    if not isinstance(message, str):
        raise ValueError("a binary message")
    parsed = codec.loads(message)
    return parsed if isinstance(parsed, list) else [parsed]


def read(
    frame: object, role: Role, now: float | None = None
) -> Asked | Malformed | Answered | Signal:
    """Decode one frame. Raises `ValueError` if it is too malformed even to be answered."""
    if not isinstance(frame, dict):
        raise ValueError("a frame that is not an object")
    if role.answers in frame and not (role.asks in frame and frame[role.answers] is None):
        request_id = _usable(frame[role.answers])
        try:
            return Asked(request_id, _body(frame, role.requests), now)
        except CompassError as error:
            return Malformed(request_id, error)
    if role.asks in frame:
        return Answered(_usable(frame[role.asks]), frame)
    try:
        signal: Signal = _body(frame, role.signals)
    except CompassError as error:
        raise ValueError(f"a frame with no id that is not a signal ({error.message})") from None
    return signal


def _usable(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        raise ValueError(f"an id that is not a string of 1 to {MAX_ID_LENGTH} characters")
    value.encode()  # A lone surrogate could not be sent back; this error is a `ValueError` too.
    return value


def _body(frame: dict[str, Any], known: Mapping[str, type]) -> Any:
    kinds = [key for key in frame if key in known]
    if not kinds:
        raise CompassError(Code.UNIMPLEMENTED, f"no known kind; expected one of {', '.join(known)}")
    if len(kinds) > 1:
        raise CompassError(Code.INVALID_ARGUMENT, f"one kind a frame, not {' and '.join(kinds)}")
    return codec.structure(frame[kinds[0]], known[kinds[0]], kinds[0])


def read_reply(frame: dict[str, Any], request: type[Request[R]]) -> R | CompassError:
    """Return the result or the error in a reply. A malformed reply becomes `INTERNAL`."""
    try:
        if frame.get("error") is None:
            result: R = codec.structure(frame.get(request.kind), result_type(request), request.kind)
            return result
        error = codec.structure(frame["error"], _Error, "error")
    except CompassError as malformed:
        return CompassError(Code.INTERNAL, f"the reply was malformed: {malformed.message}")
    return CompassError(Code.__members__.get(error.code, Code.INTERNAL), error.message)


def write_request(id_key: str, request_id: str, body: Request[Any]) -> str:
    """Encode a request. Raises `INVALID_ARGUMENT` if the peer could not receive it."""
    return _write(id_key, request_id, body.kind, body)


def digest(body: Request[Any]) -> bytes:
    """Return 16 bytes that are equal for equal requests, and keep none of their text."""
    text = body.kind + codec.canonical(body)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def write_signal(body: Signal) -> str:
    """Encode a signal. Raises `INVALID_ARGUMENT` if the peer could not receive it."""
    return _sendable(codec.dumps({body.kind: codec.unstructure(body)}))


def write_reply(id_key: str, request_id: str, kind: str, result: object) -> str:
    """Encode a result or a `CompassError`. A result that cannot be sent becomes an error."""
    if isinstance(result, CompassError):
        error = result
    else:
        try:
            return _write(id_key, request_id, kind, result)
        except CompassError as unsendable:
            error = CompassError(Code.INTERNAL, f"cannot send the result: {unsendable.message}")
    message = replace_surrogates(error.message[:8192])
    return codec.dumps({id_key: request_id, "error": {"code": error.code, "message": message}})


def _write(id_key: str, request_id: str, kind: str, body: object) -> str:
    # Most results are empty, and setting up the JSON encoder costs more than all the rest.
    text = "{}" if type(body) is Done else codec.dumps(codec.unstructure(body))
    return _sendable(f'{{"{id_key}":{codec.dumps(request_id)},"{kind}":{text}}}')


def _sendable(text: str) -> str:
    # The receiver drops the link over an oversize message, and would again after every reconnect.
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise CompassError(Code.INVALID_ARGUMENT, "the text is not valid Unicode") from None
    if size > MAX_MESSAGE_BYTES:
        raise CompassError(
            Code.INVALID_ARGUMENT, f"{size} bytes is over the {MAX_MESSAGE_BYTES} of a message"
        )
    return text
