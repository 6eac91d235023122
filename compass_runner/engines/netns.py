"""Listens on the loopback of another process's network namespace.

A socket stays in the namespace where it was made, whoever holds it. So a short helper process
enters the namespace, makes a socket and passes it back. The runner cannot do that itself, since a
process with threads may not enter a user namespace.
"""

import socket
import sys
from pathlib import Path

import trio

from ..protocol.errors import Code, CompassError

_HELPER = Path(__file__).with_name("netns_helper.py")
_TIMEOUT = 60


async def listen(pid: int, port: int = 0) -> trio.SocketListener:
    """Listen on 127.0.0.1 as the process `pid` sees it. Port 0 means any free one."""
    made = trio.socket.from_stdlib_socket(await _make_socket(pid))
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await made.bind(("127.0.0.1", port))
        made.listen()
        return trio.SocketListener(made)
    except BaseException:
        made.close()
        raise


async def _make_socket(pid: int) -> socket.socket:
    ours, theirs = socket.socketpair()
    problem = f"no answer in {_TIMEOUT} s"
    with ours, theirs, trio.move_on_after(_TIMEOUT):
        done = await trio.run_process(
            [sys.executable, "-I", "-S", _HELPER, str(pid)],
            stdin=theirs.fileno(),
            capture_stderr=True,
            check=False,
            start_new_session=True,
        )
        problem = done.stderr.decode(errors="replace").strip()[-500:] or "its helper was killed"
        if done.returncode == 0:  # It has sent the socket, so this does not block.
            _, received, _, _ = socket.recv_fds(ours, 1, 1)
            if received:
                made = socket.socket(fileno=received[0])
                made.set_inheritable(False)
                return made
            problem = "the runner has too many open files"
    raise CompassError(
        Code.FAILED_PRECONDITION,
        f"could not open a port in the container ({problem}); the runner must be allowed to enter"
        " its network namespace, so Podman must be local and use runc or crun",
    )
