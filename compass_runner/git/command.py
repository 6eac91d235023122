"""Runs git with a deadline, with no way to prompt, and with only the config that it needs."""

import errno
import os
import re
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import trio
from attrs import Factory, evolve, frozen

from ..protocol.errors import Code, CompassError, code_of_failure
from .paths import readable

TIMEOUT = 900
_VERSION_TIMEOUT = 10
_GRACE = 2
_OLDEST = (2, 30)
_INSTALL = "install {}.{} or later".format(*_OLDEST)
# These keep git from starting hooks and background jobs. Without gc, a commit needs no ref to stay.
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
_INHERITED = re.compile(
    r"(?!GIT_)|GIT_(SSH|SSL|HTTP|PROXY|ALLOW_PROTOCOL|EXEC_PATH|CONFIG_|ATTR_NOSYSTEM|LFS_"
    r"|(AUTHOR|COMMITTER)_(NAME|EMAIL))"
)
_SEARCH_PATHS = {"PATH", "LD_LIBRARY_PATH"}
# What `settings` puts before the command of a filter. It would only obscure an error.
_FILTER_WRAPPER = re.compile(r"(?<=')cd .*?core\.hooksPath=\S+; ")
_CREDENTIALS = re.compile(r"(?<=://)\S*@")


class GitMissing(CompassError):
    """The `git` program is not on PATH."""


class GitFailed(CompassError):
    """A git command has exited with an error."""


def hide_credentials(text: str) -> str:
    """Replace the user name and password of each URL in `text` with asterisks."""
    return _CREDENTIALS.sub("***@", text)


@frozen
class GitResult:
    """A git command's exit code and output, decoded as file names are."""

    code: int
    out: str
    err: str

    @property
    def fields(self) -> list[str]:
        """The fields of output that was asked for with `-z`."""
        return self.out.split("\0")[:-1]

    def error(self, doing: str) -> GitFailed:
        """Return the error that says `doing` failed, with what git printed and no credentials."""
        output = readable(hide_credentials(_FILTER_WRAPPER.sub("", self.err)).strip()[-2000:])
        code = code_of_failure(output)
        if full := re.search(r"(?im)^.*no space left on device", output):
            output = f"the disk is full; free some space ({full[0]})"
        return GitFailed(code, f"{hide_credentials(doing)} failed: {output or self.code}")


@frozen
class Git:
    """Runs git in the folder `cwd`, with `env` added to its environment and `config` to its config.

    It reads the user's config, and gets the user's environment, only if `as_user` is true.
    """

    cwd: Path
    env: Mapping[str, str] = Factory(dict)
    as_user: bool = False
    config: Mapping[str, str] = Factory(dict)

    def with_env(self, **env: str | Path) -> "Git":
        """Return a copy with more variables."""
        return evolve(self, env={**self.env, **{name: str(value) for name, value in env.items()}})

    def on(self, work_tree: Path, index: Path) -> "Git":
        """Return a copy that works on these files, with this index."""
        return evolve(self, cwd=work_tree).with_env(GIT_WORK_TREE=work_tree, GIT_INDEX_FILE=index)

    async def __call__(self, *args: str, stdin: bytes | Path = b"") -> str:
        """Run a command that must succeed, and return its output without the last newline."""
        return (await self.run(*args, stdin=stdin)).out.removesuffix("\n")

    async def run(
        self, *args: str, stdin: bytes | Path = b"", stdout: Path | None = None, check: bool = True
    ) -> GitResult:
        """Run a command. With `check`, raise `GitFailed` unless it exits with 0.

        Input and output that may be large go through files. Raises `GitMissing` if there is no git,
        and `ABORTED` after `TIMEOUT` seconds. If this is cancelled, git's process group is ended.
        """
        options = [each for pair in self.config.items() for each in ("-c", "=".join(pair))]
        async with AsyncExitStack() as files:
            streams: dict[str, Any] = {"stdin": stdin, "capture_stdout": stdout is None}
            for name, path, mode in (("stdin", stdin, "rb"), ("stdout", stdout, "wb")):
                if isinstance(path, Path):
                    streams[name] = await files.enter_async_context(
                        await trio.open_file(path, mode)
                    )
            try:
                with trio.fail_after(TIMEOUT):
                    done = await trio.run_process(
                        ["git", "-C", self.cwd, *NO_SIDE_EFFECTS.split(), *options, *args],
                        capture_stderr=True,
                        check=False,
                        env=self._environment(),
                        # With no terminal, ssh cannot ask on one either.
                        start_new_session=True,
                        deliver_cancel=_terminate,
                        **streams,
                    )
            except trio.TooSlowError:
                raise CompassError(Code.ABORTED, f"git {args[0]} took over {TIMEOUT} s") from None
            except FileNotFoundError:
                raise GitMissing(
                    Code.FAILED_PRECONDITION, f"git is not on the runner's PATH; {_INSTALL}"
                ) from None
        out, err = (os.fsdecode(each or b"") for each in (done.stdout, done.stderr))
        result = GitResult(done.returncode, out, err)
        if check and result.code:
            raise result.error(f"git {args[0]}")
        return result

    def _environment(self) -> dict[str, str]:
        if self.as_user:
            env = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
        else:
            env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        env["PATH"] = os.pathsep.join(os.get_exec_path())
        # An empty or a relative entry, such as node_modules/.bin, would find files in a workspace.
        for name in env.keys() & _SEARCH_PATHS:
            env[name] = os.pathsep.join(filter(os.path.isabs, env[name].split(os.pathsep)))
        env["PATH"] = env["PATH"] or os.defpath
        return {**env, **_NO_PROMPTS, **self.env}


async def check_version() -> str:
    """Return what `git --version` prints. Raises `CompassError` if git is missing or too old."""
    output = "git does not answer"
    try:
        with trio.move_on_after(_VERSION_TIMEOUT):
            result = await Git(Path("/"), as_user=True).run("--version", check=False)
            output = readable(result.out + result.err).strip()
    except GitMissing:
        output = f"cannot run git: {os.strerror(errno.ENOENT)}"
    except OSError as error:
        output = f"cannot run git: {error.strerror}"
    found = re.match(r"git version (\d+)\.(\d+)", output)
    if not found or (int(found[1]), int(found[2])) < _OLDEST:
        raise CompassError(Code.FAILED_PRECONDITION, f"{output}; {_INSTALL}")
    return output


async def _terminate(process: trio.Process) -> None:
    # TERM comes first, so that git can remove its lock files.
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            await trio.sleep(_GRACE)
