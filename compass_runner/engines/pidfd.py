"""Sends signals that reach one process, and never another that has since been given its PID."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

# A Python built for old kernels, as conda's is, lacks both wrappers. These numbers are the same on
# every architecture but Alpha and MIPS.
_SEND_SIGNAL, _OPEN = 424, 434


def _system_call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@contextmanager
def signaller(pid: int) -> Iterator[Callable[[int], object]]:
    """Give a function that signals the process that has `pid` now.

    Opening and signalling both raise `ProcessLookupError` if that process has gone.
    """
    wrapped = hasattr(os, "pidfd_open") and hasattr(signal, "pidfd_send_signal")
    fd = os.pidfd_open(pid) if wrapped else _system_call(_OPEN, pid, 0)
    try:
        if wrapped:
            yield partial(signal.pidfd_send_signal, fd)
        else:
            yield lambda number: _system_call(_SEND_SIGNAL, fd, number, 0, 0)
    finally:
        os.close(fd)
