"""Uploads a step's artifacts, and restores those of the steps that it depends on.

A transfer has one chunk in flight, and reads or writes it in a thread. A transfer that is cut short
begins again from its first chunk. The caller holds the container's lock.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import trio

from ..artifacts import pack
from ..artifacts.format import refusal, shown
from ..artifacts.unpack import Unpacked, unpack
from ..engines.interface import Container
from ..git import secrets
from ..git.paths import listing
from ..git.workspaces import Workspaces
from ..link.calls import new_id
from ..protocol import artifacts as wire
from ..protocol.fields import Done, R, Request
from .uplink import Uplink

# So many chunks of all transfers may be in flight, which bounds what a command can wait behind.
_IN_FLIGHT = 4


class Artifacts:
    """Moves archives of files between containers and the server."""

    def __init__(self, uplink: Uplink, workspaces: Workspaces) -> None:
        self._uplink = uplink
        self._workspaces = workspaces
        self._in_flight = trio.CapacityLimiter(_IN_FLIGHT)

    async def save(self, container: Container, paths: Sequence[str]) -> Done:
        """Upload what `paths` match. Raises `FAILED_PRECONDITION` if that cannot be stored."""
        root, hidden = container.workspace, await self._workspaces.secrets_of(container)
        committed = (await self._workspaces.tracked(container)).files
        found = await trio.to_thread.run_sync(pack.select, root, paths, committed)
        what = "special files, .git and links that lead out are not stored as artifacts"
        left_out = listing(found.left_out)
        notes = (secrets.mask(f"{what}: {left_out}", hidden),) if left_out else ()
        chunks = pack.chunks(root, found.entries, partial(_refuse_secrets, hidden))
        put = partial(wire.PutArtifacts, container_name=container.name, upload_id=new_id())
        seq, last = 0, False
        try:
            while not last:
                chunk, last = await trio.to_thread.run_sync(next, chunks)
                data = wire.encode(chunk)
                await self._call(put(seq=seq, data=data, last=last, notes=notes if last else ()))
                seq += 1
        finally:
            chunks.close()
        return Done()

    async def restore(self, container: Container) -> None:
        """Unpack the archives that the server lists for a new container, one over the other."""
        listed = await self._call(wire.ListArtifacts(container.name))
        tracked = await self._workspaces.tracked(container)
        # Every step of a long chain may have stored the same folder.
        paths, skipped = set[str](), set[str]()
        for archive_id in listed.archive_ids:
            fetch = partial(self._fetch, container.name, archive_id)
            unpacked = await unpack(fetch, container.workspace, tracked)
            paths.update(unpacked.paths)
            skipped.update(unpacked.skipped)
        await self._workspaces.note_restored(container, Unpacked([*paths], [*skipped]))

    async def _fetch(self, container_name: str, archive_id: str, seq: int) -> wire.Chunk:
        return await self._call(wire.FetchArtifacts(container_name, archive_id, seq))

    async def _call(self, call: Request[R]) -> R:
        async with self._in_flight:
            return await self._uplink.transfer(call)


def _refuse_secrets(hidden: Sequence[str], path: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Pass on the pieces of a file, unless they hold a secret, even one that spans two."""
    overlap, tail = secrets.longest(hidden), b""
    for piece in pieces:
        if hidden:
            if secrets.is_in(window := tail + piece, hidden):
                raise refusal(
                    f"its artifact {shown(secrets.mask(path, hidden))} holds a secret; keep the"
                    " secret out of it, or leave it out of `artifacts`"
                )
            tail = window[-overlap:]
        yield piece
