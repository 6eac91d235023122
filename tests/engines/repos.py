"""A user's repository, and the real runner on the process engine to work on it."""

import os
import subprocess
from contextlib import asynccontextmanager

import pytest

from compass_runner._nursery import open_service_nursery
from compass_runner.engines.process import ProcessEngine
from compass_runner.runner.options import RunnerOptions
from compass_runner.testing.harness import RunnerHarness
from compass_runner.testing.rig import Rig

BRANCH = "compass/plan"
LINES = "".join(f"{number}\n" for number in range(1, 21))


def sh(folder, script):
    env = dict(os.environ)
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "Someone", f"GIT_{role}_EMAIL": "someone@example.org"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def files(repo, commit=BRANCH):
    return sh(repo, f"git ls-tree -rz --name-only {commit}").split("\0")[:-1]


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """With no identity, and no config of whoever runs the tests."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    repo = tmp_path / "my repo"
    (repo / "src").mkdir(parents=True)
    for name, text in {".gitignore": "*.log\n", "lines": LINES, "src/a": "a\n"}.items():
        (repo / name).write_text(text)
    sh(repo, "git init -qb main; git add -A; git commit -qm First")
    return repo


class Site(Rig):
    def __init__(self, harness, nursery, repo):
        super().__init__(harness, nursery)
        self.state = harness.spool.parent
        self.wanted = {"repository": str(repo), "branch": BRANCH}

    def workspace(self, name):
        return self.state / "containers" / name / "workspace"

    def provision(self, name, **more):
        return self.send("provision", container_name=name, workspace=self.wanted | more)

    async def work(self, name, script, **more):
        await self.provision(name, **more)
        return sh(self.workspace(name), script)

    def merge(self, name, **more):
        body = {"key": f"key-{name}", "message": f"Step {name}"} | more
        return self.send("merge", container_name=name, **body)

    def land(self, name):
        return self.send("land", container_name=name)

    def keep(self, name):
        body = {"key": f"key-{name}", "message": "Unfinished", "branch": "kept"}
        return self.send("keep", container_name=name, **body)

    async def finish(self, name):
        while True:
            assert (await self.merge(name))["outcome"] == "merged"
            if commit := (await self.land(name)).get("commit"):
                return commit


@asynccontextmanager
async def open_site(repo, state, **options):
    async with open_service_nursery() as nursery:
        harness = RunnerHarness(nursery, RunnerOptions(**options), state / "spool")
        harness.engine = ProcessEngine(state / "containers")
        await harness.boot()
        site = Site(harness, nursery, repo)
        await site._connect()
        yield site
        await harness.shut_down()


@pytest.fixture
async def site(repo, tmp_path):
    async with open_site(repo, tmp_path / "state", source=repo) as site:
        yield site
