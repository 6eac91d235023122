"""Settings of the whole process, which are a program's to make and never a library's."""

import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def fill_closed_streams() -> None:
    """After `>&-`, the next file or socket opened would get that number, and our output with it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def raise_open_files_limit() -> None:
    """Each session holds several descriptors, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The kernel may allow less than the hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def collect_less_often() -> None:
    """By default the collector would run several times over one message of transcript entries."""
    gc.set_threshold(10_000)


@contextmanager
def importing() -> Iterator[None]:
    """What libraries make as they load lasts for ever, so the collector need never walk it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
