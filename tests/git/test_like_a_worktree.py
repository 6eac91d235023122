"""`lands-what-passed`, with git itself as the judge.

Each case is done twice: as a step, and by hand in a fresh `git worktree`, ending with `git add -A`
and `git commit`. Both must begin with the same files and end with the same tree. A failure prints a
shell script that does both. For a longer search, set `WORKTREE_EXAMPLES` and pass `--slow`.
"""

import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import trio
from hypothesis import Phase, given, reject, settings

from compass_runner import CompassError

from ..engines.repos import BRANCH, open_site
from .cases import Case, cases, define_filter, write
from .support import as_step, as_user

EXAMPLES = int(os.environ.get("WORKTREE_EXAMPLES", "60"))
OTHER_STEP = "printf other > unrelated"


def set_up_script(case):
    """Return the script that makes the user's repository in the current folder."""
    normalize = "git add --renormalize . && git commit -q --amend --allow-empty -m First"
    return "\n".join(
        [
            "git config --global user.name User; git config --global user.email user@example.org",
            "git init -qb main",
            *case.files,
            "git add -Af; git commit -q --allow-empty -m First",
            *case.settings,
            *([] if case.raw else [f"{normalize} && echo normalized"]),
        ]
    )


def work_lines(case, normalized):
    """Return the case's work, made independent of the clock.

    Git converts an untouched file again only if it was written in the same second as the index. If
    the attributes have changed since the file was added, the result then depends on timing, by
    hand too. So where that can happen, all files get a new time before git looks at them.
    """
    # Any change to a folder can move or delete the attributes in it.
    nested = any("/.gitattributes" in each for each in case.files)
    if normalized and not nested and not any(".gitattributes" in each for each in case.work):
        return list(case.work)
    touch = "find . -name .git -prune -o ! -type d -exec touch -hd @{} {{}} +".format
    lines = []
    for each in case.work:
        lines += [touch(1000 + len(lines)), each] if each.startswith("git ") else [each]
    return [*lines, touch(2000)]


def reproduction(case, lines):
    newline = "\n"
    return f"""To see it, run this with sh{" (it leaves out the other step)" * case.meanwhile}:

export HOME=$(mktemp -d) GIT_CONFIG_NOSYSTEM=1; unset XDG_CONFIG_HOME XDG_STATE_HOME
mkdir -p ~/projects/repo; cd ~/projects/repo
{set_up_script(case)}
cat > ~/step.sh <<'END'
{newline.join(lines)}
END
compass-runner run --agent shell -p "sh $HOME/step.sh; true"
landed=$(git for-each-ref --format='%(refname)' refs/heads/compass)
git worktree add -qb by-hand ~/by-hand
(cd ~/by-hand; sh ~/step.sh; git add -A && git commit -qm Step)
git diff --raw by-hand $landed
"""


def read_files(folder):
    """Return the content of each file and the target of each link, with its kind, by path."""
    found = {}
    for path in folder.rglob("*"):
        name, mode = str(path.relative_to(folder)), path.lstat().st_mode
        if name.partition("/")[0] == ".git" or stat.S_ISDIR(mode):
            continue
        if stat.S_ISLNK(mode):
            found[name] = ("link", os.readlink(path))
        else:
            found[name] = ("executable" if mode & stat.S_IXUSR else "file", path.read_bytes())
    return found


def read_tree(repo, commit):
    entries = as_user(repo, f"git ls-tree -rz {commit}").split("\0")[:-1]
    return dict(entry.split("\t", 1)[::-1] for entry in entries)


def reporting(lines):
    """Return a script that runs all `lines`, and prints which of them failed."""
    return "\n".join(
        f"{{ {each}; }} > /dev/null || echo {number}" for number, each in enumerate(lines, 1)
    )


def assert_holds_commit(workspace, repo, commit):
    """Assert that each file is as git checks it out, or is one that git would add as the same."""
    fresh = workspace.with_name("fresh")
    as_user(repo, f"git worktree add -q --detach '{fresh}' {commit}")
    # This index has no file times, so git reads every file.
    status = f"""
        export GIT_DIR="$(git rev-parse --absolute-git-dir)" GIT_WORK_TREE='{workspace}'
        cd "$GIT_WORK_TREE"; rm "$GIT_DIR/index"; git read-tree HEAD
        git -c filter.strict.required=false status -z --untracked-files=all
    """
    differing = [entry[3:] for entry in as_user(fresh, status).split("\0")[:-1]]
    found, wanted = read_files(workspace), read_files(fresh)
    assert {path: found.get(path) for path in differing} == {
        path: wanted.get(path) for path in differing
    }, "after the merge, the workspace does not hold the commit"


async def compare(case, lines, repo, folder):
    # The work by hand is done in a copy, so that the step gains nothing from its objects.
    copy, by_hand = shutil.copytree(repo, repo.with_name("copy"), symlinks=True), folder / "by-hand"
    as_user(copy, f"git worktree add -qb by-hand '{by_hand}'")
    first_files = read_files(by_hand)
    failed_lines = as_user(by_hand, reporting(lines), check=False)
    last_files = read_files(by_hand)
    commit = "{ git add -A && git commit -q --allow-empty -m Step; } 2>&1 || echo refused"
    said = as_user(by_hand, commit)
    # Git leaves out an edit outside a sparse checkout. That is the step's own config, so we do not.
    if "sparse-checkout" in "".join(lines) and as_user(by_hand, "git status -s", check=False):
        reject()

    async with open_site(repo, folder / "state", source=repo) as site:
        await site.provision("step")
        workspace = site.workspace("step")
        assert read_files(workspace) == first_files, "the step begins with other files"
        failed = as_step(site, "step", reporting(lines), check=False)
        assert failed.split() == failed_lines.split(), "other lines of the work fail in the step"
        assert read_files(workspace) == last_files, "the work leaves other files in the step"

        if said.endswith("refused"):
            try:
                await site.finish("step")
            except CompassError as error:
                assert error.code.value != "INTERNAL" and not error.code.transient, error
                assert as_user(repo, "git rev-list --branches ^main") == ""
                return
            raise AssertionError(f"the step landed, but by hand git says: {said}")

        wanted = read_tree(by_hand, "HEAD")
        if case.meanwhile:
            await site.provision("other")
            as_step(site, "other", OTHER_STEP)
            await site.finish("other")
            assert as_user(repo, f"git diff --name-only main {BRANCH}") == "unrelated"
            wanted["unrelated"] = read_tree(repo, BRANCH)["unrelated"]
        assert (await site.merge("step"))["outcome"] in ("merged", "no_changes")
        checked = shutil.copytree(workspace, folder / "checked", symlinks=True)
        landed = (await site.land("step"))["commit"]
        assert read_tree(repo, landed) == wanted, "another tree lands"
        assert_holds_commit(checked, repo, landed)


@contextmanager
def new_user():
    """Give a folder that holds the HOME of a user with no git settings."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
            patch.delenv(name)
        patch.setenv("HOME", f"{folder}/home")
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        yield Path(folder)


def check(case):
    with new_user() as folder:
        (repo := folder / "home/projects/repo").mkdir(parents=True)
        normalized = as_user(repo, set_up_script(case), check=False) == "normalized"
        if not normalized:  # The other step might convert files too, and so not be unrelated.
            case = replace(case, meanwhile=False)
        lines = work_lines(case, normalized)
        try:
            trio.run(compare, case, lines, repo, folder)
        except Exception as error:
            error.add_note(reproduction(case, lines))
            raise


# This one does not shrink a failure, since that takes minutes.
@pytest.mark.slow
@pytest.mark.timeout(600 + 3 * EXAMPLES)
@settings(max_examples=EXAMPLES, phases=[Phase.generate, Phase.shrink], report_multiple_bugs=False)
@given(cases())
def test_many_random_steps_are_like_a_worktree(case):
    check(case)


A = write("a.txt", r"one\ntwo\n")
CRLF = write("new.txt", r"new\r\n")
IGNORE = "echo '*.txt' > .gitignore"
ROT13 = "echo '*.txt filter=rot13' > .gitattributes"
# These need several lines to meet, which a short search may miss. Each is files, settings and work.
KNOWN = {
    "same size": ([A], [], ["printf Z 1<> a.txt"]),
    "same size, added": ([A], [], ["printf Y 1<> a.txt", "git add -A", "printf Z 1<> a.txt"]),
    "forced": ([IGNORE], [], [A, "git add -f a.txt"]),
    "forced intent": ([IGNORE], [], [A, "git add -N -f a.txt"]),
    "forced and committed": ([IGNORE], [], [A, "git add -f a.txt", "git commit -qm Mine"]),
    "untracked": ([A], [], [IGNORE, "git rm -q --cached a.txt"]),
    "moved to ignored": ([A], [], ["echo b > .gitignore", "git mv a.txt b"]),
    "assumed unchanged": ([A], [], ["git update-index --assume-unchanged a.txt", "echo > a.txt"]),
    "skipped": ([A], [], ["git update-index --skip-worktree a.txt", "rm a.txt"]),
    "sparse": ([write("d/e", "e")], [], ["git sparse-checkout set --sparse-index b", A]),
    "split": ([IGNORE], [], ["git update-index --split-index", A, "git add -f a.txt"]),
    "conflict": (
        [A],
        [],
        ["echo 1 > a.txt", "git stash", "echo 22 > a.txt", "git commit -qam 2", "git stash pop"],
    ),
    "no modes": ([A], ["git config core.fileMode false"], ["chmod +x a.txt"]),
    "mode in the index": (
        [A],
        ["git config core.fileMode false"],
        ["git update-index --chmod=+x a.txt"],
    ),
    "no links": (["ln -s a b"], ["git config core.symlinks false"], ["printf c > b"]),
    "unknown filter": (
        [write("a.txt", r"one\r\n")],
        ["echo 'a.txt filter=unknown' > .git/info/attributes"],
        ["echo 'a.txt text' > .gitattributes"],
    ),
    "no case": ([IGNORE], ["git config core.ignoreCase true"], ["echo > A.TXT"]),
    "autocrlf": ([A], ["git config --global core.autocrlf true"], [CRLF]),
    "safecrlf": ([], ["git config core.autocrlf input; git config core.safecrlf true"], [CRLF]),
    "own attributes": ([A], ["echo '* eol=crlf' > .git/info/attributes"], [CRLF]),
    "filter": (
        [A, ROT13],
        [define_filter("git config --global", "rot13")],
        [CRLF, "git add -A", "git stash", "git stash pop"],
    ),
    "failing filter": (
        ["echo '*.txt filter=strict' > .gitattributes"],
        [define_filter("git config", "strict")],
        ["echo BAD > a.txt"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("meanwhile", [False, True], ids=["alone", "meanwhile"])
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_step_is_like_a_worktree(name, meanwhile):
    check(Case(*map(tuple, KNOWN[name]), meanwhile=meanwhile))
