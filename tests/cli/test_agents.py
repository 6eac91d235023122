"""`run`, `connect` and `doctor` with agents that the operator defines."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from ..agents import acp_support
from ..processes import until
from .repos import states, write_plan

SCRIPT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("script_agent.py"))]
DEFINED = f"""
[agents.script]
acp = {json.dumps(SCRIPT)}
pass_env = ["KEY"]
login_hint = "export KEY"

[agents.absent]
command = ["no-such-program"]
install_hint = "ask for it"
"""
RUN = ("run", "--agent", "script")


@pytest.fixture(autouse=True)
def operator(tmp_path, monkeypatch):
    """An agents file in the usual place, and a PATH with none of the built-in agents."""
    (folder := tmp_path / "config" / "compass-runner").mkdir(parents=True)
    (folder / "agents.toml").write_text(DEFINED)
    (programs := tmp_path / "bin").mkdir()
    for name in ("git", "tr", "mkdir"):
        (programs / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder.parent))
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("KEY", "good-key")


def install(tmp_path, name, script=""):
    (program := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o755)


def checks(printed):
    return {each["check"]: each["status"] for each in json.loads(printed.out)["checks"]}


def test_the_example_file_works(here):
    example = Path(__file__).parents[2] / "examples" / "agents.toml"
    assert here("run", "--agents", example, "--agent", "shout", "-p", "hi $x").out == "HI $X"


def test_a_key_reaches_the_agent_and_not_the_transcript(here):
    assert here(*RUN, "-p", "Tell").out.strip() == "my key is ***"


def test_what_is_missing_is_said_once_before_any_step(here, tmp_path, monkeypatch):
    monkeypatch.delenv("KEY")
    plan = "- One\n- Two\n- Three\n  agent: claude\n- Four\n  run: `: >ran`\n"
    said = here(*RUN, write_plan(tmp_path, plan), code=1).err
    assert (said.count("export KEY"), said.count("npm install")) == (1, 1)
    assert not (tmp_path / "ran").exists()
    assert not list(tmp_path.glob("state/**/probe-*"))


def test_a_stored_secret_may_be_the_login(here, monkeypatch):
    monkeypatch.delenv("KEY")
    with monkeypatch.context() as patch:
        patch.setattr("compass_runner.cli.values.read_stdin", lambda limit: "stored-key")
        here("secret", "set", "KEY")
    assert "my key is ***" in here(*RUN, "-p", "Tell").out


def test_setup_may_install_the_program_and_if_not_the_plan_pauses(here, tmp_path):
    run = ("run", "--agent", "absent", "--json", write_plan(tmp_path, "1. One\n2. Two\n"))
    plan = json.loads(here(*run, "--setup", "true", code=1).out)["plan"]
    assert (plan["state"], "ask for it" in plan["reason"]) == ("paused", True)
    setup = f"/bin/ln -sf /bin/cat '{tmp_path}/bin/no-such-program'"
    assert set(states(here(*run, "--continue", "--setup", setup).out).values()) == {"done"}


@pytest.mark.slow
@pytest.mark.parametrize("key", ["revoked-key", "spent-key"])
def test_a_refused_key_pauses_the_plan_until_it_is_continued(here, tmp_path, monkeypatch, key):
    plan = write_plan(tmp_path, "- One\n- Two\n- Three\n")
    monkeypatch.setenv("KEY", key)
    said = here(*RUN, plan, "--max-parallel", "1", code=1).out
    assert ": paused" in said
    assert "failed" not in said
    monkeypatch.setenv("KEY", "good-key")
    here(*RUN, plan, "--continue")
    assert len(list(tmp_path.glob("made-*"))) == 3


def test_a_refusal_that_stops_several_prompts_is_said_once(here, monkeypatch):
    monkeypatch.setenv("KEY", "spent-key")
    assert here(*RUN, "-p", "One", "-p", "Two", code=1).err.count("quota") == 1


def test_a_denial_is_in_the_summary_with_the_way_to_allow_it(here, tmp_path):
    of_plan = here(*RUN, write_plan(tmp_path, "- Build\n")).out
    of_prompt = here(*RUN, "-p", "Build")
    assert "ran: False" in of_prompt.out
    for summary in (of_plan, of_prompt.err):
        assert "make all" in summary.partition("Denied: ")[2]
        assert "--allow-commands" in summary
    allowed = here(*RUN, "-p", "Build", "--allow-commands")
    assert ("ran: True" in allowed.out, "Denied" in allowed.err) == (True, False)


def test_no_step_begins_past_the_spend_cap(here, tmp_path):
    plan = write_plan(tmp_path, "1. One\n2. Two\n3. Three\n")
    assert "Spent: 1.5" in here(*RUN, plan, "--spend-cap", "1", code=1).out
    assert len(list(tmp_path.glob("made-*"))) == 2


@pytest.mark.slow
def test_a_silent_agent_is_stopped(here):
    assert "silent for 0.2 s" in here(*RUN, "-p", "Hang", "--stall-timeout", "0.2", code=1).err


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        (("--engine", "podman"), "needs --image"),
        (("--network", "none"), "add --engine podman"),
        (("--engine", "podman", "--image", "x", "--memory", "512"), "such as 512m"),
        (("--engine", "podman", "--image", "x", "--memory", "0.1m"), "or 0 for no limit"),
        (("--engine", "podman", "--image", "x", "--cpus", "-1"), "or 0 for no limit"),
        (("--engine", "podman", "--image", "x", "--pids-limit", "7"), "or 0 for no limit"),
        (("--cpus", "0"), "add --engine podman"),
        (("--engine", "podman", "--image=-x"), "dash"),
        (("--agents", "nowhere.toml"), "nowhere.toml: cannot read"),
        (("--allow-commands", "--detach"), "give it to `connect`"),
        (("--agent", "clod"), "agents.toml"),
    ],
)
def test_bad_flags_are_refused_with_the_fix(here, args, fix):
    assert fix in here(*RUN, "-p", "Go", *args, code=2).err


def test_a_missing_podman_is_said_before_any_step(here, tmp_path):
    podman = ("--engine", "podman", "--image", "x")
    assert "install" in here(*RUN, "-p", "Go", *podman, code=1).err.lower()
    assert not (tmp_path / "state").exists()
    found = checks(here("doctor", "--json", *podman, code=1))
    assert (found["engine"], found["agent script"]) == ("failed", "skipped")


@pytest.mark.slow
def test_connect_offers_only_the_built_in_agents_it_finds(processes, tmp_path):
    install(tmp_path, "gemini")
    processes.serve()
    runner = processes.connect()
    until(lambda: "enrolled" in runner.errors)
    refused = processes.run("run", "--detach", "--agent", "claude", "-p", "Go", code=2)
    assert "choose from absent, gemini, script, shell" in refused.stderr


def test_doctor_passes_without_the_agents_nobody_asked_for(here, tmp_path):
    found = checks(here("doctor", "--json"))
    assert {name for name, status in found.items() if status == "ok"} == {
        *("git", "state folder", "sqlite", "engine", "agent shell", "agent script")
    }
    assert found["agent claude"] == "absent"
    assert not (tmp_path / "state").exists()
    assert "npm install" in here("doctor", "--agent", "claude", code=1).out


@pytest.mark.parametrize(
    ("node", "adapter", "status", "said"),
    [
        ("v22.1.0", "0.200.0", "ok", "version 0.200.0"),
        ("v22.1.0", "0.49.0", "warning", "0.49.0, is older than the tested"),
        ("v22.1.0", "", "warning", "gives no version"),
        ("v20.20.2", "0.49.0", "failed", "needs Node 22 or later, and `node` is v20.20.2"),
    ],
)
def test_doctor_checks_the_versions(here, tmp_path, node, adapter, status, said):
    install(tmp_path, "node", f"echo {node}")
    install(tmp_path, "claude-agent-acp", f"VERSION={adapter} {shlex.join(acp_support.SCRIPT)}")
    printed = here("doctor", "--agent", "claude", code=int(status == "failed")).out
    line = printed.splitlines()[-1]
    assert (line.split()[0], said in line, "@latest" in line) == (status, True, status != "ok")


def test_doctor_reports_every_failure(here, tmp_path, monkeypatch):
    monkeypatch.delenv("KEY")
    (tmp_path / "bin" / "git").unlink()
    (file := tmp_path / "file").touch()
    said = here("doctor", "--state-dir", file / "state", code=1)
    assert "failed: git, state folder, agent script" in said.err
    assert all(fix in said.out for fix in ("install 2.30", "--state-dir", "export KEY"))
    assert checks(here("doctor", "--json", "--agents", "none", code=1))["agents file"] == "failed"


def test_a_model_that_the_agent_cannot_take_is_refused_before_any_step(here):
    said = here(*RUN, "--model", "large", "-p", "One", "-p", "Two", code=1).err
    assert said.count("the agent script cannot start") == 1
    assert "cannot run large" in said
    assert json.loads(here("plan", "list", "--json").out) == []
