import base64
import gzip
import io
import tarfile

import pytest

from compass_runner.protocol.bundle import File, pack, unpack
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.limits import MAX_CONFIG_FILES, MiB

FILES = {"bin/run": File(b"#!/bin/sh", executable=True), "é.txt": File(b"")}


def archive_of(name, kind=tarfile.REGTYPE):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type = kind
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(member)
    return base64.b64encode(buffer.getvalue()).decode()


def test_files_survive_the_trip():
    assert unpack(pack(FILES)) == FILES


def test_the_same_files_give_the_same_archive():
    assert pack(FILES) == pack(dict(reversed(FILES.items())))


@pytest.mark.parametrize("name", ["../a", "/a", "a//b", "a\nb", "x" * 256], ids=lambda n: n[:5])
def test_a_path_must_be_plain(name):
    with pytest.raises(CompassError, match="path"):
        pack({name: File(b"")})
    with pytest.raises(CompassError, match="path"):
        unpack(archive_of(name))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_plain_files_are_unpacked(kind):
    with pytest.raises(CompassError, match="not a plain file"):
        unpack(archive_of("a", kind))


def test_a_file_cannot_hold_another():
    with pytest.raises(CompassError, match="inside"):
        pack({"a": File(b""), "a/b": File(b"")})


def test_the_number_of_files_is_bounded():
    with pytest.raises(CompassError, match="files"):
        pack({str(number): File(b"") for number in range(MAX_CONFIG_FILES + 1)})


def test_an_archive_that_expands_too_far_is_refused():
    with pytest.raises(CompassError, match="MiB"):
        unpack(base64.b64encode(gzip.compress(bytes(MiB)) * 1000).decode())


@pytest.mark.parametrize("archive", ["", "!", "é", "AAAA", pack(FILES)[:40]])
def test_junk_is_refused(archive):
    with pytest.raises(CompassError, match="not a gzipped tar"):
        unpack(archive)
