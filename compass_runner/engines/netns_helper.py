"""A program that makes a TCP socket in another process's network namespace.

Its argument is that process's id. It sends the socket over its stdin, which is a Unix socket. It
runs without `site`, so it may import only the standard library.
"""

import ctypes
import fcntl
import os
import socket
import sys

_NS_GET_USERNS = 0xB701


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):  # Python 3.11 has no `os.setns`.
        raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")


def main(pid: str) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        if os.geteuid() != 0:  # A user has the right only inside the user namespace that owns it.
            _enter(fcntl.ioctl(network, _NS_GET_USERNS))
        _enter(network)
    with socket.socket() as made, socket.socket(fileno=0) as parent:
        socket.send_fds(parent, [b"."], [made.fileno()])


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as error:
        sys.exit(str(error))
