"""A runner's private bare copy of a repository.

Workspaces are filled from it and commits are made in it. The only thing that ever changes the real
repository is a push of one ref, which succeeds only if that ref is where we last saw it. That is
how several steps, and several runners, can land on one branch without a shared lock.
"""

import os
import re
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

import trio
from attrs import evolve, frozen

from ..protocol.errors import Code, CompassError, lacks_descriptors
from .command import NO_SIDE_EFFECTS, Git, hide_credentials

FETCH = ("fetch", "-q", "--update-shallow", "--no-write-fetch-head", "--no-recurse-submodules")
_PUSH = ("push", "--porcelain", "--no-follow-tags", "--no-signed", "--recurse-submodules=no")
# Whatever a local repository's config says, a push to it changes one ref and runs nothing.
_RECEIVE = (
    f"--receive-pack=git {NO_SIDE_EFFECTS} -c receive.denyCurrentBranch=refuse "
    "-c receive.autogc=false -c core.filesRefLockTimeout=5000 receive-pack"
)
_CREATE_TIMEOUT = 60
_PACK_EVERY = 100  # This counts fetches, of which a step makes about three.
_HEADS = "refs/heads/"


@frozen
class GitUserConfig:
    """What we take from the user's git config: the identity and the ignore patterns."""

    name: str
    email: str
    ignored: str


def object_format(commit: str) -> str:
    """Return the option of `git init` for a repository that can hold `commit`."""
    return f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}"


def locate(repository: str) -> str:
    """Return a URL as it is, and a path or a `file://` URL as an absolute path."""
    if repository.startswith("file://"):
        return unquote(urlsplit(repository).path)
    return repository if re.match(r"[^/]*:", repository) else os.path.abspath(repository)


class Mirror:
    """The mirror at `path` of the repository at `location`. It is made at the first fetch.

    Its methods raise `CompassError` if git fails, and can be called again after a cancellation.
    """

    def __init__(self, path: Path, location: str) -> None:
        self.path = path
        self.git = Git(path, {"GIT_DIR": str(path)})
        self._as_user = evolve(self.git, as_user=True)
        self._location = location
        self._shown = hide_credentials(location)
        self._local = location.startswith("/")
        # Two fetches at once would bring the same objects twice, and compete for the refs.
        self._fetching = trio.Lock()
        self._fetches = 0
        self._ready = False

    async def check_name(self, branch: str) -> None:
        """Raise `INVALID_ARGUMENT` unless git allows a branch of this name."""
        if (await Git(Path("/")).run("check-ref-format", _HEADS + branch, check=False)).code:
            raise CompassError(Code.INVALID_ARGUMENT, f"git allows no branch named {branch!r}")

    async def tip(self, branch: str) -> str | None:
        """Fetch the branch and return its commit, or return None if it does not exist."""
        commit = (await self._list(_HEADS + branch)).get(_HEADS + branch)
        return commit and await self._fetch(commit)

    async def start(self, commit: str | None) -> str:
        """Fetch `commit`, or else the repository's HEAD, and return what was fetched."""
        if not (commit := commit or (await self._list("HEAD")).get("HEAD")):
            raise CompassError(
                Code.FAILED_PRECONDITION, f"{self._shown} has no commit at HEAD; make one first"
            )
        return await self._fetch(commit)

    async def create(self, name: str, commit: str, *, reuse: bool = False) -> str:
        """Create the first free branch of NAME, NAME-2 and so on at `commit`, and return it.

        With `reuse`, a branch that is at `commit` already is returned instead. Without it, a push
        that has begun is shielded from cancellation for up to a minute.
        """
        pattern = f"{_HEADS}{name}*"
        refs = await self._list(pattern)
        for number in count(1):
            branch = name if number == 1 else f"{name}-{number}"
            ref = _HEADS + branch
            if ref not in refs and not any(other.startswith(f"{ref}/") for other in refs):
                # If it were made but not reported, the retry would make a second branch.
                with trio.move_on_after(_CREATE_TIMEOUT, shield=not reuse) as pushing:
                    if await self.push(branch, commit, None):
                        break
                if pushing.cancelled_caught:
                    raise CompassError(Code.ABORTED, f"{self._shown} took too long to add {branch}")
                refs = await self._list(pattern)
            if reuse and refs.get(ref) == commit:
                break
        return branch

    async def push(self, branch: str, commit: str, parent: str | None) -> bool:
        """Move the branch from `parent` to its child `commit`, or create it if `parent` is None.

        Returns False if the branch was somewhere else. The lease makes this a compare-and-swap,
        where a plain push would undo a user's rewind. Raises `FAILED_PRECONDITION` if the branch is
        checked out.
        """
        ref = _HEADS + branch
        # We cannot tell whether a remote repository is bare or would update its checkout.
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
        """Return the commit between `since` and `tip` whose last `trailer` is `key`, or None.

        An earlier line of that form is only part of the message.
        """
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
        """Make a commit in the mirror, on no branch, and return its id."""
        env = dict(self.git.env)
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": by.name, f"GIT_{role}_EMAIL": by.email}
        git = evolve(self.git, env=env)
        return await git("commit-tree", "-p", parent, tree, stdin=message.encode())

    async def tree_of(self, commit: str) -> str:
        return await self.git("rev-parse", f"{commit}^{{tree}}")

    async def differences(self, one: str, other: str) -> set[str]:
        """Return the paths that differ between two commits or trees."""
        return set((await self.git.run("diff-tree", "-r", "-z", "--name-only", one, other)).fields)

    async def user_config(self) -> GitUserConfig:
        """Read the user's settings, including the repository's own if it is local."""
        git = Git(Path(self._location), as_user=True) if self._local else self._as_user
        wanted = r"^(user\.(name|email)|core\.excludesfile)$"
        found = await git.run("config", "-z", "--get-regexp", wanted, check=False)
        config = dict(field.partition("\n")[::2] for field in found.fields)
        default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        own = await git.run("rev-parse", "--git-path", "info/exclude", check=False)
        ignored = ""
        for name in (config.get("core.excludesfile", default), own.out.removesuffix("\n")):
            try:
                path = git.cwd / await trio.Path(name).expanduser()
                ignored += await trio.Path(path).read_text("utf-8", "replace") + "\n"
            except (OSError, RuntimeError) as error:
                if lacks_descriptors(error):  # Going on would commit what the user ignores.
                    raise
        return GitUserConfig(
            os.environ.get("GIT_AUTHOR_NAME") or config.get("user.name") or "compass-runner",
            os.environ.get("GIT_AUTHOR_EMAIL") or config.get("user.email") or "compass@localhost",
            ignored,
        )

    async def _list(self, pattern: str) -> dict[str, str]:
        """Return the repository's commits by ref, and a symbolic ref's target by `ref: NAME`."""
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
                # A git that was killed with KILL leaves these lock files.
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
                # gc, this keeps the commits that no ref holds. If it fails, only time is lost.
                await self.git.run("repack", "-d", "-n", "-q", check=False)
        return commit

    def _checked_out(self, branch: str) -> CompassError:
        return CompassError(
            Code.FAILED_PRECONDITION,
            f"{branch} is checked out in {self._shown}, so it is left where it is; "
            "switch to another branch there and try again",
        )
