"""Artifacts on the real stack: what later steps get, and what the store keeps."""

import pytest
import trio
from sqlalchemy import func, select

from compass_runner.git.workspaces import Workspaces
from compass_runner.protocol import artifacts as wire
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.limits import ARTIFACT_CHUNK_BYTES
from compass_runner.protocol.plans import PlanOptions
from compass_runner.protocol.workspaces import Workspace
from compass_runner.runner.uplink import Uplink
from compass_runner.store import schema

from ..engines import repos
from ..engines.repos import BRANCH, files, sh
from ..waiting import eventually
from . import test_reattach
from .stack import clone_of, landed, open_stack, until

repo, parts = repos.repo, test_reattach.parts
EMPTY = Workspace()
BIG = f"head -c {3 * ARTIFACT_CHUNK_BYTES} /dev/urandom > big.log"
with_begin = pytest.mark.parametrize("either_runner", ["begin"], indirect=True)


async def nothing_is_stored(store):
    def count(db):
        tables = (schema.artifacts, schema.artifact_chunks)
        return sum(db.scalar(select(func.count()).select_from(each)) for each in tables)

    return await store.read(count) == 0


def hold_second_chunk(monkeypatch):
    transfer, reached, go = Uplink.transfer, trio.Event(), trio.Event()

    async def held(self, call):
        if isinstance(call, wire.PutArtifacts) and call.seq == 1 and not reached.is_set():
            reached.set()
            await go.wait()
        return await transfer(self, call)

    monkeypatch.setattr(Uplink, "transfer", held)
    return reached, go


def assert_done(steps):
    assert {each.state for each in steps} == {"done"}, [each.result for each in steps]


async def test_they_reach_every_dependent_step_and_are_not_its_work(tmp_path, repo):
    plan = """
1. Build
   run: `mkdir out; echo 'echo ran' > out/tool.log; chmod +x out/tool.log; ln -s /etc out/etc.log`
   check: `echo checked > report.log`
   artifacts: out, *.log
2. Between
   run: `touch between`
3. Use
   run: `out/tool.log > used; cat report.log >> used; git add -A; git commit -qm Use`
"""
    async with open_stack(tmp_path) as stack:
        build, *later = steps = await stack.run(
            plan.replace("git commit", "git -c user.name=a -c user.email=a@b commit"),
            clone_of(repo),
        )
        assert_done(steps)
        fetched = await stack.client.fetch_artifacts(stack.id, "build", tmp_path / "got")
        await stack.client.prune(0)
        assert await nothing_is_stored(stack.store)
    assert fetched == ["out/tool.log", "report.log"]
    assert sh(repo, f"git show {BRANCH}:used") == "ran\nchecked"
    assert files(repo) == [".gitignore", "between", "lines", "src/a", "used"]
    assert [each.result.notes for each in later] == [(), ()]
    [note] = build.result.notes
    assert note.endswith("not stored as artifacts: out/etc.log")


async def test_the_later_in_dependency_order_wins_and_others_get_nothing(tmp_path):
    plan = """
## Make
- Late
  after: early
  run: `echo late > a; rm -r shape; echo file > shape`
  artifacts: a, shape
- Early
  run: `mkdir shape; echo early | tee a b shape/in`
  artifacts: a, b, shape
- Beside
  run: `test ! -e a; echo beside > b`
  artifacts: b
## Use
- Use
  run: `cat a b shape`
"""
    async with open_stack(tmp_path) as stack:
        steps = await stack.run(plan, EMPTY)
    assert_done(steps)
    assert steps[-1].result.output == "late\nbeside\nfile\n"


@pytest.mark.slow
async def test_git_decides_about_what_it_tracks(tmp_path, repo):
    plan = """
1. Make
   run: `echo old | tee edited deleted forced.log bare.log changed.log`
   artifacts: edited, deleted, *.log
2. Edit
   run: `echo new | tee edited forced.log; rm deleted; git add -f forced.log`
3. Look
   run: `cat edited forced.log; test ! -e deleted; : > .gitignore; echo new > changed.log`
"""
    async with open_stack(tmp_path) as stack:
        steps = await stack.run(plan, clone_of(repo))
    assert_done(steps)
    assert steps[-1].result.output == "new\nnew\n"
    assert files(repo) == [".gitignore", "changed.log", "edited", "forced.log", "lines", "src/a"]
    assert steps[-1].result.notes == (
        "the artifacts of other steps are not committed: bare.log",
        "artifacts were not restored where git tracks something else: forced.log",
    )


async def test_a_change_that_keeps_the_size_and_time_of_an_artifact_is_work(tmp_path, repo):
    plan = """
1. Make
   run: `true`
   check: `echo old | tee text tool same; touch -t 200001010000 text`
   artifacts: text, tool, same
2. Change
   run: `echo new > text; touch -t 200001010000 text; chmod +x tool`
"""
    async with open_stack(tmp_path) as stack:
        assert_done(await stack.run(plan, clone_of(repo)))
    assert files(repo) == [".gitignore", "lines", "src/a", "text", "tool"]
    assert sh(repo, f"git show {BRANCH}:text") == "new"


async def test_a_path_is_remembered_once_however_many_steps_stored_it(tmp_path, monkeypatch):
    noted = []

    async def note(self, container, unpacked):
        noted.append(unpacked.paths)

    monkeypatch.setattr(Workspaces, "note_restored", note)
    async with open_stack(tmp_path) as stack:
        assert_done(await stack.run("1. run: touch f\n   artifacts: f\n" * 3, EMPTY))
    assert noted == [["f"], ["f"]]


async def test_odd_names_that_are_left_out_fit_in_a_note(tmp_path):
    deep = "/".join(["\N{ROCKET}" * 60] * 12)
    links = "for n in 1 2 3 4 5 6 7 8 9; do ln -s /x $(printf '\\351\\033')$n; done"
    plan = f"- Go\n  run: `mkdir -p d/{deep}; cd d/{deep}; {links}`\n  artifacts: d/{deep}"
    async with open_stack(tmp_path) as stack:
        [step] = steps = await stack.run(plan, EMPTY)
    assert_done(steps)
    assert "not stored as artifacts" in step.result.notes[0]


async def test_a_path_that_matches_nothing_fails_the_step_before_it_lands(tmp_path, repo):
    async with open_stack(tmp_path) as stack:
        plan = "- Go\n  run: `touch work a.log`\n  artifacts: a.log, dist/*.whl"
        [step] = await stack.run(plan, clone_of(repo))
        with pytest.raises(CompassError, match="go has no artifacts: it is failed"):
            await stack.client.fetch_artifacts(stack.id, "go", tmp_path / "got")
    assert step.result.message.startswith("its artifacts 'dist/*.whl' match nothing")
    assert (landed(repo), (tmp_path / "got").exists()) == ([], False)
    assert "work" in files(repo, step.result.kept_branch)


@pytest.mark.parametrize("in_git", [True, False])
async def test_a_secret_is_not_stored_even_if_it_spans_two_chunks(tmp_path, repo, in_git):
    script = f"head -c {ARTIFACT_CHUNK_BYTES - 3} /dev/zero > a.log; echo $KEY >> a.log"
    async with open_stack(tmp_path) as stack:
        await stack.client.set_secret("KEY", "made-up-value")
        plan = f"- Go\n  run: `{script}`\n  artifacts: a.log"
        [step] = await stack.run(plan, clone_of(repo) if in_git else EMPTY)
        await eventually(lambda: nothing_is_stored(stack.store))
    assert step.result.message.startswith("its artifact 'a.log' holds a secret")


async def test_in_place_they_are_stored_and_never_put_back(tmp_path):
    plan = "1. A\n   run: `echo 1 > f`\n   artifacts: f\n2. run: echo 2 > f\n3. run: cat f"
    async with open_stack(tmp_path) as stack:
        steps = await stack.run(plan)
        await stack.client.fetch_artifacts(stack.id, "a", tmp_path / "got")
    assert (steps[-1].result.output, (tmp_path / "got/f").read_text()) == ("2\n", "1\n")


async def test_a_step_that_is_only_ticked_has_none_and_a_notice_says_so(tmp_path):
    plan = "1. [x] A\n   run: `touch f`\n   artifacts: f\n2. [ ] B\n   run: `test ! -e f`"
    async with open_stack(tmp_path) as stack:
        assert_done(await stack.run(plan, EMPTY))
        with pytest.raises(CompassError, match="only ticked"):
            await stack.client.fetch_artifacts(stack.id, "a", tmp_path / "got")
    [notice] = [each for each in stack.events if each.kind == "plan.notice"]
    assert (notice.step, "is only ticked" in notice.message) == ("a", True)


async def test_they_pass_through_a_step_that_was_ticked_before_continuing(tmp_path):
    plan = """
- [ ] run: touch f
  artifacts: f
- [ ] run: touch g
  artifacts: g
1. [{}] run: true
   id: between
2. [ ] run: ls; {}
   after: between
"""
    async with open_stack(tmp_path) as stack:
        for text in plan.format(" ", "false"), plan.format("x", "true"):
            info = await stack.client.submit_plan(
                "p", markdown=text, origin="p", continued="[x]" in text, options=PlanOptions()
            )
            async for _ in stack.client.plan_events(info.plan_id, follow=True):
                pass
            assert (await stack.client.plan_steps(info.plan_id))[-1].result.output == "f\ng\n"


@pytest.mark.parametrize("box", ["[ ]", "[x]"])
async def test_they_follow_their_step_when_the_plan_is_edited_and_continued(tmp_path, box):
    make = "1. {} Make\n   run: `echo >> {}/runs; echo made > f`\n   artifacts: f\n"
    gone = "1. [ ] Gone\n   run: `touch g`\n   artifacts: g\n"
    first = make.format("[ ]", tmp_path) + gone + "1. [ ] run: false"
    second = "1. [ ] run: true\n" + make.format(box, tmp_path) + "1. [ ] run: cat f; test ! -e g"
    async with open_stack(tmp_path) as stack:
        for text in first, second:
            info = await stack.client.submit_plan(
                "p", markdown=text, origin="p", continued=text is second, options=PlanOptions()
            )
            async for _ in stack.client.plan_events(info.plan_id, follow=True):
                pass
        steps = await stack.client.plan_steps(info.plan_id)

        async def one_is_left():
            return (
                len(await stack.store.read(lambda db: db.execute(select(schema.artifacts)).all()))
                == 1
            )

        await eventually(one_is_left)
    assert_done(steps)
    assert (steps[-1].result.output, (tmp_path / "runs").read_text()) == ("made\n", "\n")


async def test_a_kill_ends_an_upload_and_its_part_is_deleted(tmp_path, repo, monkeypatch):
    reached, go = hold_second_chunk(monkeypatch)
    async with open_stack(tmp_path) as stack:
        await stack.submit(f"- Go\n  run: `{BIG}; touch w`\n  artifacts: big.log", clone_of(repo))
        await reached.wait()
        with pytest.raises(CompassError, match="it is running"):
            await stack.client.fetch_artifacts(stack.id, "go", tmp_path / "got")
        await stack.client.kill_step(stack.id, "go")
        go.set()
        [step] = await stack.finish()
        await eventually(lambda: nothing_is_stored(stack.store))
    assert (step.state, landed(repo)) == ("failed", [])


async def test_a_step_that_is_stopped_too_late_has_its_artifacts(tmp_path, repo):
    async with open_stack(tmp_path) as stack:
        reached, _ = stack.hold_reply("land")
        await stack.submit("- Go\n  run: `touch w a.log`\n  artifacts: a.log", clone_of(repo))
        await reached.wait()
        await stack.client.kill_step(stack.id, "go")
        assert_done(await stack.finish())
        assert await stack.client.fetch_artifacts(stack.id, "go", tmp_path / "got") == ["a.log"]


@pytest.mark.slow
async def test_the_artifacts_of_an_attempt_that_fails_later_reach_nobody(tmp_path, repo):
    plan = f"""
- Other
  run: `{until(tmp_path / "go")}; touch other`
- Go
  run: `touch work; test -e other && touch second.log || touch first.log`
  check: `test ! -e other || test -e second.log`
  retries: 1
  artifacts: *.log
"""
    async with open_stack(tmp_path) as stack:
        reached, go = stack.hold_reply("save_artifacts")
        await stack.submit(plan, clone_of(repo))
        await reached.wait()
        (tmp_path / "go").touch()
        await stack.event("step.done")
        go.set()
        assert_done(await stack.finish())
        assert await stack.client.fetch_artifacts(stack.id, "go", tmp_path / "got") == [
            "second.log"
        ]


@with_begin
@pytest.mark.slow
@pytest.mark.parametrize("command", ["merge", "save_artifacts", "land"])
async def test_a_supervisor_that_takes_over_stores_them(parts, tmp_path, repo, command):
    plan = "1. Go\n   run: `touch w; echo made > a.log`\n   artifacts: a.log\n2. run: cat a.log"
    async with parts.booted(), parts.linked():
        reached, go = parts.hold_reply(command)
        async with parts.supervising():
            await parts.submit(plan, clone_of(repo))
            await reached.wait()
        go.set()
        async with parts.supervising():
            first, second = await parts.finish()
    assert (first.attempts, second.result.output) == (1, "made\n")


@with_begin
@pytest.mark.slow
async def test_an_upload_that_loses_its_link_begins_again(parts, tmp_path, monkeypatch):
    reached, _ = hold_second_chunk(monkeypatch)
    plan = f"1. Go\n   run: `{BIG}; cksum big.log`\n   artifacts: big.log\n2. run: cksum big.log"
    async with parts.booted(), parts.supervising():
        async with parts.linked():
            await parts.submit(plan, EMPTY)
            await reached.wait()
        async with parts.linked():
            first, second = await parts.finish()
    assert (first.attempts, first.result.output) == (1, second.result.output)


@with_begin
@pytest.mark.slow
@pytest.mark.parametrize(("again", "state"), [("touch a.log", "done"), ("true", "failed")])
async def test_work_that_has_landed_is_not_done_without_its_artifacts(
    parts, tmp_path, repo, again, state
):
    plan = f"- Go\n  run: `if test -e w; then {again}; else touch w a.log; fi`\n  artifacts: a.log"
    async with parts.booted(), parts.linked():
        reached, go = parts.hold_reply("land")
        async with parts.supervising():
            await parts.submit(plan, clone_of(repo))
            await reached.wait()
        go.set()
        [session] = await parts.client.status()
        await parts.client.remove(session.container_name)
        async with parts.supervising():
            [step] = await parts.finish()
    assert (step.state, step.attempts, landed(repo)) == (state, 2, ["Go"])
    if state == "done":
        assert await parts.client.fetch_artifacts(parts.id, "go", tmp_path / "got") == ["a.log"]


@pytest.mark.slow
async def test_an_outage_of_the_store_delays_a_restore(tmp_path, monkeypatch):
    transfer, outages = Uplink.transfer, [CompassError(Code.UNAVAILABLE, "the database is away")]

    async def flaky(self, call):
        if isinstance(call, wire.FetchArtifacts) and outages:
            raise outages.pop()
        return await transfer(self, call)

    monkeypatch.setattr(Uplink, "transfer", flaky)
    async with open_stack(tmp_path) as stack:
        steps = await stack.run("1. A\n   run: `touch f`\n   artifacts: f\n2. run: cat f", EMPTY)
    assert_done(steps)
    assert (outages, steps[1].attempts) == ([], 1)
