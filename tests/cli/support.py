import os
import pty
from contextlib import suppress
from shlex import quote


def wait_for(path):
    """A shell command that blocks until the file exists."""
    return f"until [ -e {quote(str(path))} ]; do sleep 0.02; done"


def meet(mine, theirs):
    """A shell command that ends only if its counterpart runs at the same time."""
    return f"touch {quote(str(mine))}; {wait_for(theirs)}"


def on_a_terminal(processes, *args):
    """The bytes that a command sends to a terminal, on both of its streams."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        child = processes.spawn(*args, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # A terminal's end of file is EIO.
            while data := terminal.read(4096):
                shown += data
    child.wait()
    return shown
