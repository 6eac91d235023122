"""Settings of the whole process, which a program may change but a library must not."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def fill_closed_streams() -> None:
    """Open /dev/null on any of descriptors 0 to 2 that is closed.

    After `>&-`, the next file or socket opened would get that number, and our output with it.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def raise_open_files_limit() -> None:
    """Raise the soft limit on open files to the hard limit.

    Each session holds several descriptors, and the usual soft limit is only 1,024.
    """
    import resource  # Windows lacks it, and must get as far as the message in `main`.

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The kernel may allow less than the hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def collect_less_often() -> None:
    """Make the garbage collector run less often.

    By default it would run several times during one message of transcript entries.
    """
    gc.set_threshold(10_000)


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector during slow imports, and exempt what they made from it.

    What libraries make as they load is never freed, so the collector need never walk it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
