"""`reopen` hands a step its work back, as uncommitted changes on the branch's tip."""

import json
from functools import partial

import pytest

from compass_runner import CompassError
from compass_runner.git.command import Git
from compass_runner.protocol.errors import Code

from ..engines import repos
from ..engines.repos import BRANCH, LINES, files, open_site, sh
from . import test_remote
from .test_work import seal

repo, site, url = repos.repo, repos.site, test_remote.url
BASE = [".gitignore", "lines", "src/a"]
MARKED = "<<<<<<< the plan's branch\ntheirs\n=======\nmine\n>>>>>>> this step's work"


def reopen(site, name="a", **more):
    return site.send("reopen", container_name=name, **more)


def inside(site, script, name="a"):
    return sh(site.workspace(name), script)


def shown(repo, path):
    return sh(repo, f"git show '{BRANCH}:{path}'")


async def overtaken(site, mine, theirs):
    """Let the step `b` land before the step `a`, and return the first merge of `a`."""
    await site.work("a", mine)
    await site.work("b", theirs)
    await site.finish("b")
    return await site.merge("a")


async def conflict(site):
    merged = await overtaken(site, "echo mine > src/a; touch new", "echo theirs > src/a")
    assert merged["conflicts"] == ["src/a"]


async def test_after_a_check_the_work_is_uncommitted_on_the_tip(site, repo):
    await site.work("a", "echo 0 >> lines; git commit -qam 'Add a line'; rm src/a; touch new")
    await site.merge("a")
    inside(site, "echo formatted > new; touch left by.log")
    await site.work("b", "sed -i 1d lines; touch other")
    tip = await site.finish("b")
    assert await reopen(site) == {}
    assert inside(site, "git rev-parse HEAD") == tip
    assert inside(site, "git status -s --ignored --no-renames").split("\n") == [
        "M  lines",
        "A  new",
        "D  src/a",
        "!! by.log",
    ]
    inside(site, "test ! -s new; echo fixed > new; git commit -qam Repair")
    await site.finish("a")
    assert files(repo) == [".gitignore", "lines", "new", "other"]
    assert (shown(repo, "lines"), shown(repo, "new")) == (LINES[2:] + "0", "fixed")
    message = sh(repo, f"git log -1 --format=%B {BRANCH}")
    assert message == "Step a\n\nAdd a line\n\nRepair\n\nCompass-Key: key-a"


async def test_with_no_merge_since_it_changes_nothing_and_repeats_its_answer(site):
    await site.work("c", "echo edit > src/a")
    assert await reopen(site, "c") == {}
    assert inside(site, "cat src/a", "c") == "edit"
    await conflict(site)
    assert await reopen(site) == {"conflicts": ["src/a"]}
    inside(site, "echo both > src/a")
    await site.restart()
    assert await reopen(site) == {"conflicts": ["src/a"]}
    assert inside(site, "cat src/a") == "both"
    assert await site.land("a").code() == "FAILED_PRECONDITION"


async def test_a_step_that_changed_nothing_can_make_its_changes_afterwards(site, repo):
    assert (await overtaken(site, "true", "touch other"))["outcome"] == "no_changes"
    await reopen(site)
    inside(site, "touch new")
    await site.finish("a")
    assert files(repo) == [".gitignore", "lines", "new", "other", "src/a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "path"),
    [("true", "src/a"), ("git commit -qam Done", "src/a"), ("mv src/a src/b", "src/b")],
)
async def test_lands_what_passed_markers_never_land(site, repo, script, path):
    await conflict(site)
    await reopen(site)
    assert inside(site, "cat src/a; git status -s src") == f"{MARKED}\nUU src/a"
    inside(site, script)
    for _ in range(2):
        assert await site.merge("a") == {"outcome": "conflict", "conflicts": [path]}
    assert await reopen(site) == {"conflicts": [path]}
    inside(site, f"echo both > {path}")
    assert "notes" not in await site.merge("a")
    await site.finish("a")
    assert (shown(repo, path), "new" in files(repo)) == ("both", True)


UNMARKED = {
    "binary": (r"printf 'mine\0' > src/a", r"printf 'theirs\0' > src/a", {"src/a": "mine\0"}),
    "deleted here": ("rm src/a", "echo theirs > src/a", {"src/a": "theirs"}),
    "deleted there": ("echo mine > src/a", "rm src/a", {"src/a": "mine"}),
    "renamed twice": ("mv lines x", "mv lines y", {"x": LINES.strip(), "y": LINES.strip()}),
    "a file here": ("echo mine > x", "mkdir x; touch x/y", {"x~step": "mine"}),
    "a file there": ("mkdir x; touch x/y", "echo theirs > x", {"x~branch": "theirs"}),
    "links": ("ln -s src/a x", "ln -s lines x", {"x": "a"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNMARKED)
@pytest.mark.parametrize("resolve", ["git add", "touch -h"])
async def test_lands_what_passed_a_conflict_with_no_markers_needs_a_decision(
    site, repo, kind, resolve
):
    mine, theirs, left = UNMARKED[kind]
    assert (await overtaken(site, mine, theirs))["outcome"] == "conflict"
    for _ in range(2):
        assert await reopen(site) == {"conflicts": list(left)}
        assert {path: inside(site, f"cat {path}") for path in left} == left
        inside(site, "git status")
        assert await site.merge("a") == {"outcome": "conflict", "conflicts": list(left)}
    await reopen(site)
    inside(site, f"touch done; {resolve} {' '.join(left)}")
    await site.finish("a")
    assert {*left, *(["x/y"] if "file" in kind else [])} < {*files(repo)}


async def test_what_is_not_work_stays_and_is_still_not_work(repo, tmp_path):
    sh(repo, "echo secret > .env")
    setup = "echo 1 | tee lock other made.log; rm src/a; mkdir deps; touch deps/x"
    setup += "; echo deps >> .git/info/exclude"
    async with open_site(repo, tmp_path / "state", source=repo, setup=setup) as site:
        await site.work("a", "touch new forced.log; git add -f forced.log", copy=[".env"])
        for _ in range(2):
            await site.merge("a")
            await reopen(site)
            inside(site, "cat .env lock other made.log deps/x; test ! -e src/a")
        inside(site, "echo 2 > lock; git add -A")
        await site.finish("a")
    assert files(repo) == [".gitignore", "forced.log", "lines", "lock", "new", "src/a"]
    assert shown(repo, "lock") == "2"


async def test_an_edit_to_what_set_up_changed_does_not_undo_another_steps(repo, tmp_path):
    async with open_site(repo, tmp_path / "state", setup="echo set-up >> src/a") as site:
        await overtaken(site, "touch new", "echo theirs > src/a")
        await reopen(site)
        inside(site, "echo mine >> src/a")
        await site.finish("a")
    assert shown(repo, "src/a") == "theirs\nmine"


async def test_a_file_that_the_tip_no_longer_ignores_is_not_work(site, repo):
    await overtaken(site, "touch x.log; echo mine > src/a", "echo theirs | tee src/a .gitignore")
    await reopen(site)
    inside(site, "test -e x.log; echo both > src/a")
    await site.finish("a")
    assert files(repo) == BASE


async def test_a_submodule_that_another_step_has_moved_is_not_moved_back(site, repo, tmp_path):
    sh(tmp_path, "git init -q lib; cd lib; for n in 1 2; do git commit -qm $n --allow-empty; done")
    git = "git -c protocol.file.allow=always submodule -q"
    sh(repo, f"{git} add {tmp_path}/lib; git commit -qm Lib")
    fill = f"{git} update --init"
    await overtaken(site, f"{fill}; touch new", f"{fill}; git -C lib checkout -q HEAD~")
    moved = sh(repo, f"git rev-parse {BRANCH}:lib")
    await reopen(site)
    inside(site, "git add -A")
    await site.finish("a")
    assert sh(repo, f"git rev-parse {BRANCH}:lib") == moved


async def test_line_endings_are_converted_around_markers(site, repo):
    sh(repo, "echo 'src/* text eol=crlf' > .gitattributes; git add -A; git commit -qm Endings")
    await overtaken(site, r"printf 'mine\r\n' > src/a", r"printf 'theirs\r\n' > src/a")
    await reopen(site)
    assert inside(site, "cat src/a") == MARKED.replace("\n", "\r\n")
    assert (await site.merge("a"))["outcome"] == "conflict"
    await reopen(site)
    inside(site, "sed -i '/^[<=>]/d' src/a")
    await site.finish("a")
    assert shown(repo, "src/a") == "theirs\nmine"


async def test_a_filtered_file_in_conflict_is_the_steps_own_and_is_filtered_once(site, repo):
    seal(repo)
    await overtaken(site, "echo mine | tee vault/old vault/new", "echo theirs > vault/old")
    assert await reopen(site) == {"conflicts": ["vault/old"]}
    assert inside(site, "cat vault/old vault/new; echo both > vault/old") == "mine\nmine"
    await site.finish("a")
    assert (shown(repo, "vault/old"), shown(repo, "vault/new")) == ("obgu", "zvar")


async def test_a_file_that_another_step_has_put_under_a_filter_goes_through_it(site, repo):
    seal(repo)
    merged = await overtaken(site, "echo mine > key", "echo 'key filter=seal' >> .gitattributes")
    assert (merged["conflicts"], await reopen(site)) == (["key"], {})
    assert inside(site, "cat key") == "mine"
    await site.finish("a")
    assert shown(repo, "key") == "zvar"


@pytest.mark.slow
@pytest.mark.parametrize("merges", [False, True])
async def test_the_next_keep_makes_a_new_commit(site, repo, merges):
    await site.work("a", "touch one")
    if merges:
        await site.merge("a")
    await site.keep("a")
    await reopen(site, kept="kept")
    inside(site, "touch two")
    assert await site.keep("a") == {"branch": "kept-2"}
    assert {*files(repo, "kept-2")} - {*BASE} == {"one", "two"}
    await site.merge("a")
    await site.send("land", container_name="a", drop_kept=["kept"])
    assert sh(repo, "git branch --list 'kept*'") == ""


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
async def test_kept_work_comes_back_in_a_new_container(repo, tmp_path, url, remote):
    async with open_site(repo, tmp_path / "state", setup="echo 1 | tee lock other") as site:
        site.wanted |= {"repository": url} if remote else {}
        await site.work("old", "echo 2 > lock; git add lock; git commit -qm Lock; touch new")
        await site.keep("old")
        await site.work("b", "touch landed")
        await site.finish("b")
        await site.provision("a")
        assert await reopen(site, kept="kept") == {}
        assert inside(site, "cat lock other; echo edit > new") == "2\n1"
        assert await reopen(site, kept="kept") == {}
        await site.merge("a")
        await site.send("land", container_name="a", drop_kept=["kept"])
    assert {*files(repo)} - {*BASE} == {"landed", "lock", "new"}
    assert (shown(repo, "new"), sh(repo, "git branch --list kept")) == ("edit", "")
    assert sh(repo, f"git log -1 --format=%b {BRANCH}") == "Lock\n\nCompass-Key: key-a"


async def test_commits_that_the_user_added_to_kept_work_come_with_it(site, repo):
    await site.work("old", "touch new")
    await site.keep("old")
    sh(repo, "git switch -q kept; touch mine; git add mine; git commit -qm Mine; git switch -q -")
    await site.provision("a")
    await reopen(site, kept="kept")
    await site.merge("a")
    await site.send("land", container_name="a", drop_kept=["kept"])
    assert {*files(repo)} - {*BASE} == {"mine", "new"}
    assert sh(repo, "git log -1 --format=%s kept") == "Mine"


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("how", ["-m Mine", "--amend --no-edit"])
async def test_work_that_is_changed_on_its_kept_branch_lands_only_with_that_change(
    site, repo, url, remote, how
):
    site.wanted |= {"repository": url} if remote else {}
    await site.work("a", "touch new")
    await site.merge("a")
    await site.keep("a")
    sh(repo, f"git switch -q kept; touch mine; git add mine; git commit -q {how}; git switch -")
    assert await site.send("land", container_name="a", drop_kept=["kept"]) == {"edited": True}
    assert await site.keep("a") == {"branch": "kept"}
    await reopen(site)
    await site.finish("a")
    assert {*files(repo)} - {*BASE} == {"mine", "new"}


async def test_lands_what_passed_kept_conflicts_are_still_conflicts(site):
    script = r"echo WHO > src/a; printf 'WHO\0' > é"
    await overtaken(site, script.replace("WHO", "mine"), script.replace("WHO", "theirs"))
    await reopen(site)
    await site.keep("a")
    await site.provision("c")
    assert await reopen(site, "c", kept="kept") == {"conflicts": ["src/a", "é"]}
    assert (await site.merge("c"))["conflicts"] == ["src/a", "é"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "left"),
    [("echo both > src/a", []), ("echo more >> src/a", ["src/a"]), ("mv src/a b", ["b"])],
)
async def test_the_user_can_resolve_a_conflict_on_the_kept_branch(site, repo, script, left):
    await conflict(site)
    await reopen(site)
    await site.keep("a")
    sh(repo, f"git switch -q kept; {script}; git add -A; git commit -qm Mine; git switch -q -")
    await site.provision("c")
    assert (await reopen(site, "c", kept="kept")).get("conflicts", []) == left
    assert (await site.merge("c")).get("conflicts", []) == left


async def test_a_secret_that_a_repair_adds_reaches_no_branch(site, repo):
    site.set_secrets({"KEY": "hush-hush-hush"})
    await conflict(site)
    await site.send("start", container_name="a", session_id="s")
    await site.send("stop", session_id="s")
    await reopen(site)
    inside(site, "echo hush-hush-hush > src/a")
    for refused in (site.merge, site.keep):
        with pytest.raises(CompassError, match="src/a"):
            await refused("a")


async def test_kept_work_that_is_gone_is_missing_and_none_overwrites_edits(site, repo):
    await site.provision("a")
    assert await reopen(site, kept="kept") == {"missing": True}
    await site.work("old", "touch new")
    await site.keep("old")
    assert await reopen(site, kept="kept") == {"missing": True}
    await site.work("c", "touch edit")
    assert await reopen(site, "c", kept="kept").code() == "FAILED_PRECONDITION"
    assert inside(site, "git status -s", "c") == "?? edit"


async def test_done_stays_done_nothing_is_reopened_on_a_branch_that_lacks_work(site, repo):
    await conflict(site)
    tip = sh(repo, f"git rev-parse {BRANCH}; git branch -f {BRANCH} main")
    assert await reopen(site, holds=[tip]).code() == "WORK_MISSING"
    assert inside(site, "cat src/a") == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("kept", [False, True])
async def test_it_can_be_cut_short_after_any_git_process(repo, tmp_path, monkeypatch, kept):
    run, left = Git.run, [None]

    async def run_and_count(*args, **kwargs):
        result = await run(*args, **kwargs)
        if left[0] is not None and (left.append(left.pop() - 1) or left[0] == 0):
            raise CompassError(Code.ABORTED, "cut short")
        return result

    monkeypatch.setattr(Git, "run", run_and_count)
    async with open_site(repo, tmp_path / "state", setup="touch lock") as site:
        await conflict(site)
        name, again = "a", partial(reopen, site)
        if kept:
            await site.keep("a")
            await site.provision(name := "c")
            again = partial(reopen, site, name, kept="kept")
        # Once the first half is saved, a try has less to do. So the count begins again there.
        record = site.state / "git/clones" / name / "record.json"
        limit, halves, code = 0, set(), "ABORTED"
        while code == "ABORTED":
            half = json.loads(record.read_text())["is_reopening"]
            limit = limit + 1 if half in halves else 1
            halves.add(half)
            left[0] = limit
            code = await again().code()
        left[0] = None
        assert (halves, await again()) == ({False, True}, {"conflicts": ["src/a"]})
        assert inside(site, "cat lock new src/a; echo both > src/a", name) == MARKED
        await site.finish(name)
    assert files(repo) == [".gitignore", "lines", "new", "src/a"]


async def test_a_record_of_the_last_format_can_be_reopened(site):
    await conflict(site)
    path = site.state / "git/clones/a/record.json"
    new = "not_work kept_before reopened is_reopening kept_is_missing earlier_messages conflicts"
    record = json.loads(path.read_text())
    old = {key: record[key] for key in record.keys() - {*new.split(), "unmarked", "unresolved"}}
    path.write_text(json.dumps(old | {"version": 2}))
    assert await reopen(site) == {"conflicts": ["src/a"]}


@pytest.mark.parametrize("script", ["mv lines moved", "touch '7 files'"])
async def test_a_merge_says_how_much_its_commit_changes(site, script):
    await site.work("a", rf"{script}; printf 'b\nc\n' > src/a; printf '\0' > binary")
    diffstat = {"files": 3, "insertions": 2, "deletions": 1}
    assert await site.merge("a") == {"outcome": "merged", "diffstat": diffstat}
    commit = (await site.land("a"))["commit"]
    assert await site.merge("a") == {"outcome": "landed", "commit": commit, "diffstat": diffstat}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "stays", "is_noted"),
    [
        ("true", False, False),
        ("git branch -D kept", False, False),
        ("git branch -f kept main", True, False),
        ("git worktree add -q ../looking kept", True, True),
    ],
)
async def test_a_landing_drops_only_its_own_kept_work(site, repo, script, stays, is_noted):
    await site.work("a", "touch new")
    await site.merge("a")
    await site.keep("a")
    sh(repo, script)
    landed = await site.send("land", container_name="a", drop_kept=["kept"])
    assert landed["commit"] == sh(repo, f"git rev-parse {BRANCH}")
    assert (bool(sh(repo, "git branch --list kept")), "notes" in landed) == (stays, is_noted)
