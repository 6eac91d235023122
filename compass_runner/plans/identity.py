"""What a plan is called: the origin by which it is found again, and the branch that it lands on.

These functions are pure. Their callers resolve paths and draw random numbers.
"""

import hashlib
import os
import re
from pathlib import PurePath

_MAX_STEM_BYTES = 120
# Whatever git forbids in a branch's name, and the rest of ASCII's punctuation with it.
_UNFIT_FOR_BRANCH = re.compile(r"[^\w.\xa1-\U0010ffff-]+|\.{2,}|\.(?=lock\W*$)")


def plan_origin(plan: PurePath, repository: str | None, folder: PurePath | None) -> str:
    """Return the key by which `--continue` finds a plan: the same file, run in the same place.

    `plan` is the file's real path. `folder` is the source folder of a local runner, and None on a
    server. The result is stored with the plan, so it must be the same in every release.
    """
    parts = (plan, repository or "", folder or "")
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()


def branch_for_plan(plan: PurePath) -> str:
    """Return the branch for a plan file. Git accepts it, whatever the file is called."""
    stem = os.fsencode(plan.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"compass/{_UNFIT_FOR_BRANCH.sub('-', stem).strip('.-') or 'plan'}"


def branch_for_prompts(nonce: str) -> str:
    """Return the branch for prompts, which have no file to be named after."""
    return f"compass/prompt-{nonce}"
