"""The spool's files. Everything here blocks, so it runs through `Disk.run`.

One lifetime's entries fill a run of files, `<ordinal>-<first entry_seq>.spool`. Each line is

    <crc32 of the rest> <role><c if a checkpoint, or -> <JSON>

The first line is a header. The second is the highest acknowledged number, overwritten in place.
A file is deleted when all of it is acknowledged, so each header repeats the turns still open.
"""

import enum
import json
import logging
import os
import shutil
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from attrs import define, evolve, frozen

from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...protocol.limits import MiB
from .disk import Disk

logger = logging.getLogger(__name__)

VERSION = 1
_SEGMENT_BYTES = 4 * MiB
_BODY = len("01234567 p- ")


class EntryRole(enum.StrEnum):
    """What an entry means for recovery, which need not parse the plain ones."""

    PLAIN = "-"
    PROMPT = "p"
    TURN_END = "t"
    LIFETIME_END = "z"


class Record(NamedTuple):
    """One transcript entry, as the spool stores it."""

    json: str
    role: str = EntryRole.PLAIN
    checkpoint: bool = False


@frozen
class Header:
    """The start of a spool file, which says whose entries follow."""

    version: int
    session_id: str
    container_name: str
    agent: str
    # This makes idempotency keys unique across lifetimes.
    nonce: str
    first_seq: int = 1
    open_turns: tuple[str, ...] = ()


@define
class _Segment:
    """One file of a lifetime's spool."""

    path: Path
    first_seq: int
    ack_at: int
    size: int


def _line(record: Record) -> bytes:
    rest = f"{record.role}{'c' if record.checkpoint else '-'} {record.json}\n".encode()
    return b"%08x %s" % (zlib.crc32(rest), rest)


def _parse(line: bytes) -> Record | None:
    if not line.endswith(b"\n") or line[:8] != b"%08x" % zlib.crc32(line[9:]):
        return None
    return Record(line[_BODY:-1].decode(), chr(line[9]), line[10:11] == b"c")


def _ack_line(seq: int) -> bytes:
    return _line(Record(f"{seq:20}"))


_ACK_BYTES = len(_ack_line(0))


class Segments:
    """One lifetime's files. One thread may append while another reads and acknowledges."""

    def __init__(self, disk: Disk, folder: Path, ordinal: int, header: Header) -> None:
        self._disk = disk
        self._folder = folder
        self._segments: deque[_Segment] = deque()
        # Where the entry after `acked` begins in the first segment, or 0 if it is the first there.
        self._cursor = 0
        self.ordinal = ordinal
        self.header = header
        self.written = 0
        self.acked = 0

    @property
    def in_one_file(self) -> bool:
        return len(self._segments) == 1

    def append(self, records: Sequence[Record], open_turns: tuple[str, ...]) -> int:
        """Write and sync all of the records or none, and return their size on disk.

        `open_turns` are the turns that were open before these records.
        """
        data = b"".join(map(_line, records))
        if self._segments and (last := self._segments[-1]).size < _SEGMENT_BYTES:
            self._disk.write(last.path, last.size, data)
            last.size += len(data)
        else:
            header = evolve(self.header, first_seq=self.written + 1, open_turns=open_turns)
            head = _line(Record(codec.dumps(codec.unstructure(header))))
            path = self._folder / f"{self.ordinal:012}-{header.first_seq:016}.spool"
            self._disk.write(path, 0, head + _ack_line(0) + data)
            size = len(head) + _ACK_BYTES + len(data)
            self._segments.append(_Segment(path, header.first_seq, len(head), size))
        self.written += len(records)
        return len(data)

    def read(self, max_bytes: int) -> tuple[list[Record], int]:
        """Return the first unacknowledged records, at least one, and their size on disk.

        Raises `ValueError` if the first is damaged.
        """
        self._trim()
        segment = self._segments[0]
        start = self._cursor or segment.ack_at + _ACK_BYTES
        synced = segment.size - start
        records: list[Record] = []
        size = 0
        with segment.path.open("rb") as file:
            file.seek(start)
            while size < synced:
                line = file.readline()
                record = _parse(line)
                if records and (record is None or size + len(line) > max_bytes):
                    break
                if record is None:
                    raise ValueError(f"{segment.path} is damaged at byte {start + size}")
                records.append(record)
                size += len(line)
        return records, size

    def acknowledge(self, count: int, size: int) -> None:
        """Move past records of the first file. If the mark is lost, they are only sent again."""
        self.acked += count
        segment = self._segments[0]
        self._cursor = (self._cursor or segment.ack_at + _ACK_BYTES) + size
        try:
            with segment.path.open("r+b", buffering=0) as file:
                file.seek(segment.ack_at)
                file.write(_ack_line(self.acked))
            self._trim()
        except OSError as error:
            logger.debug("could not mark %s: %s", segment.path, error)

    def _trim(self) -> None:
        while len(self._segments) > 1 and self._segments[1].first_seq <= self.acked + 1:
            self._cursor = 0
            self._segments.popleft().path.unlink(missing_ok=True)

    def delete(self) -> None:
        for segment in self._segments:
            segment.path.unlink(missing_ok=True)

    def set_aside(self, why: str) -> None:
        _set_aside((segment.path for segment in self._segments), why)

    def load(self, file: BinaryIO, header: Header, found: "Recovered") -> bool:
        """Recover a file whose header has been read. Returns false if its end was damaged."""
        path, ack_at = Path(file.name), file.tell()
        if len(line := file.read(_ACK_BYTES)) < _ACK_BYTES:
            raise ValueError("it is cut short")
        # Without the mark, entries that the server has are only sent again.
        if (mark := _parse(line)) and int(mark.json) >= header.first_seq:
            self.acked = int(mark.json)
            self.delete()  # Earlier files were trimmed, but a power cut can bring them back.
            self._segments.clear()
            self._cursor = found.backlog = 0
        size = file.tell()
        while (record := _parse(line := file.readline())) is not None:
            size += len(line)
            self.written += 1
            found.note(record)
            if self.written > self.acked:
                found.backlog += len(line)
            elif not self._segments:
                self._cursor = size
        self._segments.append(_Segment(path, header.first_seq, ack_at, size))
        if line:
            file.seek(size)
            _keep_tail(file, path)
            file.truncate(size)
        os.fsync(file.fileno())  # A killed runner's last write may be only in the page cache.
        return not line


@define
class Recovered:
    """What an earlier runner left of one lifetime."""

    segments: Segments
    open_turns: dict[str, None]
    backlog: int = 0
    ended: bool = False
    # It is false if the server has more than the files do, as the numbering cannot continue then.
    usable: bool = True

    def note(self, record: Record) -> None:
        if record.role == EntryRole.PROMPT:
            self.open_turns[json.loads(record.json)["turn_id"]] = None
        elif record.role == EntryRole.TURN_END:
            self.open_turns.pop(json.loads(record.json)["turn_id"], None)
        self.ended = record.role == EntryRole.LIFETIME_END


def recover(disk: Disk, folder: Path) -> list[Recovered]:
    """Return every lifetime in the folder, oldest first. What is damaged is set aside."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lifetimes: dict[int, list[tuple[Path, Header | None]]] = {}
    for path in sorted(folder.glob(f"{'[0-9]' * 12}-*.spool")):
        # All headers come first, so that a newer format is refused before anything is touched.
        lifetimes.setdefault(int(path.name[:12]), []).append((path, _header(path)))
    found = (_recover_one(disk, folder, ordinal, files) for ordinal, files in lifetimes.items())
    return [each for each in found if each is not None]


def _header(path: Path) -> Header | None:
    with path.open("rb") as file:
        if (record := _parse(file.readline())) is None:
            return None
    fields = json.loads(record.json)
    if fields["version"] > VERSION:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"{path} has format {fields['version']}, newer than {VERSION}; upgrade compass-runner",
        )
    return codec.structure(fields, Header, path.name)


def _recover_one(
    disk: Disk, folder: Path, ordinal: int, files: list[tuple[Path, Header | None]]
) -> Recovered | None:
    found = None
    unused = deque(path for path, _ in files)
    for path, header in files:
        if header is None or (found and header.first_seq != found.segments.written + 1):
            break
        if found is None:
            found = Recovered(
                Segments(disk, folder, ordinal, header), dict.fromkeys(header.open_turns)
            )
            found.segments.written = found.segments.acked = header.first_seq - 1
        with path.open("r+b") as file:
            file.readline()
            try:
                whole = found.segments.load(file, header, found)
            except ValueError:
                break
        unused.popleft()
        if not whole:
            break
    if len(unused) == 1 and unused[0].stat().st_size == 0:
        unused.pop().unlink()  # Its runner was killed between making and writing it.
    _set_aside(unused, "it is empty or damaged, or follows a file that is")
    if found and found.segments.acked > found.segments.written:
        found.segments.set_aside("it is shorter than what the server has stored")
        found.usable = False
    return found


def _set_aside_path(path: Path) -> Path:
    folder = path.parent / "set-aside"
    # Ordinals start again once the spool is empty, so a name alone could be taken.
    name = f"{path.stem}-{os.urandom(4).hex()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError:  # A full disk has no room for a folder, but still allows a rename.
        return path.with_name(f"{name}.set-aside")
    return folder / f"{name}.spool"


def _keep_tail(file: BinaryIO, path: Path) -> None:
    try:
        with _set_aside_path(path).with_suffix(".tail").open("ab") as tail:
            shutil.copyfileobj(file, tail)
        logger.warning("%s was cut short or damaged; the rest is in %s", path, tail.name)
    except OSError as error:  # A runner must start on a full disk, or `remove` could not free it.
        logger.error("%s was cut short or damaged, and the rest could not be kept: %s", path, error)


def _set_aside(paths: Iterable[Path], why: str) -> None:
    # The newest goes first. If we died midway, a later file left alone would look like a spool
    # that had been trimmed.
    for path in sorted(paths, reverse=True):
        logger.warning("set aside %s: %s", path.rename(_set_aside_path(path)), why)
