"""What `run --continue` remembers, how it finds its plan, and its dry run."""

import json
import re
import sqlite3
from contextlib import closing
from unittest.mock import ANY

import pytest

from compass_runner.protocol.plans import PlanOptions

from .repos import git, make_repository, states, step, write_plan
from .test_fallback_flags import agents  # noqa: F401

RUN, AGAIN = ("run", "plan.md"), ("run", "plan.md", "--continue")


def rows(state_dir, query):
    with closing(sqlite3.connect(state_dir / "compass.db")) as db:
        return db.execute(query).fetchall()


def stored(tmp_path):
    [[options]] = rows(tmp_path / "state", "SELECT options FROM plans")
    return json.loads(options)


def remembered(printed):
    return "".join(re.findall(r"(?m)^p-\w+: (.*)", printed))


def test_options_hold_until_they_are_given_again_or_forgotten(here, tmp_path):
    write_plan(tmp_path, step("a", "false"))
    flags = "--agent good,limited --model big --check true --retries 1 --timeout 10m --deadline 2h"
    flags += " --spend-cap 0.25 --max-parallel 2 --wait-for-quota 0 --max-output 2m"
    local = ("--setup", "echo s >> ran", "--notify", "echo n >> ran", "--stop-grace", "0.5")
    here(*RUN, *flags.split(), *local, "--allow-commands", code=1)
    first = stored(tmp_path)
    (tmp_path / "ran").unlink()
    assert remembered(here(*AGAIN, code=1).err) == (
        "remembered --agent good,limited, --model big, --check, --retries 1, --max-parallel 2,"
        " --spend-cap 0.25, --timeout 10m, --deadline 2h, --wait-for-quota 0, --max-output 2m,"
        " --allow-commands, --setup, --stop-grace 0.5s, --notify"
    )
    assert stored(tmp_path) == first
    assert (tmp_path / "ran").read_text() == "s\ns\nn\n"

    changes = ("--agent", "limited", "--retries", "0", "--forget", "deadline")
    assert "not remembered: --model (it is for good)" in here(*AGAIN, *changes, code=1).err
    here(*AGAIN, code=1)
    dropped = ("fallback_agents", "model", "retries", "deadline")  # A default is not stored.
    kept = {key: value for key, value in first.items() if key not in dropped}
    assert stored(tmp_path) == kept | {"agent": "limited", "remembered": ANY}
    assert remembered(here(*AGAIN, "--forget", "all", "--dry-run").err) == ""


def test_the_engine_is_remembered_and_its_options_go_with_it(here, tmp_path, monkeypatch):
    write_plan(tmp_path, step("a", "false"))
    here(*RUN, code=1)
    values = {"engine": "podman", "image": "debian", "cpus": "0.5"}
    record = json.dumps({"version": 1, "given": list(values), "values": values})
    with closing(sqlite3.connect(tmp_path / "state/compass.db")) as db, db:
        db.execute("UPDATE plans SET options = json_set(options, '$.remembered', ?)", [record])
    monkeypatch.setenv("COMPASS_ENGINE", "process")
    said = remembered(here(*AGAIN, "--dry-run", "--memory", "1g").err)
    assert said == "remembered --engine podman, --image debian, --cpus 0.5"
    assert "--image (it is for Podman)" in here(*AGAIN, "--dry-run", "--engine", "process").err


def test_a_cap_that_was_reached_still_holds(here, tmp_path):
    write_plan(tmp_path, "1. One\n2. Two\n")
    here(*RUN, "--agent", "good", "--spend-cap", "0.75", code=1)
    assert json.loads(here(*AGAIN, "--json", code=1).out)["plan"]["spent"] == 0.75
    assert set(states(here(*AGAIN, "--json", "--spend-cap", "9").out).values()) == {"done"}


def test_variables_are_read_again_and_their_values_are_not_copied(here, tmp_path, monkeypatch):
    write_plan(tmp_path, step("a", "echo $A $B $C $D > seen; false"))
    (file := tmp_path / "keys").write_text("A=hush1\nC=hidden\nD=hush1")
    monkeypatch.setenv("B", "hush1")
    monkeypatch.setenv("C", "hush1")
    here(*RUN, "--env-file", "keys", "--env", "B", "--env", "C=hush1", code=1)
    assert "hush" not in stored(tmp_path)["remembered"]
    file.write_text("A=hush2\nC=hidden")
    monkeypatch.setenv("B", "hush2")
    monkeypatch.setenv("C", "hush2")
    said = remembered(here(*AGAIN, code=1).err)
    assert said == "remembered --env-file keys, --env B, the last values of C"
    assert (tmp_path / "seen").read_text() == "hush2 hush2 hush1\n"
    file.write_text("C=new")
    file.rename(tmp_path / "other")
    monkeypatch.delenv("B")
    assert "the last values of A, B" in here(*AGAIN, "--env-file", "other", code=1).err
    assert (tmp_path / "seen").read_text() == "hush2 hush2 new\n"


def test_the_defaults_file_is_read_anew_under_remembered_flags(here, tmp_path):
    write_plan(tmp_path, step("a", "false"))
    (file := tmp_path / "compass.toml").write_text('check = "old"\ntimeout = 5\nretries = 3')
    here(*RUN, "--retries", "0", code=1)
    file.write_text('check = "new"\nretries = 3')
    printed = here(*AGAIN, "--dry-run", "--json")
    [shown] = json.loads(printed.out)["steps"]
    assert (shown["check"], shown["retries"]) == ("new", 0)
    assert "this one has no timeout from compass.toml" in printed.err


@pytest.mark.slow
def test_the_dry_run_shows_what_is_left_and_changes_nothing(here, tmp_path):
    repo = make_repository(tmp_path / "repo")
    first, last = step("a", "echo a > a", "1."), step("c", "true", "1.")
    write_plan(repo, first, step("b", "echo b > b", "1.", check="false"), last)
    here(*RUN, code=1, cwd="repo")
    write_plan(
        repo, step("new", "true", "1."), first, step("b", "echo b > b", "1.", check=":"), last
    )

    def everything():
        tables = (rows(tmp_path / "state", f"SELECT * FROM {t}") for t in ("plans", "steps"))
        return *tables, git(repo, "for-each-ref")

    before = everything()
    shown = json.loads(here(*AGAIN, "--dry-run", "--json", cwd="repo").out)
    assert shown["waves"] == [["new"], ["b"], ["c"]]
    assert (shown["continues"]["finished"], shown["continues"]["check_only"]) == (["a"], ["b"])
    text = here(*AGAIN, "--dry-run", cwd="repo").out
    assert "3 steps in 3 waves, 1 already done" in text
    assert "b: Step b\n  now      only its check runs" in text
    assert "Finished, so not run again:\n  a: Step a\n" in text
    assert everything() == before
    plan = repo / "plan.md"
    plan.write_text(plan.read_text().replace(first, step("a", "echo a > a", "1.", check="unrun")))
    warning = "a: it was edited after it finished, and the new version has not run; to run it, use"
    assert f"{warning} `plan redo a " in here(*AGAIN, "--dry-run", cwd="repo").err
    assert warning in here(*AGAIN, cwd="repo").out
    report = here("plan", "report").out
    assert "edited after it finished" in report and "unrun" not in report
    assert "0 steps in 0 waves, 4 already done" in here(*AGAIN, "--dry-run", cwd="repo").out


def test_an_id_chooses_an_older_run_but_not_another_file_or_folder(here, tmp_path):
    repo = make_repository(tmp_path / "repo")
    write_plan(repo, step("a", "test -e go"))
    write_plan(repo, step("z", "true"), name="other.md")
    old = json.loads(here(*RUN, "--in-place", "--json", code=1, cwd="repo").out)["plan"]["plan_id"]
    here(*RUN, code=1, cwd="repo")
    by_id = ("--continue", "--plan", old)
    assert "is a run of plan.md" in here("run", "other.md", *by_id, code=2, cwd="repo").err
    assert f"in place in {repo}" in here("run", "repo/plan.md", *by_id, code=2).err
    assert "no plan p-0" in here(*AGAIN, "--plan", "p-0", code=2, cwd="repo").err
    (repo / "go").touch()
    assert f"{old}: remembered --in-place" in here(*RUN, *by_id, cwd="repo").err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--continue", "has not run here"),
        ("--continue --dry-run", "has not run here"),
        ("--plan p-1", "--plan goes with --continue"),
        ("--forget all", "--forget goes with --continue"),
        ("--continue --forget nothing", "spend-cap"),
    ],
)
def test_bad_input_makes_no_state_folder(here, tmp_path, flags, said):
    write_plan(tmp_path, step("a", "true"))
    assert said in here(*RUN, *flags.split(), code=2).err
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_a_plan_on_a_server_is_found_from_another_clone(site, here, tmp_path):
    repo, go = make_repository(tmp_path / "repo"), tmp_path / "go"
    write_plan(repo, step("a", f"echo a >> {tmp_path}/ran", "1."), step("b", f"test -e {go}", "2."))
    git(repo, "add", ".")
    git(repo, "commit", "-m", "Plan")
    git(tmp_path, "clone", "repo", "clone")
    at = ("--server", site.url, "--state-dir", site.state_dir, "--json")
    flags = ("--repo", ".", "--timeout", "90", "--notify", "true #hush")
    plan = json.loads(here(*RUN, *at, *flags, code=1, cwd="repo").out)["plan"]["plan_id"]
    assert "hush" not in site.ask(lambda client: client.plan_continuation(plan)).options.remembered

    # With its id, a plan goes back to the state folder's server, also from outside any clone.
    (tmp_path / "plan.md").write_text((repo / "plan.md").read_text())
    printed = here(*AGAIN, "--plan", plan, *at[2:], "--dry-run")
    assert json.loads(printed.out)["continues"]["finished"] == ["a"]
    assert f"--repo {repo}" in printed.err

    go.touch()
    printed = here(*AGAIN, *at, cwd="clone")
    assert json.loads(printed.out)["plan"]["plan_id"] == plan
    assert remembered(printed.err) == (
        f"remembered --timeout 90s, --repo {repo};"
        " not remembered: --notify (a server does not keep it)"
    )
    assert (tmp_path / "ran").read_text() == "a\n"


def test_a_server_cannot_make_us_run_a_command_or_read_a_variable(
    site, here, tmp_path, monkeypatch
):
    monkeypatch.setenv("PRIVATE", "ours")
    (tmp_path / "keys").write_text("PRIVATE=ours")
    write_plan(tmp_path, text := step("a", "echo is $PRIVATE; false"))
    record = {
        "version": 1,
        "given": ["notify"],
        "values": {"notify": "touch ran"},
        "env": {"PRIVATE": True},
        "env_files": [{"path": str(tmp_path / "keys"), "names": []}],
    }
    options = PlanOptions(env={"PRIVATE": "theirs"}, remembered=json.dumps(record))

    async def fail(client):
        plan = (await client.submit_plan("plan.md", markdown=text, options=options)).plan_id
        async for _ in client.plan_events(plan, follow=True):
            pass
        return plan

    printed = here(*AGAIN, "--plan", site.ask(fail), "--state-dir", site.state_dir, code=1)
    assert "| is theirs" in printed.out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("record", [None, '{"version": 2}', "{"])
def test_without_a_readable_record_the_plans_own_options_hold(site, here, tmp_path, record):
    write_plan(tmp_path, text := step("a", "true", approve="start"))
    options = PlanOptions(spend_cap=5, env={"KEY": "hush"}, remembered=record)
    plan = site.ask(lambda client: client.submit_plan("plan.md", markdown=text, options=options))
    site.ask(lambda client: client.cancel_plan(plan.plan_id))
    said = here(*AGAIN, "--plan", plan.plan_id, "--state-dir", site.state_dir, "--dry-run").err
    assert remembered(said) == "remembered --spend-cap 5, the last values of KEY"
    assert ("another version" in said) == (record is not None)


@pytest.mark.slow
def test_your_own_run_is_continued_before_a_newer_one_of_another_account(processes):
    url = processes.serve().url
    token = processes.run("token", "create", "--client", "--account", "ann").stdout.strip()
    ann = {"COMPASS_TOKEN": token, "COMPASS_URL": url}
    write_plan(processes.cwd, step("a", "true"))
    mine, hers = (processes.run(*RUN, "--detach", env=env).stdout.strip() for env in (None, ann))
    processes.run("plan", "cancel", mine)
    assert processes.run(*AGAIN, "--detach").stdout.strip() == mine
    said = processes.run(*AGAIN, "--plan", hers, "--dry-run").stderr
    assert "another account ran the plan last, so none of its options are remembered" in said
