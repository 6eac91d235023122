"""The main job, from a fresh installation outside the checkout. It needs a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .support import meet

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ROOT = Path(__file__).parents[2]
# Taken at import, before the proxy settings that pip may need are hidden from tests.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("COMPASS_", "GIT_", "PYTHONPATH"))
}


def call(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    call("../venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "../dist", ".", cwd=source)
    [built] = source.parent.glob("dist/*.whl")
    return built


def git_url(source):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_main_job_runs_once_installed(tmp_path, package):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "compass_runner", source / "compass_runner")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    call("venv/bin/pip", "install", "--no-compile", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    a, b = tmp_path / "a", tmp_path / "b"
    shown = call(
        *("venv/bin/compass-runner", "run", "--state-dir", "state", "--agent", "shell"),
        *("-p", f"{meet(a, b)}; echo one", "-p", f"{meet(b, a)}; echo two"),
        cwd=tmp_path,
    )
    assert sorted(shown.splitlines()) == ["[1] one", "[2] two"]
    assert list(tmp_path.glob("venv/lib/*/site-packages/compass_runner/py.typed"))
