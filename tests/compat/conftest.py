"""The released commit, installed in a virtual environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..processes import Processes, processes

__all__ = ["processes"]

RELEASE = "380c171"
ROOT = Path(__file__).parents[2]
# This is read at import, before the proxy settings that pip may need are hidden from tests.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*argv):
    return subprocess.run(argv, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture(scope="session")
def released_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archived = call("git", "archive", "--prefix=source/", "-o", folder / "source.tar", RELEASE)
    if archived.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"this clone lacks the released commit {RELEASE}; fetch the whole history")
    python = folder / "venv/bin/python"
    for argv in (
        (sys.executable, "-m", "venv", folder / "venv"),
        (python, "-m", "pip", "install", "-q", "--no-compile", f"{folder / 'source.tar'}[testing]"),
    ):
        done = call(*argv)
        assert done.returncode == 0, done.stderr
    return python


@pytest.fixture
def released(released_python, processes):
    """The released program, on the same state folder and working folder as `processes`."""
    # With -I, neither PYTHONPATH nor the current folder can lead it to the code under test.
    released = Processes(processes.folder, (released_python, "-I", "-m", "compass_runner"))
    yield released
    released.close()
