"""Starts a process in a running Podman container.

Plain `podman exec` relays the streams and closes them when the process exits, which loses what its
children write later. Killing it also leaves the process running. So our own pipes are passed in as
descriptors 3 to 5, and the process takes a tag, by which `tags` ends it from outside.

Its arguments and variables travel as the first line on its stdin, so that they appear in no command
line of Podman's and not in `podman inspect`.
"""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence

import trio

from ..protocol.errors import Code, CompassError
from . import tags
from .child import Child
from .podman_cli import environment, podman_error

_START_SECONDS = 120
_EXIT_SECONDS = 5
_OUTSIDE = 'exec podman --log-level=error exec --preserve-fds=3 "$@" 3<&0 4>&1 5>&2 </dev/null >&2'
# $1 is the tag and $2 a newline. Dash calls the limit -w, the other shells -x.
# If the runner gives up or dies first, the read fails and nothing runs.
_INSIDE = """exec <&3 >&4 2>&5 3<&- 4>&- 5>&-
ulimit -S -x "$1" 2>/dev/null || ulimit -S -w "$1" || exit
echo && IFS= read -r compass_line && eval "$compass_line"
"""
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def command_line(argv: Sequence[str], env: Mapping[str, str]) -> bytes:
    """Return one line of `sh` that exports `env` and executes `argv`.

    Raises `INVALID_ARGUMENT` for a NUL, or for a variable's name that `sh` would not accept.
    """
    for name in env:
        if not _VARIABLE.fullmatch(name):
            raise CompassError(Code.INVALID_ARGUMENT, f"{name!r} cannot be a variable's name")
    exports = shlex.join(f"{name}={value}" for name, value in env.items())
    line = f"export {exports}; exec {shlex.join(argv)}"
    if "\0" in line:
        raise CompassError(Code.INVALID_ARGUMENT, "bad argument or variable: embedded null byte")
    # A newline can only be between single quotes.
    return line.replace("\n", "'\"$2\"'").encode(errors="surrogateescape") + b"\n"


class Exec(Child):
    """A process in a container. Our child is Podman's client, which only reports its exit."""

    @classmethod
    async def open(cls, container: str, tag: int, owner: tuple[int, int] | None) -> "Exec":
        """Start a shell in the container, and return once it is tagged.

        It then waits for its `command_line` on stdin. If this fails or is cancelled, nothing runs.
        """
        fallback = [f"--env={name}={value}" for name, value in tags.environment(tag).items()]
        inside = ["/bin/sh", "-c", _INSIDE, "sh", "0" if fallback else str(tag), "\n"]
        client = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", _OUTSIDE, "sh", *fallback, container, *inside],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment(),
            cwd="/",
            start_new_session=True,
        )
        process = cls(client, tag)
        try:
            if owner is not None:
                for pipe in process.pipes:  # Otherwise it could not open /dev/stdout.
                    os.fchown(pipe.fileno(), *owner)
            output = f"no answer in {_START_SECONDS} s".encode()
            with trio.move_on_after(_START_SECONDS):
                if await process.stdout.receive_some(1):
                    return process
                await client.wait()
                output = await process.stderr.receive_some(65536)
            raise podman_error("start a process", output)
        except BaseException:
            await process.abandon()
            raise

    @property
    def exited(self) -> bool:
        return self._child.poll() is not None

    async def wait(self) -> int:
        # Podman reports death by signal N as 128 + N, as a shell does.
        code = await self._child.wait()
        return 128 - code if 128 < code < 128 + signal.NSIG else code

    async def end(self, grace: float) -> None:
        await tags.end(self._tags, grace)
        await self.wait_for_client()

    async def wait_for_client(self) -> None:
        """Give the client time to learn how the process ended, and then kill it.

        This goes on for a few seconds even if the caller is cancelled.
        """
        with trio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._child.wait()
        self._child.kill()
        with trio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._child.wait()

    async def abandon(self) -> None:
        """Give up on a process that has not received its whole command line."""
        self.close()
        await self.wait_for_client()
