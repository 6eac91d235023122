"""`verified-done` in git: what lands has been checked, and what does not land is kept."""

import pytest

from compass_runner.plans import landing

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from ..waiting import eventually
from .stack import clone_of, landed, open_stack, until

repo = repos.repo


@pytest.mark.slow
async def test_verified_done_the_check_runs_on_the_merged_result(tmp_path, repo):
    plan = f"""
- First
  run: `{until(tmp_path / "cloned")}; touch first`
- Second
  run: `touch second {tmp_path}/cloned; {until(tmp_path / "go")}`
  check: `test -e first; test -e second; touch leavings`
"""
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, clone_of(repo))
        await stack.event("step.done")
        (tmp_path / "go").touch()
        _, second = await stack.finish()
    assert landed(repo) == ["First", "Second"]
    assert (second.result.checked, second.result.changed) == (True, True)
    assert second.result.commit == sh(repo, f"git rev-parse {BRANCH}")
    assert "leavings" not in files(repo)


async def test_verified_done_the_check_runs_again_if_the_branch_has_moved(tmp_path, repo):
    plan = f"""
- First
  run: `{until(tmp_path / "checks")}; touch first`
- Second
  run: `touch second`
  check: `echo >> {tmp_path}/checks; {until(tmp_path / "go")}; test ! -e first`
"""
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, clone_of(repo))
        await stack.event("step.done")
        (tmp_path / "go").touch()
        _, second = await stack.finish()
    assert landed(repo) == ["First"]
    assert (tmp_path / "checks").read_text() == "\n\n"
    assert second.result.message == "its check failed (exit code 1)"
    assert "second" in files(repo, second.result.kept_branch)


@pytest.mark.slow
async def test_verified_done_a_step_that_changed_nothing_is_still_checked(tmp_path, repo):
    plan = "- Idle\n  run: `true`\n  check: `test -e made`\n- Fine\n  run: `true`\n  check: `true`"
    async with open_stack(tmp_path) as stack:
        idle, fine = await stack.run(plan, clone_of(repo))
    assert (idle.state, idle.result.kept_branch) == ("failed", None)
    assert (fine.state, fine.result.changed, landed(repo)) == ("done", False, [])


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.slow
async def test_a_conflict_fails_or_retries_that_step_alone(tmp_path, repo, retries):
    plan = f"""
- First
  run: `{until(tmp_path / "cloned")}; echo first >> src/a`
- Second
  run: `echo second >> src/a; touch {tmp_path}/cloned; {until(tmp_path / "go")}`
  retries: {retries}
"""
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, clone_of(repo))
        await stack.event("step.done")
        (tmp_path / "go").touch()
        _, second = await stack.finish()
    if retries:
        assert sh(repo, f"git show {BRANCH}:src/a") == "a\nfirst\nsecond"
    else:
        assert second.result.message == "its work conflicts with what has landed, in src/a"
        assert sh(repo, f"git show {second.result.kept_branch}:src/a") == "a\nsecond"
        assert landed(repo) == ["First"]


@pytest.mark.parametrize("how", ["failure", "kill", "cancel"])
@pytest.mark.slow
async def test_unmerged_work_is_kept_on_a_branch(tmp_path, repo, how):
    then = "false" if how == "failure" else "sleep 99"
    async with open_stack(tmp_path) as stack:
        plan = f"- Go\n  id: a\n  run: `touch half {tmp_path}/begun; {then}`"
        await stack.submit(plan, clone_of(repo))
        await eventually((tmp_path / "begun").exists)
        if how == "kill":
            await stack.client.kill_step(stack.id, "a")
        elif how == "cancel":
            await stack.client.cancel_plan(stack.id)
        [step] = await stack.finish()
    assert step.state == ("cancelled" if how == "cancel" else "failed")
    assert "half" in files(repo, step.result.kept_branch)
    assert landed(repo) == []


async def test_a_kill_that_comes_after_the_landing_leaves_the_step_done(tmp_path, repo):
    async with open_stack(tmp_path) as stack:
        reached, _ = stack.hold_reply("land")
        await stack.submit("- Go\n  id: a\n  run: `touch made`", clone_of(repo))
        await reached.wait()
        await stack.client.kill_step(stack.id, "a")
        [step] = await stack.finish()
    assert (step.state, step.result.commit) == ("done", sh(repo, f"git rev-parse {BRANCH}"))
    assert landed(repo) == ["Go"]


@pytest.mark.slow
async def test_never_block_other_steps_land_while_a_check_hangs(tmp_path, repo, monkeypatch):
    monkeypatch.setattr(landing, "GRACE", 0.1)
    checks, hung, go = (tmp_path / name for name in ("checks", "hung", "go"))
    # The first check outlasts the landing of First. So the second runs under the branch's lock.
    plan = f"""
- First
  run: `{until(checks)}; touch first`
- Second
  run: `touch second`
  check:
  ```
  ls -m >> {checks}
  if [ -e first ]; then touch {hung}; {until(go)}; else {until(tmp_path / "moved")}; fi
  ```
- Third
  run: `{until(hung)}; touch third`
"""
    async with open_stack(tmp_path) as stack:
        await stack.submit(plan, clone_of(repo))
        await stack.event("step.done", "first")
        (tmp_path / "moved").touch()
        await stack.event("step.done", "third")
        go.touch()
        await stack.finish()
    assert landed(repo) == ["First", "Third", "Second"]
    assert ["third" in line for line in checks.read_text().splitlines()] == [False, False, True]
