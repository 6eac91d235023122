"""`--allow-host`, from the command line to the report."""

import pytest

from ..engines.hosts import web
from ..podman import podman_image
from .repos import make_repository, step, write_plan

__all__ = ["podman_image", "web"]

PODMAN = ("--engine", "podman", "--image", "x")


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        (("--allow-host", "a.test"), "cannot be enforced on a folder"),
        ((*PODMAN, "--allow-host", "a.test", "--network", "host"), "a way around --allow-host"),
        ((*PODMAN, "--allow-host", "a.test,https://b.test/simple"), "write b.test"),
        ((*PODMAN, "--allow-host", ""), "it is empty"),
    ],
)
def test_what_cannot_be_enforced_is_refused(here, args, fix):
    assert fix in here("run", "--agent", "shell", "-p", "true", *args, code=2).err


def test_a_runner_behind_a_proxy_does_not_start(here, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    line = ("run", "--agent", "shell", "-p", "true", *PODMAN, "--allow-host", "a.test")
    assert "add a.test to NO_PROXY" in here(*line, code=1).err


@pytest.mark.slow
def test_refusals_are_reported_and_a_continued_plan_stays_confined(
    here, podman_image, web, tmp_path
):
    def needs(name):
        return f"connecting to {name}.test (needs --allow-host {name}.test)"

    def run(*args, code):
        return "".join(here("run", "plan.md", *args, cwd="work", code=code))

    work, get = make_repository(tmp_path / "work"), f"wget -q http://{web}/ -O"
    flags = ("--engine", "podman", "--image", podman_image, "--allow-host", web)
    flags += ("--allow-host", "*.a.test")
    command = f"wget http://turn.test || {get} got"
    write_plan(work, step("one", command, check="wget http://check.test"))
    assert needs("setup") in run(*flags, "--setup", "wget -q http://setup.test", code=1)

    said = run(*flags, "--setup", f"wget http://maybe.test || {get} /tmp/got", code=1)
    report = here("plan", "report", cwd="work").out
    assert all(
        needs(name) in text for name in ("maybe", "turn", "check") for text in (said, report)
    )
    assert "--allow-commands" not in said

    assert "a way around" in run("--continue", "--network", "host", code=2)
    write_plan(work, step("one", command, check=f"wget http://last.test || {get}- | cmp - got"))
    said = run("--continue", code=0)
    assert f"--allow-host {web},*.a.test" in said
    assert needs("last") in said
