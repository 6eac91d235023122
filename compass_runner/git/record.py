"""The file in which a runner remembers a container's clone across restarts."""

import json
import os
from pathlib import Path

from attrs import Factory, asdict, define

from ..protocol.errors import Code, CompassError
from .mirror import GitUserConfig

VERSION = 1
_FILE = "record.json"
# The name under which `user_config` is stored.
_USER_CONFIG_KEY = "habits"


@define(kw_only=True)
class CloneRecord:
    """Where a clone came from, and how far its work has got on the way to the branch."""

    version: int = VERSION
    repository: str
    branch: str
    start: str | None
    # These paths are never committed, and never overwritten.
    copied: list[str]
    user_config: GitUserConfig
    # The commit that the workspace was filled from.
    base: str
    # The workspace's tree after set-up, and its tree at the first merge.
    set_up: str | None = None
    work: str | None = None
    # The tree of each submodule that set-up filled.
    submodules: dict[str, str] = Factory(dict)
    # The last merge: its key, the tip it was made on (None with no branch yet), and its commit.
    key: str | None = None
    onto: str | None = None
    merged: str | None = None
    # The commit that `keep` made.
    kept: str | None = None

    def save(self, folder: Path) -> None:
        """Replace the record in `folder` atomically. This blocks."""
        fields = asdict(self)
        fields[_USER_CONFIG_KEY] = fields.pop("user_config")
        # The folder is private, since the repository's URL may hold a password.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(folder / "draft.json", "w", encoding="ascii") as draft:
            json.dump(fields, draft)
            draft.flush()
            os.fsync(draft)
        os.replace(draft.name, folder / _FILE)

    @classmethod
    def load(cls, folder: Path, workspace: Path) -> "CloneRecord":
        """Read the record in `folder`. This blocks.

        Raises `FAILED_PRECONDITION` if it is of a later format, or if it is missing or damaged.
        The latter message points to `workspace`, where the work still is.
        """
        path = folder / _FILE
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] <= VERSION:
                user_config = GitUserConfig(**fields.pop(_USER_CONFIG_KEY))
                return cls(user_config=user_config, **fields)
            problem = "is of a later format; upgrade compass-runner"
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            problem = f"is missing or damaged; the work is still in {workspace}"
        raise CompassError(Code.FAILED_PRECONDITION, f"{path} {problem}")
