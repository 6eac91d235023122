"""The entries and chunks of an archive, and which paths and links it may hold."""

import enum
import json
import os
import zlib

from attrs import asdict, field, frozen
from attrs.validators import ge, instance_of, lt

from ..protocol.errors import Code, CompassError
from ..protocol.limits import ARTIFACT_CHUNK_BYTES, KiB
from ..protocol.text import replace_surrogates

VERSION = 1
END = b"\n"
# This is enough for a path and a link's target in which every character is escaped.
MAX_LINE = 128 * KiB
MAX_PATH = 4096


class Kind(enum.StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


@frozen
class ArchiveEntry:
    """One file, folder or link. A folder comes before its contents."""

    path: str = field(validator=instance_of(str))
    kind: Kind = field(converter=Kind)
    size: int = field(default=0, validator=[instance_of(int), ge(0)])
    executable: bool = False
    mtime_ns: int = field(default=0, validator=[instance_of(int), ge(0), lt(2**63)])
    target: str = field(default="", validator=instance_of(str))
    # Whether the step's commit has it too. Later steps then get it from git, as it is by then.
    committed: bool = False

    @property
    def is_safe(self) -> bool:
        """Whether it is inside the folder and outside `.git`, and as a link also leads there."""
        parts = self.path.split("/")
        if len(self.path) > MAX_PATH or not all(map(_is_plain, parts)):
            return False
        if self.kind != Kind.LINK:
            return True
        if self.target[:1] in ("", "/") or len(self.target) > MAX_PATH:
            return False
        # A `..` after a name is refused, as that name may be a link to a folder at any depth.
        way = [part for part in self.target.split("/") if part not in ("", ".")]
        ups = way.count("..")
        return ups < len(parts) and all(map(_is_plain, way[ups:]))

    def line(self) -> bytes:
        fields = asdict(self, filter=lambda _, value: bool(value))
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, line: bytes) -> "ArchiveEntry":
        """Read a line. Raises `FAILED_PRECONDITION` unless it is an entry that is safe."""
        try:
            entry = cls(**json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise damaged("an entry cannot be read") from None
        if not entry.is_safe:
            raise damaged(f"{shown(entry.path)} leads out of the folder, or into .git")
        return entry


def _is_plain(name: str) -> bool:
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return name.lower() not in ("", ".", "..", ".git") and "\0" not in name


def compress(data: bytes) -> bytes:
    """Return a piece of the stream as a chunk."""
    # Wheels and images are compressed already, and zlib would be the slowest part for them.
    sample = data[: 8 * KiB]
    shrinks = len(zlib.compress(sample, 1)) < 0.9 * len(sample)
    return bytes([VERSION]) + zlib.compress(data, 1 if shrinks else 0)


def decompress(chunk: bytes) -> bytes:
    """Return a chunk's piece of the stream. Raises `FAILED_PRECONDITION` if it cannot."""
    if chunk and chunk[0] > VERSION:
        raise refusal(
            f"the artifacts are stored in format {chunk[0]}, and this version reads {VERSION};"
            " upgrade compass-runner"
        )
    reader = zlib.decompressobj()
    try:
        data = reader.decompress(chunk[1:], ARTIFACT_CHUNK_BYTES + 1)
    except zlib.error:
        raise damaged("a chunk cannot be read") from None
    if not reader.eof or len(data) > ARTIFACT_CHUNK_BYTES:
        raise damaged("a chunk is too long or cut short")
    return data


def shown(path: str) -> str:
    """Return a path as it is quoted in a message."""
    return repr(replace_surrogates(path)[-200:])


def refusal(message: str) -> CompassError:
    return CompassError(Code.FAILED_PRECONDITION, message)


def damaged(problem: str) -> CompassError:
    return refusal(f"the stored artifacts are damaged: {problem}; run their step again")
