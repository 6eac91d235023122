"""A repository that is reached over a connection which may drop, through a mirror."""

import pytest
from attrs import evolve

from compass_runner import CompassError
from compass_runner.git import mirror
from compass_runner.git.access import transfer_error
from compass_runner.git.command import GitResult
from compass_runner.plans import retrying

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from ..plans.stack import clone_of, landed, open_stack

repo, site = repos.repo, repos.site
DENIED, OTHER = "PERMISSION_DENIED", "FAILED_PRECONDITION"
# It stands in for ssh, and runs the command here. A file named after a fault makes it happen once.
SSH = """#!/bin/sh
cd "$(dirname "$0")"; for command; do :; done; echo "${command%% *}" >> calls
drop() { echo 'Connection reset by peer' >&2; exit 255; }
[ ! -e down ] || drop
case $command in git-receive-pack*)
  [ ! -e denied ] || { echo 'Permission denied (publickey).' >&2; exit 255; }
  ! rm before 2>/dev/null || drop
esac
exec sh -c "$command"
"""


@pytest.fixture
def url(repo, tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("GIT_SSH", str(tmp_path / "ssh"))
    monkeypatch.setenv("GIT_SSH_VARIANT", "ssh")  # This lets git use version 2 of its protocol.
    monkeypatch.setattr(mirror, "PAUSES", (0, 0))
    monkeypatch.setattr(retrying, "RETRY_DELAY", 0.01)
    return f"forge.invalid:{repo}"


async def test_one_dropped_connection_is_tried_again(site, repo, url, tmp_path):
    await site.work("a", "touch new", repository=url)
    (tmp_path / "before").touch()
    await site.finish("a")
    assert "new" in files(repo)
    assert (tmp_path / "calls").read_text().count("receive") == 2


async def test_a_push_whose_answer_is_lost_makes_one_branch_and_one_commit(
    site, repo, url, tmp_path
):
    hook = repo / ".git/hooks/reference-transaction"  # The ref moves, and the client is not told.
    hook.write_text(f"#!/bin/sh\n[ $1 != committed ] || ! rm {tmp_path}/unanswered || kill $PPID\n")
    hook.chmod(0o755)
    (tmp_path / "unanswered").touch()
    wanted = site.wanted | {"repository": url}
    assert (await site.send("reserve_branch", workspace=wanted))["branch"] == BRANCH
    await site.work("a", "touch new", repository=url)
    (tmp_path / "unanswered").touch()
    assert await site.finish("a") == sh(repo, f"git rev-parse {BRANCH}")
    assert landed(repo) == ["Step a"]


async def test_a_refusal_and_an_address_that_never_answered_are_not_waited_for(site, url, tmp_path):
    (tmp_path / "down").touch()
    assert await site.provision("a", repository=url).code() == "FAILED_PRECONDITION"
    (tmp_path / "down").rename(tmp_path / "denied")
    await site.work("a", "touch new", repository=url)
    with pytest.raises(CompassError, match=r"PERMISSION_DENIED.*Permission denied"):
        await site.finish("a")
    assert (tmp_path / "calls").read_text().count("receive") == 1


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("fatal: could not read Username for 'https://x': terminal prompts disabled", DENIED),
        ("fatal: Authentication failed for 'https://x/'", DENIED),
        ("fatal: unable to access 'https://x/': The requested URL returned error: 403", DENIED),
        ("ERROR: Permission to a/b.git denied to someone.", DENIED),
        ("remote: access denied\n! [remote rejected] (pre-receive hook declined)", OTHER),
        ("fatal: 'x' does not appear to be a git repository", OTHER),
    ],
)
def test_only_a_refusal_of_access_is_permission_denied(said, code):
    error = transfer_error(GitResult(128, "", said), "pushing")
    assert (error.code, "To fix this" in error.message) == (code, code == DENIED)


@pytest.mark.slow
async def test_a_plan_that_may_not_push_pauses_once_and_uses_no_retry(repo, url, tmp_path):
    step = f"- Go\n  retries: 2\n  run: `touch new {tmp_path}/denied; echo >> {tmp_path}/runs`\n"
    async with open_stack(tmp_path) as stack:
        wanted = evolve(clone_of(repo), repository=url)
        steps = await stack.run(step + "- Next\n  run: `true`", wanted, max_parallel=1)
    assert (stack.plan.state, (tmp_path / "runs").read_text()) == ("paused", "\n")
    assert "Permission denied" in stack.plan.reason and "To fix this" in stack.plan.reason
    assert steps[0].result.kept_container and "failed" not in {each.state for each in steps}


@pytest.mark.slow
async def test_an_outage_makes_the_landing_wait_and_repeats_no_check(repo, url, tmp_path):
    plan = f"- Go\n  run: `touch new`\n  check: `echo >> {tmp_path}/checks; touch {tmp_path}/down`"
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, evolve(clone_of(repo), repository=url))
        [waiting] = await stack.event("step.waiting")
        (tmp_path / "down").unlink()
        [step] = await stack.finish()
    assert "Connection reset" in waiting.message
    assert (step.state, (tmp_path / "checks").read_text()) == ("done", "\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf objects/pack/* objects/??",
        "for f in objects/pack/*.pack; do chmod +w $f; truncate -s 100 $f; done",
        "echo junk > config",
        "echo junk > packed-refs",
        "rm HEAD",
        'rm -rf "$PWD"',
    ],
)
async def test_a_damaged_mirror_is_made_again_and_no_work_is_lost(site, repo, url, damage):
    await site.work("a", "touch a", repository=url)
    await site.merge("a")
    [folder] = site.state.glob("git/mirrors/*")
    sh(folder, damage)
    await site.work("b", "touch b", repository=url)
    sh(folder, damage)
    assert (await site.land("a"))["commit"]
    await site.finish("b")
    assert {"a", "b"} < set(files(repo))


async def test_the_command_that_restores_a_deleted_branch_works_in_any_clone(site, repo, url):
    await site.work("a", "touch a", repository=url)
    commit = await site.finish("a")
    sh(repo, f"git branch -qD {BRANCH}; git clone -q --no-local . ../mine")
    with pytest.raises(CompassError, match="WORK_MISSING") as raised:
        await site.provision("b", repository=url, holds=[commit])
    sh(repo.parent / "mine", raised.value.message.split("`")[1])
    await site.work("b", "test -e a", repository=url, holds=[commit])


async def test_a_mirror_follows_tags_and_goes_once_no_clone_needs_it(site, repo, url):
    sh(repo, "git tag old")
    await site.provision("a", repository=url)
    sh(repo, "git tag -d old; git tag new")
    assert await site.work("b", "git tag; git diff main origin/main", repository=url) == "new"
    for name, left in (("a", 1), ("b", 0)):
        await site.send("remove", container_name=name)
        await site.restart()
        assert len(list(site.state.glob("git/mirrors/*"))) == left


@pytest.mark.parametrize("base", ["feature", "origin/feature", "v1"])
async def test_the_runner_resolves_a_base(site, repo, url, base):
    commit = sh(repo, "git commit-tree -p HEAD -m 2 HEAD^{tree}")
    sh(repo, f"git branch feature {commit}; git tag -am One v1 {commit}")
    wanted = site.wanted | {"repository": url, "base": base}
    reserved = await site.send("reserve_branch", workspace=wanted)
    assert reserved == {"branch": BRANCH, "commit": commit, "base": base}
