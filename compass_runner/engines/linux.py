"""The built-in engines can be imported on any system, but made only on Linux.

They find processes through /proc and resource limits, and signal them through pidfds. Their
modules therefore use such calls only inside functions, and tolerate a missing `fcntl`, `resource`
or `termios` at import.
"""

import os
import sys

from ..protocol.errors import Code, CompassError


def require_linux(engine: str) -> None:
    """Raise `FAILED_PRECONDITION`, naming `engine`, unless Linux's system calls are available."""
    if sys.platform != "linux" or not hasattr(os, "O_PATH"):
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"the {engine} engine needs Linux; run the runner there, such as in WSL or a virtual"
            " machine, or give it an engine of your own",
        )
