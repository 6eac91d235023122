"""The core, the rig and the client need no call that is particular to Linux."""

import os
import sys

import pytest
import trio

from .support import ROOT


@pytest.mark.slow
async def test_they_run_with_those_calls_hidden(compass_stack):
    token = (await trio.Path(compass_stack.state_dir, "client.token").read_text()).strip()
    done = await trio.run_process(
        [sys.executable, ROOT / "tests/testing/without_linux.py", compass_stack.url, token],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    # An error that the runner catches is logged, so stderr must be empty too.
    assert (done.stderr.decode(), done.stdout) == ("", b"all ran\n")
