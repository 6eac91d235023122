"""Runs tests in copies of the project, as it is and mutated."""

import gc
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from .catalog import CheckFailed

_OPTIONS = (
    *("-p", "tests.mutations.witness", "-p", "no:cacheprovider", "-q", "--slow", "--timeout=60"),
    # Importing the other installed plugins would take longer than most tests.
    "--disable-plugin-autoload",
    *("-p", "pytest_trio.plugin", "-p", "pytest_timeout", "-p", "_hypothesis_pytestplugin"),
    # The plugins are imported before pytest starts, so it cannot rewrite their assertions.
    "-Wignore::pytest.PytestAssertRewriteWarning",
)
# Importing these takes longer than most tests, so each run is forked from a process that has.
_LIBRARIES = """
    alembic.command alembic.config cattrs hypothesis.stateful markdown_it pytest pytest_timeout
    pytest_trio sqlalchemy.dialects.postgresql sqlalchemy.dialects.sqlite trio.testing
    trio_websocket
"""
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(_LIBRARIES.split())


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@contextmanager
def copy_of(root, copy_file=shutil.copy2):
    with tempfile.TemporaryDirectory(prefix="compass-mutation-") as folder:
        for name in ("compass_runner", "tests"):
            shutil.copytree(root / name, Path(folder, name), copy_function=copy_file)
        shutil.copy(root / "pyproject.toml", folder)
        yield Path(folder)


def _pytest_in(copy, log, arguments):
    """The whole life of a forked process."""
    gc.freeze()
    gc.set_threshold(10_000)
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    os.environ["PYTHONPATH"] = str(copy)  # For a test's own child processes.
    # The unmutated run leaves its bytecode for the copies that are made afterwards.
    sys.dont_write_bytecode = False
    for name in list(sys.modules):
        if name.partition(".")[0] in ("compass_runner", "tests"):
            del sys.modules[name]
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(int(pytest.main(arguments)))


def run_tests(copy, tests, *options):
    """The witness's records."""
    with tempfile.TemporaryDirectory(prefix="compass-mutation-") as folder:
        log, outcomes = Path(folder, "log"), Path(folder, "outcomes")
        log.touch()
        places = f"--outcomes={outcomes}", f"--basetemp={folder}/tmp"
        arguments = [*_OPTIONS, *places, *options, *tests]
        process = _forks.Process(target=_pytest_in, args=(copy, log, arguments))
        process.start()
        process.join()
        if process.exitcode not in (0, 1) or not outcomes.exists():
            lines = log.read_text(errors="replace").strip().splitlines() or [""]
            why = next((line for line in lines if line.startswith(("E ", "ERROR"))), lines[-1])
            raise CheckFailed(f"pytest could not run the test: {why}")
        return [json.loads(line) for line in outcomes.read_text().splitlines()]


def check(mutation, root, unmutated):
    """Why the test failed under the mutation. `unmutated` is what `run_tests` gave without it."""
    source = mutation.mutated_source(root)
    for record in unmutated:
        mine = mutation.test in (record["test"], record["test"].partition("[")[0])
        if mine and record["outcome"] != "passed":
            raise CheckFailed(f"{record['outcome']} with no mutation: {record['why']}")
    with copy_of(root, _link_or_copy) as copy:
        file = copy / mutation.file
        file.unlink()  # Writing through the link would change the original too.
        file.write_text(source)
        for stale in file.parent.glob(f"__pycache__/{file.stem}.*"):
            stale.unlink()
        records = run_tests(copy, [mutation.test], "-x", "--tb=no")
    for record in records:
        if record["outcome"] == "failed":
            return record["why"]
        if record["outcome"] == "broken":
            raise CheckFailed(f"an error, not a failure: {record['why']}")
    raise CheckFailed("the test passes without the guard")
