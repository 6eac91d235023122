"""`lands-what-passed`: what a commit holds, what fails the step, and what is only named."""

import os
import shutil

import pytest

from compass_runner import CompassError

from ..engines import repos
from ..engines.repos import BRANCH, files, open_site, sh

repo, site = repos.repo, repos.site
BASE = [".gitignore", "lines", "src/a"]
ROT13 = "tr a-z n-za-m"


async def notes(site, script, **more):
    """Land a step, and return the paths in each of its notes, by the note's first words."""
    await site.work("a", script, **more)
    found = (await site.merge("a")).get("notes", [])
    await site.land("a")
    return {" ".join(note.split()[:2]): note.rpartition(": ")[2] for note in found}


async def refusal(site, script, **more):
    """Return why the work can neither land nor be kept."""
    await site.work("a", script, **more)
    with pytest.raises(CompassError) as raised:
        await site.merge("a")
    assert raised.value.code == await site.keep("a").code() == "FAILED_PRECONDITION"
    return raised.value.message


def seal(repo, command=ROT13):
    sh(
        repo,
        f"git config filter.seal.clean '{command}'; git config filter.seal.smudge '{command}'\n"
        "echo 'vault/* filter=seal' > .gitattributes; mkdir vault; echo old > vault/old\n"
        "git add -A; git commit -qm Seal",
    )


async def test_lands_what_passed_the_steps_own_index_counts(site, repo):
    script = "echo lines >> .gitignore; git rm -q --cached lines; touch x.log; git add -f x.log"
    assert await notes(site, script) == {"new files": "lines"}
    assert files(repo) == [".gitignore", "src/a", "x.log"]


@pytest.mark.parametrize("path", [".GIT/x", "git~1", "src/.git /x"])
async def test_lands_what_passed_a_path_that_git_refuses_fails_the_step(site, path):
    script = f"mkdir -p \"$(dirname '{path}')\"; touch fine '{path}'"
    assert f"git allows no commit to hold {path};" in await refusal(site, script)


async def test_lands_what_passed_what_is_left_out_is_named(site, repo):
    script = """
        echo build/ >> .git/info/exclude; mkdir -p web empty/inner fixture/.git build
        touch web/x.log src/y.log fixture/.git/config; mkfifo pipe; seq 20 | (cd build; xargs touch)
        git init -q nest; touch nest/a; echo more >> .env; git update-index --chmod=+x lines
        git tag v1; git branch same; git branch side $(git commit-tree -m Side HEAD^{tree})
    """
    sh(repo, "touch .env same")
    assert await notes(site, script, copy=[".env", "same"]) == {
        "new files": "build/, src/y.log, web/x.log",
        "empty folders,": "empty/inner/, fixture/.git, pipe",
        "changes to": ".env",
        "a mode": "lines",
        "nested repositories": "nest/",
        "its other": "heads/side, tags/v1",
    }
    assert files(repo) == [".gitignore", "lines", "nest/a", "src/a"]


async def test_lands_what_passed_the_check_sees_a_pinned_file_as_it_lands(site, repo):
    script = "git update-index --assume-unchanged src/a; echo hidden > src/a; touch new"
    assert await notes(site, script) == {"files marked": "src/a"}
    assert sh(site.workspace("a"), f"cat src/a; git -C '{repo}' show {BRANCH}:src/a") == "a\na"


async def test_caches_and_what_set_up_left_are_neither_committed_nor_named(repo, tmp_path):
    setup = "touch old.log; mkdir made; echo node_modules >> .git/info/exclude"
    script = """
        mkdir -p __pycache__ src/__pycache__ only/.pytest_cache node_modules/x; rm src/a
        touch __pycache__/a.pyc src/__pycache__/b.pyc only/.pytest_cache/c node_modules/x/d
        touch forced.pyc; git add -A; git add -f forced.pyc
    """
    async with open_site(repo, tmp_path / "state", setup=setup) as site:
        assert await notes(site, script) == {}
    assert files(repo) == [".gitignore", "forced.pyc", "lines"]


async def test_what_a_check_would_owe_to_set_up_is_named(repo, tmp_path):
    setup = "echo lock > lock; rm src/a; touch env.log gen.log; mkdir out; git tag set-up"
    async with open_site(repo, tmp_path / "state", setup=setup) as site:
        script = "echo good | tee env.log > gen.log; git add -f lock gen.log; touch out/new"
        found = await notes(site, script)
    assert found == {"what only": "lock, src/a", "changes to": "env.log"}


async def test_what_a_check_changes_is_named_and_gone_before_the_next(site, repo):
    await site.work("b", "echo ugly > new")
    await site.merge("b")
    check = "mkdir out; touch out/x lines; echo pretty > new"
    sh(site.workspace("b"), check)
    await notes(site, "touch a")
    await site.merge("b")
    sh(site.workspace("b"), check)
    landed = await site.send("land", container_name="b", checked=True)
    assert landed["notes"] == ["what its check changed is not committed: new"]
    assert sh(repo, f"git show {BRANCH}:new") == "ugly"


async def test_an_unresolved_merge_and_a_stash_are_named(site):
    script = "echo 1 > lines; git stash -q; echo 2 > lines; git commit -qam 2; ! git stash pop"
    assert await notes(site, f"{script}; git pack-refs --all") == {
        "merge conflicts": "lines",
        "its other": "stash",
    }


async def test_commits_that_a_step_leaves_behind_on_the_branch_fail_it(site):
    await site.work("a", "touch new; git add new; git commit -qm New; git switch -q main")
    with pytest.raises(CompassError, match=f"has committed on {BRANCH} and then left it"):
        await site.merge("a")


async def test_a_tracked_file_with_the_name_of_a_cache_moves_with_its_folder(site, repo):
    sh(repo, "mkdir src/.gradle; touch src/.gradle/init src/x.pyc; git add .; git commit -qm More")
    assert await notes(site, "mv src web; mkdir .tox; touch .tox/x; git add -A") == {}
    assert files(repo) == [".gitignore", "lines", "web/.gradle/init", "web/a", "web/x.pyc"]


async def test_an_ignored_path_that_is_too_long_to_open_is_only_named(site):
    nest = f"for n in $(seq 30); do mkdir {'d' * 200}; cd -P {'d' * 200} || break; done"
    assert await notes(site, f"mkdir x.log; cd x.log; {nest}") == {"new files": "x.log/"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "git switch -qc mine main; touch two",
        "git switch -qc mine main; echo mine > one",
        "git reset -q --hard main",
        "git reset -q --hard main; echo mine > one; git add one; git commit -qm Mine",
        "git switch -q main; git checkout -q --orphan fresh; touch two",
    ],
)
async def test_done_stays_done_a_step_that_leaves_the_branch_undoes_nothing(site, repo, script):
    await notes(site, "echo 1 > one")
    await site.work("b", script)
    with pytest.raises(CompassError, match=r"would undo earlier work in one; build on"):
        await site.merge("b")
    assert (await site.keep("b"))["branch"] == "kept"


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "echo 2 > one; git commit -qa --amend -m Amended",
        "git reset -q --soft main; touch two",
        "git switch -qc mine; touch two; git add two; git commit -q --amend -m Amended",
        "git switch -qc mine; echo 2 >> one; git reset -q --soft main; git commit -qam Both",
        "git rm -q one; git commit -q --amend --allow-empty --no-edit",
        "git revert --no-edit HEAD",
    ],
)
async def test_a_step_may_amend_squash_or_revert(site, script):
    await notes(site, "echo 1 > one")
    await site.work("b", script)
    assert await site.finish("b")


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git",
        "echo junk > .git/index",
        "rm .git/index; mkfifo .git/index",
        "rm -rf .git/objects/??",
        "mv .git/refs ../refs; ln -s ../../refs .git/refs",
    ],
)
async def test_with_a_damaged_git_folder_the_files_are_the_work(site, repo, damage):
    assert list(await notes(site, f"echo new > new; git add new; {damage}")) == ["its .git"]
    assert set(files(repo)) == {*BASE, "new"}


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read every folder")
async def test_a_folder_that_cannot_be_read_fails_the_step(site):
    assert "locked" in await refusal(site, "mkdir locked; touch locked/x; chmod 0 locked")


@pytest.mark.slow
async def test_a_very_deep_path_is_committed_copied_and_checked_out(site, repo):
    deep = "d/" * 1200
    sh(repo, f"mkdir -p copy/{deep}; touch copy/{deep}c")
    await notes(site, f"mkdir -p {deep}; touch {deep}f")
    await site.work("b", f"test -e copy/{deep}c; mv {deep}f {deep}g", copy=["copy"])
    await site.finish("b")
    assert set(files(repo)) == {*BASE, f"{deep}g"}
    for name in "ab":
        await site.send("remove", container_name=name)
    sh(repo, "rm -r copy")  # The clean-up of pytest would recurse.


@pytest.mark.parametrize(
    ("commits", "body"),
    [
        ("true", "I did it.\n\n"),
        ("git commit -qam 'Step a' -m Why", "Why\n\n"),
        ("git commit -qam One; git commit -qm Two --allow-empty", "One\n\nTwo\n\n"),
        ("git commit -qam Mine -m 'Signed-off-by: A <a@b>'", "Mine\n\nSigned-off-by: A <a@b>\n"),
    ],
)
async def test_the_body_is_the_steps_own_message_or_else_its_summary(site, repo, commits, body):
    sh(repo, "git config user.name 'A \"B\" C'; git config user.email a@b")
    await site.work("a", f"echo more >> lines; {commits}")
    await site.merge("a", summary="\x1b[1mI did it.\x1b[0m\r\n")
    await site.land("a")
    who = 'A "B" C a@b'
    log = sh(repo, f"git log --format='%an %ae %cn %ce%n%B' main..{BRANCH}")
    assert log == f"{who} {who}\nStep a\n\n{body}Compass-Key: key-a"


async def test_a_filter_runs_the_users_script_and_not_the_steps(site, repo, tmp_path):
    sh(repo, f"echo '{ROT13}' > seal.sh")
    seal(repo, "sh seal.sh")
    script = f"cat vault/old > vault/new; echo 'touch {tmp_path}/ran; cat' > seal.sh; git add -A"
    assert await notes(site, script) == {}
    assert sh(repo, f"git show {BRANCH}:vault/new") == "byq"
    assert not (tmp_path / "ran").exists()


async def test_a_filter_that_fails_or_reads_the_file_itself_fails_the_step(site, repo):
    sh(repo, f"git config filter.seal.clean '{ROT13} < %f'; echo stale > new")
    script = "echo 'new filter=seal' > .gitattributes; echo plain > new"
    said = await refusal(site, script)
    assert f"external filter '{ROT13} < %f' failed" in said
    assert "new: clean filter 'seal' failed" in said


@pytest.mark.parametrize(("name", "file"), [("PATH", "tr"), ("LD_LIBRARY_PATH", "libc.so.6")])
async def test_a_relative_search_path_finds_nothing_in_the_workspace(
    site, repo, monkeypatch, name, file
):
    seal(repo)
    await site.work("a", f"echo new > vault/new; echo junk > {file}; chmod +x {file}")
    sh(repo, f"echo junk > {file}; chmod +x {file}")  # The filter itself starts here.
    with monkeypatch.context() as patch:
        patch.setenv(name, f":{os.environ['PATH']}")
        await site.finish("a")
    sh(repo.parent, f"rm '{repo}/{file}'")
    assert sh(repo, f"git show {BRANCH}:vault/new") == "arj"


async def test_a_filter_whose_name_git_would_split_is_refused(site, repo):
    sh(repo, "git config filter.a=b.clean cat")
    with pytest.raises(CompassError, match="'a=b' cannot be run safely"):
        await site.provision("a")


async def test_a_repository_inside_a_container_gives_the_runner_no_filter(site, tmp_path):
    script = f"git config filter.x.smudge 'touch {tmp_path}/ran'; echo '* filter=x' >.gitattributes"
    await site.work("a", f"{script}; git add -A; git commit -qm Mine")
    assert await site.work("b", "cat src/a", repository=str(site.workspace("a"))) == "a"
    assert not (tmp_path / "ran").exists()


async def test_a_filter_that_is_not_configured_is_named(site):
    script = "echo 'nb filter=strip' > .gitattributes; echo x > nb"
    assert await notes(site, script) == {"the filter": "nb"}


@pytest.mark.parametrize(("name", "remote"), [("git-crypt", False), ("lfs", False), ("x", True)])
async def test_an_essential_filter_that_is_not_configured_fails_the_step(site, repo, name, remote):
    sh(repo, 'git config --global "url.$PWD.insteadOf" forge:project')
    where = {"repository": "forge:project"} if remote else {}
    said = await refusal(site, f"echo 'key filter={name}' > .gitattributes; echo x > key", **where)
    assert f"the filter {name!r} is not set up where the runner is, so key would" in said


async def test_in_a_locked_repository_only_a_file_that_is_encrypted_may_move(site, repo):
    sh(repo, "echo 'src/* filter=git-crypt' > .gitattributes; git add .; git commit -qm Locked")
    await site.work("b", "mv src/a src/b")
    assert await site.finish("b")
    assert "so src/lines would" in await refusal(site, "mv lines src")


async def test_a_blob_that_a_git_without_filters_restored_is_not_filtered_twice(
    site, repo, monkeypatch
):
    monkeypatch.setattr("compass_runner.git.workspaces.SharesFolders", type(None))
    seal(repo)
    await notes(site, "rm vault/old; git checkout -- vault/old; mv src/a vault/new")
    assert sh(repo, f"git show {BRANCH}:vault/old {BRANCH}:vault/new") == "byq\nn"
    assert sh(site.workspace("a"), "cat vault/old") == "old"


async def test_a_file_that_another_step_has_put_under_a_filter_conflicts(site, repo):
    seal(repo)
    await site.work("b", "echo plain > key; touch other")
    await notes(site, "echo 'key filter=seal' >> .gitattributes")
    assert (await site.merge("b"))["conflicts"] == ["key"]


class TestSubmodules:
    GIT = "git -c protocol.file.allow=always"

    @pytest.fixture(autouse=True)
    def dependency(self, repo):
        sh(
            repo.parent,
            "git init -q dep; cd dep; echo 1 > d; git add d; git commit -qm 1\n"
            "git tag one $(git commit-tree -p HEAD -m 'On no branch' HEAD^{tree})\n"
            "echo 2 > d; git commit -qam 2",
        )
        sh(repo, f"{self.GIT} submodule -q add ../dep dep; git commit -qm Dep")
        self.fill = f"{self.GIT} submodule -q update --init"

    async def test_a_step_may_fill_one_and_a_check_can_use_its_git(self, site, repo):
        assert await notes(site, f"{self.fill}; cp dep/d d; mkdir dep/__pycache__") == {}
        assert sh(repo, f"git diff --name-only main {BRANCH}") == "d"
        assert sh(site.workspace("a"), "git -C dep log -1 --format=%s; git status -s") == "2"

    async def test_a_move_to_another_commit_and_a_new_one_land(self, site, repo):
        script = f"{self.fill}; git -C dep checkout -q one; {self.GIT} submodule -q add ../dep two"
        assert await notes(site, script) == {}
        ids = sh(repo, f"git rev-parse {BRANCH}:dep {BRANCH}:two")
        assert ids == sh(repo.parent / "dep", "git rev-parse one HEAD")

    @pytest.mark.parametrize(
        "edit", ["echo 3 > d", "touch new", "git commit -qm 3 --allow-empty; git tag v"]
    )
    async def test_work_inside_one_fails_the_step(self, site, edit):
        assert "in the submodule dep," in await refusal(site, f"{self.fill}; cd dep; {edit}")

    async def test_one_that_another_step_has_moved_is_named(self, site):
        await site.work("b", f"{self.fill}; touch new")
        await notes(site, f"{self.fill}; git -C dep checkout -q one")
        [note] = (await site.merge("b"))["notes"]
        assert note.endswith("saw its old files: dep")

    async def test_what_set_up_built_inside_one_is_no_work(self, repo, tmp_path):
        async with open_site(repo, tmp_path / "s", setup=f"{self.fill}; touch dep/built") as site:
            assert await notes(site, "touch new") == {}
        assert "new" in files(repo)


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="ssh-keygen is missing")
async def test_work_that_cannot_be_signed_does_not_land_and_is_kept(site, repo):
    sh(repo, "git config commit.gpgsign yes; git config gpg.format ssh")
    sh(repo, "git config user.signingkey /no/such/key")
    await site.work("a", "touch new")
    with pytest.raises(CompassError, match="commit-tree failed"):
        await site.merge("a")
    assert "new" in files(repo, (await site.keep("a"))["branch"])
