"""`done-stays-done`, and the other things that a user may do to a plan's branch."""

import pytest
from attrs import evolve

from compass_runner import CompassError
from compass_runner.plans import landing, retrying
from compass_runner.protocol.plans import PlanOptions
from compass_runner.runner import runner
from compass_runner.store import plans, steps

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from .stack import Actor, clone_of, landed, open_stack

repo, site = repos.repo, repos.site
ELSEWHERE = f"git worktree add -q ../mine {BRANCH}; cd ../mine; %s; git switch -q --detach"
LOSSES = {
    "deleted": f"git branch -D {BRANCH}",
    "reset": f"git branch -f {BRANCH} main",
    "merged away": f"git merge -q {BRANCH}; git branch -d {BRANCH}",
    "rewritten": ELSEWHERE % "git reset -q --hard main; git commit -qm Other --allow-empty",
}


def three_steps(second="touch b", check="true"):
    return (
        "1. A\n   run: `touch a`\n"
        f"2. B\n   id: b\n   run: `{second}`\n   check: `{check}`\n"
        "3. C\n   run: `test -e a; touch c`\n"
    )


def as_user(repo, script):
    identity = "export GIT_{0}_NAME=U GIT_{0}_EMAIL=u@example.org"
    return f"({identity.format('AUTHOR')}; {identity.format('COMMITTER')}; cd '{repo}'; {script})"


async def run(stack, plan, workspace, continued=False):
    options = PlanOptions(workspace=workspace)
    info = await stack.client.submit_plan(
        "p.md", markdown=plan, options=options, origin="p", continued=continued
    )
    stack.id = info.plan_id
    return [step.state for step in await stack.finish()]


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
async def test_done_stays_done_no_step_starts_without_the_finished_work(tmp_path, repo, loss):
    plan = three_steps(f"echo >> {tmp_path}/runs; test -e {tmp_path}/fixed; touch b")
    async with open_stack(tmp_path) as stack:
        assert await run(stack, plan, clone_of(repo)) == ["done", "failed", "skipped"]
        (tmp_path / "fixed").touch()
        sh(repo, LOSSES[loss])
        assert await run(stack, plan, clone_of(repo), True) == ["done", "ready", "waiting"]
        assert (stack.plan.state, (tmp_path / "runs").read_text()) == ("paused", "\n")
        sh(tmp_path, stack.plan.reason.split("`")[1])
        assert await run(stack, plan, clone_of(repo), True) == ["done"] * 3
    assert {"a", "b", "c"} < set(files(repo))


@pytest.mark.slow
@pytest.mark.parametrize("changes", ["touch b", "true"])
@pytest.mark.parametrize("during", ["turn", "check"])
async def test_done_stays_done_no_step_lands_without_it(tmp_path, repo, during, changes):
    reset = as_user(repo, LOSSES["reset"])
    plan = (
        three_steps(f"{changes}; {reset}", "false")
        if during == "turn"
        else three_steps(changes, reset)
    )
    async with open_stack(tmp_path) as stack:
        assert await run(stack, plan, clone_of(repo)) == ["done", "ready", "waiting"]
    assert (stack.plan.state, landed(repo)) == ("paused", [])
    assert bool(sh(repo, "git branch --list 'compass-kept/*'")) == (changes != "true")


async def test_done_stays_done_for_a_step_whose_landing_was_heard_of_late(
    tmp_path, repo, monkeypatch
):
    monkeypatch.setattr(landing, "GRACE", 0.01)
    gate = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    plan = f"# 1\n- A\n  run: `touch a`\n- B\n  run: `{gate}; touch b`\n# 2\n- C\n  run: `touch c`"
    async with open_stack(tmp_path) as stack:
        reached, go = stack.hold_reply("land")
        await stack.submit(plan, clone_of(repo))
        await reached.wait()
        sh(repo, f"{LOSSES['reset']}; touch ../go")
        await stack.event("step.done", "b")
        go.set()
        await stack.finish()
        holds = await stack.store.read(plans.holds, stack.id)
    assert (stack.plan.state, landed(repo)) == ("paused", ["B"])
    assert len(holds) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "git commit -qm Mine --allow-empty",
        "git commit -qm Reworded --amend",
        'git -C "$OLDPWD" commit -qm Moved --allow-empty; git rebase -q main',
        "echo edited > a; git commit -qa --amend --no-edit",
        'git reset -q --soft main; touch x; git add x; git commit -qm "$(git log -1 @{1})"',
    ],
)
async def test_the_user_may_add_to_the_branch_or_rebase_it(tmp_path, repo, change):
    plan = three_steps(f"touch b; {as_user(repo, ELSEWHERE % change)}")
    async with open_stack(tmp_path) as stack:
        assert await run(stack, plan, clone_of(repo)) == ["done"] * 3
        assert await stack.store.read(plans.holds, stack.id) == (
            sh(repo, f"git rev-parse {BRANCH}"),
        )


@pytest.mark.slow
async def test_work_that_landed_unheard_is_found_however_much_has_landed_since(tmp_path, repo):
    plan = f"""# 1
- A
  run: `touch a`
# 2
- B
  run: `echo >> b; test -e {tmp_path}/fixed`
- C
  run: `touch c`
"""
    async with open_stack(tmp_path) as stack:
        await run(stack, plan, clone_of(repo))
        key = (await stack.store.read(steps.get, stack.id, 1)).key
        # It is as if B had landed, and the answer had been lost.
        b = sh(
            repo, f"git commit-tree -p {BRANCH}~ -m B -m 'Compass-Key: {key}' {BRANCH}~^{{tree}}"
        )
        c = sh(repo, f"git commit-tree -p {b} -p {BRANCH} -m Both {BRANCH}^{{tree}}")
        sh(repo, f"git branch -f {BRANCH} {c}")
        more = plan.replace("# 2", "- D\n  run: `touch d`\n# 2")
        (tmp_path / "fixed").touch()
        await run(stack, more, clone_of(repo), True)
        assert (await stack.client.plan_steps(stack.id))[2].result.commit == b


@pytest.mark.slow
async def test_a_landing_waits_while_the_branch_is_checked_out(tmp_path, repo, monkeypatch):
    monkeypatch.setattr(retrying, "RETRY_DELAY", 0.01)
    look = as_user(repo, f"git switch -q {BRANCH}")
    plan = three_steps(
        f"touch b; echo turn >> {tmp_path}/log; {look}", f"echo check >> {tmp_path}/log"
    )
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, clone_of(repo))
        [waiting] = await stack.event("step.waiting", "b")
        sh(repo, "git switch -q main")
        await stack.finish()
    assert f"{BRANCH} is checked out in {repo}" in waiting.message
    assert landed(repo) == ["A", "B", "C"]
    assert (tmp_path / "log").read_text() == "turn\ncheck\n"


async def test_a_reservation_that_is_repeated_makes_one_branch(site):
    async def reserve(key):
        return (await site.send("reserve_branch", workspace=site.wanted, key=key))["branch"]

    assert [await reserve(key) for key in "ab"] == [BRANCH, f"{BRANCH}-2"]
    await site.restart()
    assert [await reserve(key) for key in "bac"] == [f"{BRANCH}-2", BRANCH, f"{BRANCH}-3"]


async def test_an_agents_closing_message_is_the_body_of_its_commit(tmp_path, repo):
    async def act(say, workspace):
        say("Let me look.")
        actor.recorder.record("tool_call", id="1", title="Write", status="completed")
        (workspace / "new").touch()
        for word in ["I added a file.", *["\nIt is new."] * 100]:
            say(word)

    actor = Actor(act)
    async with open_stack(tmp_path, actor) as stack:
        await stack.run("- Add it", clone_of(repo), agent="actor")
    body = sh(repo, f"git log -1 --format=%b {BRANCH}").partition("\n\nCompass-Key: ")[0]
    assert body == "I added a file." + "\nIt is new." * 100


async def test_a_continued_plan_cannot_move_to_another_base_or_branch(tmp_path, repo):
    first = evolve(clone_of(repo), base="main", exact=True)
    async with open_stack(tmp_path) as stack:
        await run(stack, three_steps("false"), first)
        for other in (evolve(first, base="other"), evolve(first, branch="other")):
            with pytest.raises(CompassError, match="goes on from where it is"):
                await run(stack, three_steps(), other, True)
        assert await run(stack, three_steps(), first, True) == ["done"] * 3


async def test_a_runner_that_would_ignore_the_base_is_not_asked(tmp_path, repo, monkeypatch):
    monkeypatch.setattr(runner, "FEATURES", tuple(set(runner.FEATURES) - {"branches"}))
    async with open_stack(tmp_path) as stack:
        [step] = await stack.run("- A\n  run: `touch a`", evolve(clone_of(repo), base="main"))
    assert "is too old for --base and --branch" in step.result.message
    assert sh(repo, "git branch --list 'compass/*'") == ""
