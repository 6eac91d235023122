"""Rewrites an archive as a tar file, a chunk at a time, for those who fetch it over HTTP."""

import tarfile

from ..protocol.artifacts import Chunk, decode
from ..protocol.errors import Code, CompassError
from .format import END, MAX_LINE, Entry, Kind, damaged, decompress

_TYPES = {Kind.FILE: tarfile.REGTYPE, Kind.FOLDER: tarfile.DIRTYPE, Kind.LINK: tarfile.SYMTYPE}


class TarWriter:
    def __init__(self) -> None:
        self._archive_id: str | None = None
        self._buffer = bytearray()
        # How much of the current file has yet to come, and the zeros that then fill its last block.
        self._left = 0
        self._padding = b""
        self.has_ended = False

    def convert(self, chunk: Chunk) -> bytes:
        """Return the next part of the tar file. This blocks, and raises `CompassError`."""
        if self._archive_id not in (None, chunk.archive_id):
            raise CompassError(Code.ABORTED, "the step has changed meanwhile; try again")
        self._archive_id = chunk.archive_id
        self._buffer += decompress(decode(chunk.data))
        parts = []
        while self._buffer and not self.has_ended:
            if self._left:
                parts.append(piece := self._take(self._left))
                self._left -= len(piece)
                parts.append(b"" if self._left else self._padding)
            elif end := self._buffer.find(b"\n", 0, MAX_LINE) + 1:
                parts.append(self._header(self._take(end)))
            elif len(self._buffer) > MAX_LINE:
                raise damaged("an entry is too long")
            else:
                break
        if chunk.last and not self.has_ended:
            raise damaged("they are cut short")
        return b"".join(parts)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _header(self, line: bytes) -> bytes:
        if line == END:
            self.has_ended = True
            return bytes(2 * tarfile.BLOCKSIZE)
        entry = Entry.parse(line)
        info = tarfile.TarInfo(entry.path)
        info.type, info.linkname = _TYPES[entry.kind], entry.target
        info.mtime = entry.mtime_ns // 10**9
        info.mode = 0o644 if entry.kind == Kind.FILE and not entry.executable else 0o755
        info.size = self._left = entry.size if entry.kind == Kind.FILE else 0
        self._padding = bytes(-info.size % tarfile.BLOCKSIZE)
        return info.tobuf(tarfile.PAX_FORMAT)
