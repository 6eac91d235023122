"""Run git: with a deadline, with no way to prompt, and with only the config that the job needs."""

import os
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import trio
from attrs import Factory, frozen

from ..protocol.errors import Code, CompassError

TIMEOUT = 900
_GRACE = 2
# Nothing is started on the side. Without gc, a commit needs no ref to keep it.
NO_SIDE_EFFECTS = (
    f"-c core.hooksPath={os.devnull} -c core.fsmonitor= -c gc.auto=0 -c maintenance.auto=false "
    "-c protocol.version=2 -c protocol.ext.allow=never -c push.pushOption="
)
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "LC_ALL": "C",
}
# Git's other variables, such as those set around a hook, would point it at another repository.
_INHERITED = re.compile(r"(?!GIT_)|GIT_(SSH|SSL|HTTP|PROXY|ALLOW_PROTOCOL|EXEC_PATH|CONFIG_)")
_CREDENTIALS = re.compile(r"(?<=://)\S*@")


def hide_credentials(text: str) -> str:
    return _CREDENTIALS.sub("***@", text)


def join(paths: Iterable[str]) -> bytes:
    """Input for `-z --stdin`."""
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


@frozen
class GitResult:
    code: int
    out: str
    err: str

    @property
    def fields(self) -> list[str]:
        """The output of `-z`."""
        return self.out.split("\0")[:-1]

    def error(self, doing: str) -> CompassError:
        output = os.fsencode(hide_credentials(self.err).strip()[-2000:]).decode(errors="replace")
        full = "No space left on device" in output
        code = Code.RESOURCE_EXHAUSTED if full else Code.FAILED_PRECONDITION
        return CompassError(code, f"{hide_credentials(doing)} failed: {output or self.code}")


@frozen
class Git:
    """Git in the folder `cwd`.

    The user's config holds what it takes to reach a repository, but also filters and drivers,
    which an agent's `.gitattributes` could call on. So it is read only `as_user`.
    """

    cwd: Path
    env: Mapping[str, str] = Factory(dict)
    as_user: bool = False

    async def __call__(self, *args: str, stdin: bytes = b"") -> str:
        """The output of a command that must succeed, less its last newline."""
        return (await self.run(*args, stdin=stdin)).out.removesuffix("\n")

    async def run(self, *args: str, stdin: bytes = b"", check: bool = True) -> GitResult:
        if self.as_user:
            env = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
        else:
            env = {"PATH": os.environ.get("PATH", os.defpath)}
            env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        try:
            with trio.fail_after(TIMEOUT):
                done = await trio.run_process(
                    ["git", "-C", self.cwd, *NO_SIDE_EFFECTS.split(), *args],
                    stdin=stdin,
                    capture_stdout=True,
                    capture_stderr=True,
                    check=False,
                    env={**env, **_NO_PROMPTS, **self.env},
                    # With no terminal, ssh cannot ask on one either.
                    start_new_session=True,
                    deliver_cancel=_terminate,
                )
        except trio.TooSlowError:
            raise CompassError(Code.ABORTED, f"git {args[0]} took over {TIMEOUT} s") from None
        except FileNotFoundError:
            raise CompassError(
                Code.FAILED_PRECONDITION, "git is not on the runner's PATH; install 2.30 or later"
            ) from None
        result = GitResult(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))
        if check and result.code:
            raise result.error(f"git {args[0]}")
        return result


async def _terminate(process: trio.Process) -> None:
    # TERM first, on which git removes its lock files.
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            await trio.sleep(_GRACE)
