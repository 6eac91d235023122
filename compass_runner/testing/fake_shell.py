"""The fake engine's processes: a small subset of `sh`, run as Trio tasks on the test's clock.

It knows `echo`, `cat`, `pwd`, `sleep`, `exit`, `true`, `false`, `trap '' TERM`, `sh`, `exec`,
`$NAME`, `>&2` and `2>&1`, in commands separated by `;` or a new line. All else exits with 127.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

import trio
import trio.testing

_PIPE_BYTES = 65536
# These are Linux's exit codes on every system. Windows has no `signal.SIGKILL`.
_KILLED, _TERMINATED = -9, -15
_COMMAND = re.compile(r"""(?:'[^']*'|"[^"]*"|[^;\n])+""")
_VARIABLE = re.compile(r"\$(\w+)")


class _Pipe:
    """A pipe in memory, whose writer waits while it is full."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._changed = trio.lowlevel.ParkingLot()
        self._closed = False

    async def write(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        while len(self._data) >= _PIPE_BYTES:
            await self._changed.park()
        self._data += data
        self._changed.unpark_all()

    def close(self) -> None:
        self._closed = True
        self._changed.unpark_all()

    async def receive_some(self, max_bytes: int) -> bytes:
        await trio.lowlevel.checkpoint()
        while not (self._data or self._closed):
            await self._changed.park()
        data = bytes(self._data[:max_bytes])
        del self._data[:max_bytes]
        self._changed.unpark_all()
        return data

    def unread(self) -> int:
        return len(self._data)


class FakeProcess:
    """A `Process` that runs while some task awaits its `run`."""

    def __init__(self, env: Mapping[str, str], files: Mapping[str, bytes], cwd: str) -> None:
        self.stdin, self._input = trio.testing.memory_stream_one_way_pair()
        self.stdout, self.stderr = _Pipe(), _Pipe()
        self.exited = trio.Event()
        self._env = dict(env)
        self._files = files
        self._cwd = cwd
        self._scope = trio.CancelScope()
        self._code = _KILLED
        self._ignores_term = self._exiting = False

    async def wait(self) -> int:
        await self.exited.wait()
        return self._code

    async def end(self, grace: float) -> None:
        if not (self._ignores_term or self.exited.is_set()):
            self._code = _TERMINATED
            self._scope.cancel()
        with trio.move_on_after(grace):
            await self.exited.wait()
        self._scope.cancel()
        await self.exited.wait()

    def close(self) -> None:
        self.stdin.close()

    async def run(self, argv: Sequence[str]) -> None:
        try:
            with self._scope:
                self._code = await self._command(list(argv), self.stdout, self.stderr)
        finally:
            self.stdout.close()
            self.stderr.close()
            self.exited.set()

    async def _script(self, script: str, out: _Pipe, err: _Pipe, *, strict: bool) -> int:
        code = 0
        for line in _COMMAND.findall(script):
            try:
                words = shlex.split(line, comments=True)
            except ValueError:
                words = [line]
            words = [_VARIABLE.sub(lambda name: self._env.get(name[1], ""), each) for each in words]
            if words:
                code = await self._command(words, out, err)
            if self._exiting or (strict and code):
                break
        return code

    async def _command(self, words: list[str], out: _Pipe, err: _Pipe) -> int:
        await trio.lowlevel.checkpoint()
        match words:
            case [*command, ">&2"]:
                return await self._command(command, err, err)
            case [*command, "2>&1"]:
                return await self._command(command, out, out)
            case ["exec", *command]:
                return await self._command(command, out, err)
            case ["sh" | "/bin/sh", "-c", script, *arguments]:
                self._env |= {str(number): each for number, each in enumerate(arguments)}
                return await self._script(script, out, err, strict=False)
            case ["sh" | "/bin/sh", *flags, path] if path in self._files:
                script = self._files[path].decode()
                return await self._script(script, out, err, strict="-e" in flags)
            case ["echo", *text]:
                await out.write(f"{' '.join(text)}\n".encode())
            case ["pwd"]:
                await out.write(f"{self._cwd}\n".encode())
            case ["cat"]:
                async for data in self._input:
                    await out.write(bytes(data))
            case ["cat", path] if path in self._files:
                await out.write(self._files[path])
            case ["cat", path]:
                await err.write(f"cat: {path}: no such file\n".encode())
                return 1
            case ["sleep", seconds] if re.fullmatch(r"\d+(\.\d+)?", seconds):
                await trio.sleep(float(seconds))
            case ["trap", "", "TERM"]:
                self._ignores_term = True
            case ["exit", code] if code.isdecimal():
                self._exiting = True
                return int(code)
            case ["true" | "false" as word]:
                return int(word == "false")
            case _:
                await err.write(f"the fake shell cannot run: {shlex.join(words)}\n".encode())
                return 127
        return 0
