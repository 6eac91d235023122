"""Takes artifacts from runners, gives them to runners and clients, and deletes discarded ones.

Each call moves one chunk, in a query of its own, so a large archive never holds the store or a link
for long. `fail-closed`: a runner is answered only for a container in which it runs a step.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from sqlalchemy import Connection

from ..protocol import artifacts as wire
from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.fields import Done
from ..protocol.limits import ARTIFACT_CHUNK_BYTES, MAX_ARTIFACT_BYTES, MiB
from ..store import artifacts, claims, placement, plans, steps
from ..store.placement import Lease
from ..store.prepared import Row
from ..store.sessions import derived_id
from ..store.store import Store

log = logging.getLogger(__name__)

_MAX_NOTES = 4
# Seconds between looks for what another process has discarded and left.
_LOOK_EVERY = 600


async def answer(store: Store, lease: Lease, call: wire.ArtifactCall) -> object:
    """Return the reply to a runner's call. A cancelled write may still be stored."""
    match call:
        case wire.PutArtifacts():
            await store.write(_put, lease, call, wire.decode(call.data))
            return Done()
        case wire.ListArtifacts():
            return await store.read(_list, lease, call)
        case wire.FetchArtifacts():
            return await store.read(_fetch, lease, call)


def _claim_of(db: Connection, lease: Lease, container: str) -> Row:
    """Return the claim of the step that this runner has in this container, or refuse."""
    placed = placement.find_container(db, lease.tenant, container)
    claim = claims.in_container(db, lease.tenant, container)
    if placed is None or claim is None or {placed.runner_id, claim.runner_id} != {lease.runner_id}:
        raise CompassError(Code.PERMISSION_DENIED, "this runner has no step in that container")
    return claim


def _put(db: Connection, lease: Lease, call: wire.PutArtifacts, data: bytes) -> None:
    if call.seq == 0:  # Otherwise its claim could end unseen, and nothing would discard it.
        plans.lock(db)
    placement.check_epoch(db, lease)
    claim = _claim_of(db, lease, call.container_name)
    if claim.halt is not None:  # The commands that stop the step are waiting behind the upload.
        raise CompassError(Code.ABORTED, "its step is being stopped")
    if call.seq * ARTIFACT_CHUNK_BYTES >= MAX_ARTIFACT_BYTES:
        limit = f"its artifacts pass the limit of {MAX_ARTIFACT_BYTES / MiB:g} MiB"
        raise CompassError(Code.INVALID_ARGUMENT, limit)
    archive_id = derived_id(claim.token, call.upload_id)
    if call.seq == 0 and artifacts.get(db, archive_id) is None:
        step = steps.get(db, claim.plan_id, claim.position)
        artifacts.begin(db, archive_id, claim.plan_id, step.key, claim.token)
    if not artifacts.append(db, archive_id, call.seq, data):
        raise CompassError(Code.INVALID_ARGUMENT, f"chunk {call.seq} is not next in that upload")
    if call.last:
        artifacts.complete(db, archive_id, call.notes[:_MAX_NOTES])


def _list(db: Connection, lease: Lease, call: wire.ListArtifacts) -> wire.ArchiveList:
    claim = _claim_of(db, lease, call.container_name)
    rows, archives = steps.graph(db, claim.plan_id), artifacts.published(db, claim.plan_id)
    waits_for = {row.position: row.waits_for or () for row in rows}
    # The order of a plan's file leaves ticked steps out, so any step below one may depend on it.
    ticked = [row.position for row in rows[: claim.position] if row.ticked and row.key in archives]
    sources = set(dependencies_first(waits_for, [*waits_for[claim.position], *ticked]))
    keys = (rows[at].key for at in dependencies_first(waits_for, waits_for) if at in sources)
    return wire.ArchiveList(tuple(archives[key] for key in keys if key in archives))


def dependencies_first(waits_for: Mapping[int, Sequence[int]], starts: Iterable[int]) -> list[int]:
    """Return `starts` in order, each after all that it depends on, directly or not.

    The stack is explicit, since a chain may be thousands of steps long.
    """
    order: list[int] = []
    seen: set[int] = set()
    stack = [(-1, iter(starts))]
    while stack:
        if (at := next(stack[-1][1], None)) is None:
            order.append(stack.pop()[0])
        elif at not in seen:
            seen.add(at)
            stack.append((at, iter(waits_for[at])))
    return order[:-1]


def _fetch(db: Connection, lease: Lease, call: wire.FetchArtifacts) -> wire.Chunk:
    claim = _claim_of(db, lease, call.container_name)
    archive = artifacts.get(db, call.archive_id)
    if not archive or (archive.plan_id, archive.state) != (
        claim.plan_id,
        artifacts.State.PUBLISHED,
    ):
        raise CompassError(Code.PERMISSION_DENIED, "that step's plan has no such artifacts")
    return _chunk(db, archive, call.seq)


def read(db: Connection, tenant: str, request: wire.ReadArtifacts) -> wire.Chunk:
    """Answer a client. Raises `NOT_FOUND`, or `FAILED_PRECONDITION` if the step has stored none."""
    step = steps.find(db, tenant, request.plan_id, request.step)
    if archive := artifacts.of_step(db, request.plan_id, step.key):
        return _chunk(db, archive, request.seq)
    if not steps.definition(step).artifacts:
        why = "it has no `artifacts` field"
    elif step.state != "done":
        why = f"it is {step.state}, and only a step that is done has any"
    else:
        why = "it was done before it had that field" if step.result else "it was only ticked"
    raise CompassError(Code.FAILED_PRECONDITION, f"step {step.id} has no artifacts: {why}")


def _chunk(db: Connection, archive: Row, seq: int) -> wire.Chunk:
    if (data := artifacts.chunk(db, archive.id, seq)) is None:
        raise CompassError(Code.NOT_FOUND, f"the artifacts have no chunk {seq}")
    return wire.Chunk(archive.id, wire.encode(data), last=seq + 1 == archive.chunks)


async def delete_discarded(store: Store) -> None:
    """Delete every discarded archive. It does no harm if this is cancelled, or runs twice."""
    while archive_id := await store.read(artifacts.first_discarded):
        while await store.write(artifacts.delete_some, archive_id):
            pass


async def keep_deleting(store: Store) -> NoReturn:
    """Delete archives as they are discarded, until cancelled."""
    with store.changes.watch(artifacts.DISCARDED) as watch:
        while True:
            try:
                await delete_discarded(store)
            except Exception as error:
                log.info("%s", as_refusal(error, "deleting artifacts").message)
            await watch.wait(_LOOK_EVERY)
