"""Serves the operations of `table`. Each goes the way that a websocket client's request goes."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import count, groupby
from typing import Any

import attrs
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ...artifacts.tar import TarWriter
from ...protocol import api, plans
from ...protocol.artifacts import ReadArtifacts
from ...protocol.errors import CompassError
from ...protocol.fields import Request
from ...server.client_handler import answer
from .. import streams
from ..calls import Call, call_of
from . import decoding, openapi
from .table import OPERATIONS, Entry, Operation, Shape, Transcript

Ask = Callable[[Request[Any]], Awaitable[Any]]


def routes() -> list[Route]:
    """Return every route under `/v1`."""
    document = openapi.document()

    async def describe(http: HttpRequest) -> Response:
        prefix = http.scope["raw_path"].decode().removesuffix(http.scope["path"])
        described = document | {"servers": [{"url": prefix or "/"}]}
        return _json_response(await call_of(http).in_thread(_dumps, described))

    return [Route("/v1/openapi.json", describe), *routes_for(OPERATIONS, "/v1")]


def routes_for(operations: Sequence[Operation], under: str) -> list[Route]:
    """Return one route for each path, so that a 405 can name all the methods of that path."""
    found = []
    for path, those in groupby(sorted(operations, key=lambda x: x.path), lambda x: x.path):
        by_method = {each.method: each for each in those}
        found.append(Route(under + path, partial(_serve, by_method), methods=list(by_method)))
    return found


def _json_response(body: str, status: int = 200) -> Response:
    return Response(body, status, None, "application/json")


def error_response(error: CompassError, status: int) -> Response:
    return _json_response(_dumps(_error(error)), status)


def _error(error: CompassError) -> object:
    return {"error": {"code": error.code, "message": error.message}}


def _dumps(value: object) -> str:
    return json.dumps(value, default=partial(attrs.asdict, recurse=False)) + "\n"


async def _serve(by_method: dict[str, Operation], http: HttpRequest) -> Response:
    call, operation = call_of(http), by_method[http.method.replace("HEAD", "GET")]
    who, request_id = call.who, decoding.request_id(http)
    request = await decoding.decode(operation, http)

    async def ask(request: Request[Any]) -> Any:
        result = await answer(call.api, who, request, request_id)
        return _with_parsed_entries(result) if isinstance(result, api.TranscriptPage) else result

    if operation.shape is Shape.TAR:
        assert isinstance(request, ReadArtifacts)
        return await _tar(call, ask, request)
    if operation.shape is Shape.FOLLOWED:
        assert isinstance(request, plans.ReadEvents | api.ReadTranscript)
        resumed = decoding.count_in(http.headers, "last-event-id")
        request = attrs.evolve(request, after_seq=resumed or request.after_seq)
        if streams.is_wanted(http):
            # The first page is read now, so that a refusal still has its status.
            first = await ask(attrs.evolve(request, wait=False))
            return streams.EventStream(partial(_follow, ask, request, first))
    result = await ask(request)
    if operation.shape is Shape.ONLY_ITEM:
        [result] = result.plans if isinstance(result, plans.PlanList) else result.statuses
    # A short answer, such as that to a `stop` or a `prompt`, must not wait behind long ones.
    only_reads = operation.method == "GET" or operation.path in ("/previews", "/continuations")
    is_long = only_reads and operation.shape is not Shape.ONLY_ITEM
    body = await call.in_thread(_dumps, result) if is_long else _dumps(result)
    return _json_response(body, operation.status)


def _with_parsed_entries(page: api.TranscriptPage) -> Transcript:
    entries = (Entry(e.entry_seq, json.loads(e.entry_json), e.checkpoint) for e in page.entries)
    return Transcript(tuple(entries), page.more, page.live)


async def _follow(
    ask: Ask,
    request: plans.ReadEvents | api.ReadTranscript,
    page: plans.EventPage | Transcript,
    emit: streams.Emit,
) -> None:
    """Send each item as an event, and then `end`, or `error` if the rest cannot be read."""
    turn = request.turn_id if isinstance(request, api.ReadTranscript) else None
    while True:
        items: Sequence[Any] = page.entries if isinstance(page, Transcript) else page.events
        goes_on = page.more or (page.live if isinstance(page, Transcript) else page.running)
        request = attrs.evolve(request, after_seq=items[-1].seq if items else request.after_seq)
        if turn is not None:
            items = [entry for entry in items if entry.data.get("turn_id") == turn]
            goes_on &= not any(entry.data["type"] == "turn_end" for entry in items)
        await emit(b"".join(streams.event(attrs.asdict(each), id=each.seq) for each in items))
        if not goes_on:
            return await emit(streams.event({}, name="end"))
        try:
            page = await ask(attrs.evolve(request, wait=True))
        except CompassError as error:
            return await emit(streams.event(_error(error), name="error"))


async def _tar(call: Call, ask: Ask, request: ReadArtifacts) -> Response:
    """If a later chunk fails, the response is cut off, which a client sees as an error."""
    writer, chunk = TarWriter(), await ask(request)
    first = await call.in_thread(writer.convert, chunk)

    async def pieces() -> AsyncIterator[bytes]:
        yield first
        for seq in count(1):
            if writer.has_ended:
                return
            chunk = await ask(attrs.evolve(request, seq=seq))
            yield await call.in_thread(writer.convert, chunk)

    return StreamingResponse(pieces(), media_type="application/x-tar")
