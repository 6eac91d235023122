"""Rewrites an archive as a tar file, a chunk at a time, for those who fetch it over HTTP."""

import tarfile

from ..protocol.artifacts import Chunk
from ..protocol.errors import Code, CompassError
from .format import ArchiveEntry, Kind
from .reader import ArchiveReader, Reading

_TRAILER = bytes(2 * tarfile.BLOCKSIZE)
_TYPES = {Kind.FILE: tarfile.REGTYPE, Kind.FOLDER: tarfile.DIRTYPE, Kind.LINK: tarfile.SYMTYPE}


class TarWriter(ArchiveReader):
    def __init__(self) -> None:
        super().__init__()
        self._archive_id: str | None = None
        self._written = bytearray()

    def convert(self, chunk: Chunk) -> bytes:
        """Return the next part of the tar file. This blocks, and raises `CompassError`."""
        if self._archive_id not in (None, chunk.archive_id):
            raise CompassError(Code.ABORTED, "the step has changed meanwhile; try again")
        self._archive_id = chunk.archive_id
        self._written.clear()
        self.feed(chunk)
        return bytes(self._written) + (_TRAILER if self.has_ended else b"")

    def _write(self, entry: ArchiveEntry) -> Reading:
        info = tarfile.TarInfo(entry.path)
        info.type, info.linkname = _TYPES[entry.kind], entry.target
        info.mtime = entry.mtime_ns // 10**9
        info.mode = 0o644 if entry.kind == Kind.FILE and not entry.executable else 0o755
        info.size = entry.size if entry.kind == Kind.FILE else 0
        self._written += info.tobuf(tarfile.PAX_FORMAT)
        yield from self._copy(info.size, self._written.extend)
        self._written += bytes(-info.size % tarfile.BLOCKSIZE)
