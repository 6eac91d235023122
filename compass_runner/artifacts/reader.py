"""Reads an archive's entries from its chunks, within the format's limits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator

from ..protocol.artifacts import Chunk, decode
from ..protocol.limits import MAX_ARTIFACT_BYTES, MAX_ARTIFACT_FILES
from .format import END, MAX_LINE, ArchiveEntry, damaged, decompress

# A part of the reading. It is sent the next piece of the stream whenever it yields.
Reading = Generator[None, bytes, None]


class ArchiveReader(ABC):
    """A subclass writes each entry somewhere, and takes a file's content with `_copy`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._size = 0
        self.has_ended = False
        self.reading = self._read_all()
        next(self.reading)

    def feed(self, chunk: Chunk) -> None:
        """Write what this chunk holds. This blocks."""
        data = decompress(decode(chunk.data))
        self._size += len(data)
        if self.has_ended or not data or self._size > MAX_ARTIFACT_BYTES:
            raise damaged("they are too long")
        self.reading.send(data)
        if chunk.last and not self.has_ended:
            raise damaged("they are cut short")

    def _begin(self) -> None:  # noqa: B027
        """Prepare for the entries, now that the first chunk has proved readable."""

    @abstractmethod
    def _write(self, entry: ArchiveEntry) -> Reading: ...

    def _read_all(self) -> Reading:
        self._buffer += yield
        self._begin()
        for _ in range(MAX_ARTIFACT_FILES + 1):
            while not (end := self._buffer.find(b"\n", 0, MAX_LINE) + 1):
                if len(self._buffer) > MAX_LINE:
                    raise damaged("an entry is too long")
                self._buffer += yield
            if (line := self._take(end)) == END:
                self.has_ended = True
                yield
            yield from self._write(ArchiveEntry.parse(line))
        raise damaged("they have too many files")

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _copy(self, size: int, write: Callable[[bytes], object]) -> Reading:
        while size:
            if not self._buffer:
                self._buffer += yield
            write(piece := self._take(size))
            size -= len(piece)
