"""A private bare copy of a repository. Commits are made here, and only a push leaves it."""

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

import trio
from attrs import evolve, frozen

from ..protocol.errors import Code, CompassError
from .command import NO_SIDE_EFFECTS, Git, hide_credentials

FETCH = ("fetch", "-q", "--update-shallow", "--no-write-fetch-head", "--no-recurse-submodules")
_PUSH = ("push", "--porcelain", "--no-follow-tags", "--no-signed", "--recurse-submodules=no")
# Whatever a local repository's config says, a push to it changes one ref and runs nothing.
_RECEIVE = (
    f"--receive-pack=git {NO_SIDE_EFFECTS} -c receive.denyCurrentBranch=refuse "
    "-c receive.autogc=false -c core.filesRefLockTimeout=5000 receive-pack"
)
_CREATE_TIMEOUT = 60
_PACK_EVERY = 100  # Fetches, of which a step makes about three.
_HEADS = "refs/heads/"


@frozen
class GitUserConfig:
    """What we take over from the user's git config."""

    name: str
    email: str
    ignored: str


def object_format(commit: str) -> str:
    return f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}"


def locate(repository: str) -> str:
    """A URL as it is, and a path made absolute."""
    if repository.startswith("file://"):
        return unquote(urlsplit(repository).path)
    return repository if re.match(r"[^/]*:", repository) else os.path.abspath(repository)


class Mirror:
    def __init__(self, path: Path, location: str) -> None:
        self.path = path
        self.git = Git(path, {"GIT_DIR": str(path)})
        self._as_user = evolve(self.git, as_user=True)
        self._location = location
        self._shown = hide_credentials(location)
        self._local = location.startswith("/")
        # Two fetches at once would bring the same objects twice, and fight over the refs.
        self._fetching = trio.Lock()
        self._fetches = 0
        self._ready = False

    async def check_name(self, branch: str) -> None:
        if (await Git(Path("/")).run("check-ref-format", _HEADS + branch, check=False)).code:
            raise CompassError(Code.INVALID_ARGUMENT, f"git allows no branch named {branch!r}")

    async def tip(self, branch: str) -> str | None:
        """Fetch the branch, if it exists."""
        commit = (await self._list(_HEADS + branch)).get(_HEADS + branch)
        return commit and await self._fetch(commit)

    async def start(self, commit: str | None) -> str:
        """Fetch `commit`, or else the repository's HEAD."""
        if not (commit := commit or (await self._list("HEAD")).get("HEAD")):
            raise CompassError(
                Code.FAILED_PRECONDITION, f"{self._shown} has no commit at HEAD; make one first"
            )
        return await self._fetch(commit)

    async def create(self, name: str, commit: str, *, reuse: bool = False) -> str:
        """Make the first free branch of NAME, NAME-2…, or with `reuse` find it made already."""
        pattern = f"{_HEADS}{name}*"
        refs = await self._list(pattern)
        for number in count(1):
            branch = name if number == 1 else f"{name}-{number}"
            ref = _HEADS + branch
            if ref not in refs and not any(other.startswith(f"{ref}/") for other in refs):
                # Were it made and not reported, the retry would make a second one.
                with trio.move_on_after(_CREATE_TIMEOUT, shield=not reuse) as pushing:
                    if await self.push(branch, commit, None):
                        break
                if pushing.cancelled_caught:
                    raise CompassError(Code.ABORTED, f"{self._shown} took too long over {branch}")
                refs = await self._list(pattern)
            if reuse and refs.get(ref) == commit:
                break
        return branch

    async def push(self, branch: str, commit: str, parent: str | None) -> bool:
        """Move the branch from `parent` to its child, or create it. False if it was elsewhere.

        The lease makes this a compare-and-swap. A plain push would undo a user's rewind.
        """
        ref = _HEADS + branch
        # From afar we cannot tell a bare repository from one that would update its checkout.
        if not self._local and (await self._list("HEAD")).get("ref: HEAD") == ref:
            raise self._checked_out(branch)
        options = [f"--force-with-lease={ref}:{parent or ''}"]
        if self._local:
            options.append(_RECEIVE)
        result = await self._as_user.run(
            *_PUSH, *options, "--", self._location, f"{commit}:{ref}", check=False
        )
        if result.code == 0:
            return "\n=\t" not in result.out
        if "branch is currently checked out" in result.out:
            raise self._checked_out(branch)
        if (await self._list(ref)).get(ref) != parent:
            return False
        raise evolve(result, err=result.err + result.out).error(f"pushing {branch}")

    async def find(self, trailer: str, key: str, tip: str, since: str | None) -> str | None:
        """The commit whose last `trailer` is `key`. An earlier one is only part of the message."""
        line = f"{trailer}: {key}"
        commits = (tip, f"^{since}") if since else (tip,)
        log = await self.git.run(
            "log", "-z", "--format=%H%n%B", "--ignore-missing", "-F", f"--grep={line}", *commits
        )
        for entry in log.fields:
            commit, *lines = entry.split("\n")
            if [each for each in lines if each.startswith(f"{trailer}: ")][-1:] == [line]:
                return commit
        return None

    async def commit(self, tree: str, parent: str, message: str, by: GitUserConfig) -> str:
        env = dict(self.git.env)
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": by.name, f"GIT_{role}_EMAIL": by.email}
        git = evolve(self.git, env=env)
        return await git("commit-tree", "-p", parent, tree, stdin=message.encode())

    async def tree_of(self, commit: str) -> str:
        return await self.git("rev-parse", f"{commit}^{{tree}}")

    async def differences(self, one: str, other: str) -> set[str]:
        return set((await self.git.run("diff-tree", "-r", "-z", "--name-only", one, other)).fields)

    async def user_config(self) -> GitUserConfig:
        git = Git(Path(self._location), as_user=True) if self._local else self._as_user
        wanted = r"^(user\.(name|email)|core\.excludesfile)$"
        found = await git.run("config", "-z", "--get-regexp", wanted, check=False)
        config = dict(field.partition("\n")[::2] for field in found.fields)
        default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        own = await git.run("rev-parse", "--git-path", "info/exclude", check=False)
        ignored = ""
        for name in (config.get("core.excludesfile", default), own.out.removesuffix("\n")):
            with suppress(OSError, RuntimeError):
                path = git.cwd / await trio.Path(name).expanduser()
                ignored += await trio.Path(path).read_text("utf-8", "replace") + "\n"
        return GitUserConfig(
            os.environ.get("GIT_AUTHOR_NAME") or config.get("user.name") or "compass-runner",
            os.environ.get("GIT_AUTHOR_EMAIL") or config.get("user.email") or "compass@localhost",
            ignored,
        )

    async def _list(self, pattern: str) -> dict[str, str]:
        """Commits by ref; and under `ref: NAME`, where a symbolic ref points."""
        listing = await Git(Path("/"), as_user=True).run(
            "ls-remote", "--symref", "--", self._location, pattern, check=False
        )
        if listing.code:
            raise listing.error(f"reading the repository {self._location}")
        refs = {}
        for line in filter(None, listing.out.split("\n")):
            value, _, name = line.partition("\t")
            symbolic, _, value = value.rpartition(" ")
            refs[f"ref: {name}" if symbolic else name] = value
        return refs

    async def _fetch(self, commit: str) -> str:
        async with self._fetching:
            if not self._ready:
                await trio.Path(self.path).mkdir(0o700, parents=True, exist_ok=True)
                # Left by a git that was killed outright.
                for name in ("config", "HEAD", "shallow", "refs/fetched"):
                    await trio.Path(self.path, f"{name}.lock").unlink(missing_ok=True)
                await self.git("init", "-q", "--bare", "--template=", object_format(commit))
            self._ready = False
            # The ref tells the next fetch what we have, and makes this one bring tags along.
            await self._as_user(*FETCH, "--", self._location, f"+{commit}:refs/fetched")
            self._ready = True
            self._fetches += 1
            if self._fetches % _PACK_EVERY == 0:
                # Each clone would compress every loose object anew, at many times the cost. Unlike
                # gc, this spares the commits that no ref holds. If it fails, only time is lost.
                await self.git.run("repack", "-d", "-n", "-q", check=False)
        return commit

    def _checked_out(self, branch: str) -> CompassError:
        return CompassError(
            Code.FAILED_PRECONDITION,
            f"{branch} is checked out in {self._shown}, so it is left where it is; "
            "switch to another branch there and try again",
        )
