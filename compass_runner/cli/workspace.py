"""Where a plan's steps work, from the folder that `run` was started in. Everything here blocks."""

import hashlib
import logging
import os
import re
import secrets
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click
from attrs import frozen

from ..protocol.workspaces import Workspace
from .failures import Refused
from .output import abbreviate

log = logging.getLogger(__name__)

_OR_IN_PLACE = "or pass --in-place to work in the folder itself"


@frozen
class PlanWorkspace:
    workspace: Workspace
    # What our own runner works in or copies from. `None` when the runners are a server's.
    folder: Path | None = None

    def origin(self, plan: Path) -> str:
        """What `--continue` finds a plan by: the same file, run on the same place."""
        parts = (plan.resolve(), self.workspace.repository or "", self.folder or "")
        return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()


def branch_for(plan: Path | None) -> str:
    if plan is None:
        return f"compass/prompt-{secrets.token_hex(4)}"
    stem = os.fsencode(plan.stem)[:120].decode(errors="ignore")
    stem = re.sub(r"[^\w.\xa1-\U0010ffff-]+|\.{2,}|\.(?=lock\W*$)", "-", stem).strip(".-")
    return f"compass/{stem or 'plan'}"


def for_server(plan: Path | None, repository: str | None) -> PlanWorkspace:
    if repository is None:
        log.warning("steps get empty workspaces; give --repo URL to have them work on a repository")
        return PlanWorkspace(Workspace())
    if os.path.exists(repository):  # The runner's current folder is not ours.
        repository = os.path.realpath(repository)
    return PlanWorkspace(Workspace(repository=repository, branch=branch_for(plan)))


def here(plan: Path | None, *, in_place: bool, copy: Sequence[str]) -> PlanWorkspace:
    current = Path.cwd()
    top = None if in_place else _top_level(current)
    if top is None:
        if copy:
            log.warning("--copy does nothing here, since steps work in the folder itself")
        return PlanWorkspace(Workspace(in_place=True), current)
    if re.search(r"[\x00-\x1f\ud800-\udfff]", str(top)):
        raise Refused(f"the path {top} is not plain UTF-8 text; rename it, {_OR_IN_PLACE}")
    head = _git(top, "rev-parse", "--verify", "--quiet", "HEAD^{commit}").stdout.strip()
    if not head:
        raise Refused(f"{top} has no commit for steps to start from; make one, {_OR_IN_PLACE}")
    copied = tuple(dict.fromkeys(_inside(top, path) for path in copy))
    if top != current:
        log.warning("steps work at the top of the repository, %s, and not in this folder", top)
    # The plan and the copies are read from the disk, so nothing in them is missed.
    seen = [top / path for path in copied] + ([plan.resolve()] if plan else [])
    missed = [p for p in _uncommitted(top) if not any(map((top / p).is_relative_to, seen))]
    if missed:
        log.warning(
            "steps start from HEAD and will not see the uncommitted changes in %s;"
            " commit them first, or bring untracked files with --copy",
            abbreviate(missed, 3),
        )
    workspace = Workspace(
        repository=str(top), branch=branch_for(plan), start=head.decode(), copy=copied
    )
    return PlanWorkspace(workspace, top)


def _git(folder: Path, *args: str) -> subprocess.CompletedProcess[bytes]:
    # Without GIT_OPTIONAL_LOCKS=0, even `git status` rewrites the index.
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    return subprocess.run(
        ["git", *args], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )


def _top_level(folder: Path) -> Path | None:
    try:
        found = _git(folder, "rev-parse", "--show-toplevel")
    except FileNotFoundError:
        if any((each / ".git").exists() for each in (folder, *folder.parents)):
            raise Refused(f"this is a git repository; install git, {_OR_IN_PLACE}") from None
        return None
    if found.returncode == 0:
        return Path(os.fsdecode(found.stdout.removesuffix(b"\n")))
    if b"not a git repository (or any" in found.stderr:
        return None
    # Falling back to the folder itself would let steps write to a checkout, unasked.
    said = found.stderr.decode(errors="replace").strip()
    raise Refused(f"git cannot use {folder}; put that right, {_OR_IN_PLACE}\n{said}")


def _uncommitted(top: Path) -> list[str]:
    listed = _git(top, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    return [os.fsdecode(entry[3:]) for entry in listed.stdout.split(b"\0") if entry]


def _inside(top: Path, typed: str) -> str:
    given = Path(os.path.abspath(typed))
    path = given.parent.resolve() / given.name
    if not os.path.lexists(path):
        raise click.BadParameter(f"{typed} does not exist", param_hint="--copy")
    if top not in path.parents or ".git" in path.relative_to(top).parts:
        raise click.BadParameter(
            f"{typed} must be a file or folder inside {top}, and not git's own", param_hint="--copy"
        )
    return str(path.relative_to(top))
