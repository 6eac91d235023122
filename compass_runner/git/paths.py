"""Helpers for file names, which git and Linux treat as bytes that need not be text."""

import os
from collections.abc import Iterable, Iterator
from itertools import accumulate


def readable(name: str | os.PathLike[str]) -> str:
    """Return a file name as text that can be shown or sent. Bytes that are not UTF-8 become U+FFFD.

    It also serves for git's output, which is decoded in the same way as file names.
    """
    return os.fsencode(name).decode(errors="replace")


def nul_terminated(paths: Iterable[str]) -> bytes:
    """Return `paths` as the input of a git command that was given `-z --stdin`."""
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def prefixes(path: str) -> Iterator[str]:
    """Yield each folder on the way to `path`, and then the path: `a`, `a/b`, `a/b/c`."""
    return accumulate(path.split("/"), "{}/{}".format)
