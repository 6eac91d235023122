"""The manual's examples are real files, and they pass in a project with no set-up."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from compass_runner.testing.gates import OPERATIONS

from .support import ROOT, documented, run_pytest

# Taken at import, before the proxy settings that pip may need are hidden from tests.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("COMPASS_", "PYTEST_", "PYTHONPATH"))
}


def test_the_page_shows_every_example_as_it_is():
    files = (ROOT / "examples/testing").glob("*.py")
    assert documented() == {path.name: path.read_text() for path in files}


def test_the_page_names_every_gate():
    page = (ROOT / "docs/testing.md").read_text()
    assert [each for each in OPERATIONS if f"`{each}`" not in page] == []


def test_the_reference_shows_the_example_of_an_agent_as_it_is():
    assert (ROOT / "examples/own_agent.py").read_text() in (ROOT / "docs/python.md").read_text()


@pytest.mark.slow
def test_the_examples_pass(tmp_path):
    for name, code in documented().items():
        (tmp_path / name).write_text(code)
    output = run_pytest(tmp_path, "pytest_trio.plugin")
    passed = re.search(r"^(\d+) passed in ", output, re.M)
    assert passed and int(passed[1]) > len(documented()), output


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_new_project_installs_ours_and_pastes_the_first_example(tmp_path):
    def call(*argv, cwd=tmp_path):
        done = subprocess.run(argv, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, project = tmp_path / "source", tmp_path / "project"
    shutil.copytree(ROOT / "compass_runner", source / "compass_runner")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--no-compile", "./source[testing]")
    shutil.rmtree(source)

    example = next(iter(documented().values()))
    assert len(example.splitlines()) <= 10
    project.mkdir()
    (project / "test_pasted.py").write_text(example)
    assert "1 passed in" in call("../venv/bin/pytest", "-Werror", cwd=project)
