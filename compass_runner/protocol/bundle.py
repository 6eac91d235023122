"""A config bundle: a small tree of files as a gzipped tar archive in base64.

Bundles are unpacked into memory and hold only plain files with checked names, so there is no
link to follow and no path that leaves the folder they are written to.
"""

import base64
import gzip
import io
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import PurePosixPath

from attrs import frozen

from .errors import Code, CompassError
from .limits import MAX_CONFIG_ARCHIVE_BYTES, MAX_CONFIG_BYTES, MAX_CONFIG_FILES, KiB, MiB

# This allows for the files, and a header and padding for each.
_MAX_TAR_BYTES = MAX_CONFIG_BYTES + MAX_CONFIG_FILES * 4 * KiB
_TOO_BIG = f"it holds over {MAX_CONFIG_BYTES // MiB} MiB; leave the large files out"
_TOO_MANY = f"it holds over {MAX_CONFIG_FILES} files; leave some out"


@frozen
class File:
    """A file for `Container.put_tree` to write: its content, and whether it may be run."""

    data: bytes
    executable: bool = False


def _refuse(problem: str) -> CompassError:
    return CompassError(Code.INVALID_ARGUMENT, f"bad config bundle: {problem}")


def _check(files: Mapping[str, File]) -> None:
    if len(files) > MAX_CONFIG_FILES:
        raise _refuse(_TOO_MANY)
    if sum(len(file.data) for file in files.values()) > MAX_CONFIG_BYTES:
        raise _refuse(_TOO_BIG)
    for name in files:
        parts = name.split("/")
        if not name.isprintable() or any(part in ("", ".", "..") for part in parts):
            raise _refuse(f"{name[:200]!r} is not a plain relative path")
        if len(name.encode()) > 1024 or any(len(part.encode()) > 255 for part in parts):
            raise _refuse(f"the path {name[:200]!r} is too long")
        if any(str(parent) in files for parent in PurePosixPath(name).parents):
            raise _refuse(f"{name!r} is inside something that is a file")


def _check_packed(size: int) -> None:
    if size > MAX_CONFIG_ARCHIVE_BYTES:
        raise _refuse(f"it packs to over {MAX_CONFIG_ARCHIVE_BYTES // MiB} MiB; make it smaller")


def pack(files: Mapping[str, File]) -> str:
    """Return the archive of these files. Raises `INVALID_ARGUMENT` for a bad name or size.

    The same files always give the same archive, so an unchanged push can be recognised.
    """
    _check(files)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, file in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(file.data)
            member.mode = 0o755 if file.executable else 0o644
            tar.addfile(member, io.BytesIO(file.data))
    packed = gzip.compress(buffer.getvalue(), mtime=0)
    _check_packed(len(packed))
    return base64.b64encode(packed).decode()


def unpack(archive: str) -> dict[str, File]:
    """Return an archive's files. Raises `INVALID_ARGUMENT` unless they pass every check."""
    try:
        packed = base64.b64decode(archive, validate=True)
        _check_packed(len(packed))
        plain = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MAX_TAR_BYTES + 1)
        if len(plain) > _MAX_TAR_BYTES:
            raise _refuse(_TOO_BIG)
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as tar:
            files = _read(tar)
    except (ValueError, OSError, EOFError, RecursionError, zlib.error, tarfile.TarError) as error:
        raise _refuse(f"it is not a gzipped tar file in base64 ({error})") from None
    _check(files)
    return files


def _read(tar: tarfile.TarFile) -> dict[str, File]:
    files: dict[str, File] = {}
    for member in tar:
        if member.isdir():
            continue
        if not member.isreg() or member.issparse() or not (data := tar.extractfile(member)):
            raise _refuse(f"{member.name[:200]!r} is not a plain file")
        if len(files) == MAX_CONFIG_FILES:
            raise _refuse(_TOO_MANY)
        files[member.name.removeprefix("./")] = File(data.read(), bool(member.mode & 0o100))
    return files
