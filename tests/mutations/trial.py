"""Runs tests in copies of the project, as it is and mutated."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .catalog import CheckFailed
from .witness import OUTCOMES

_TEST_TIMEOUT = 60
_PYTEST = ("-m", "pytest", "-p", "tests.mutations.witness", "-p", "no:cacheprovider", "-q")


@contextmanager
def copy_of(root):
    with tempfile.TemporaryDirectory(prefix="compass-mutation-") as folder:
        for name in ("compass_runner", "tests"):
            shutil.copytree(root / name, Path(folder, name))
        shutil.copy(root / "pyproject.toml", folder)
        yield Path(folder)


def run_tests(copy, tests, *options):
    """The witness's records. `PYTHONPATH` makes a test's own child processes use the copy too."""
    ran = subprocess.run(
        [sys.executable, *_PYTEST, "--slow", f"--timeout={_TEST_TIMEOUT}", *options, *tests],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if ran.returncode not in (0, 1) or not (copy / OUTCOMES).exists():
        lines = ran.stdout.strip().splitlines() or [""]
        why = next((line for line in lines if line.startswith(("E ", "ERROR"))), lines[-1])
        raise CheckFailed(f"pytest could not run the test: {why}")
    return [json.loads(line) for line in (copy / OUTCOMES).read_text().splitlines()]


def check(mutation, root, unmutated):
    """Why the test failed under the mutation. `unmutated` is what `run_tests` gave without it."""
    source = mutation.mutated_source(root)
    for record in unmutated:
        mine = mutation.test in (record["test"], record["test"].partition("[")[0])
        if mine and record["outcome"] != "passed":
            raise CheckFailed(f"{record['outcome']} with no mutation: {record['why']}")
    with copy_of(root) as copy:
        (copy / mutation.file).write_text(source)
        shutil.rmtree((copy / mutation.file).parent / "__pycache__", ignore_errors=True)
        records = run_tests(copy, [mutation.test], "-x", "--tb=no")
    for record in records:
        if record["outcome"] == "failed":
            return record["why"]
        if record["outcome"] == "broken":
            raise CheckFailed(f"an error, not a failure: {record['why']}")
    raise CheckFailed("the test passes without the guard")
