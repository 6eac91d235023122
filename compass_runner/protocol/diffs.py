"""A diff for a person to read, a page at a time. A runner makes it, since it has the repository."""

import enum

from attrs import frozen

from .fields import Count, Request
from .workspaces import Branch, Commit, Location

PAGE_LINES = 500
MAX_LINE_BYTES = 2000
MAX_LISTED_FILES = 500


class LineKind(enum.StrEnum):
    # Its text is the file's path.
    FILE = "file"
    # A line of git's about the file, such as that it is new, renamed or binary.
    NOTE = "note"
    HUNK = "hunk"
    CONTEXT = "context"
    ADDED = "added"
    REMOVED = "removed"


@frozen
class DiffLine:
    kind: LineKind
    text: str
    # These are its numbers in the old and the new file.
    old: Count | None = None
    new: Count | None = None
    # This many more bytes of a long line are left out.
    cut: Count = 0


@frozen
class DiffFile:
    path: str
    # This is the `first` of the page that begins with it.
    first: Count
    insertions: Count
    deletions: Count


@frozen(kw_only=True)
class DiffPage:
    # A page that begins inside a file repeats that file's line first.
    lines: tuple[DiffLine, ...] = ()
    # These are the first files of the whole diff.
    files: tuple[DiffFile, ...] = ()
    total_files: Count = 0
    total_lines: Count = 0
    # If there are more lines, this is the `first` of the next page.
    next: Count | None = None
    # If the work has not landed, it is on this branch.
    kept_branch: Branch | None = None


@frozen(kw_only=True)
class ReadDiff(Request[DiffPage]):
    """Read what is on a branch that `keep` made, or else what these commits change.

    It needs the `diffs` feature.
    """

    kind = "read_diff"
    repository: Location
    kept_branch: Branch | None = None
    commits: tuple[Commit, ...] = ()
    # The page begins after this many lines.
    first: Count = 0
