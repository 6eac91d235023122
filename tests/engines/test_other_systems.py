"""What `engines` and `git` do on a system that lacks Linux's calls."""

import subprocess
import sys

import pytest

from compass_runner import Code, CompassError
from compass_runner.engines.podman import PodmanEngine
from compass_runner.engines.process import ProcessEngine

WITHOUT_LINUX = """
import os, signal, sys, types
from pathlib import Path
import pytest, trio

for name in ("fcntl", "termios", "resource", "pwd", "grp"):
    sys.modules[name] = None
for name in ("O_PATH", "O_DIRECTORY", "O_NOFOLLOW", "pidfd_open", "killpg", "geteuid", "chown"):
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGHUP", "SIGCONT", "pidfd_send_signal"):
    vars(signal).pop(name, None)

from compass_runner import CompassError, Workspace
from compass_runner.engines.podman import PodmanEngine
from compass_runner.engines.process import ProcessEngine
from compass_runner.git.workspaces import Workspaces

for path in ("git/clones/old/record.json", "git/mirrors/one/HEAD", "source/a/b", "work/a/stale"):
    Path(path).parent.mkdir(parents=True)
    Path(path).touch()
workspaces = Workspaces(Path("git"))
workspaces.recover(())
assert [path.name for path in Path("git").rglob("*")] == ["clones"]
container = types.SimpleNamespace(name="web", workspace=Path("work"))
trio.run(workspaces.fill, container, Workspace(copy=("a",)), Path("source").resolve())
assert os.listdir("work/a") == ["b"]
trio.run(workspaces.forget, "web")

with pytest.raises(CompassError, match="the process engine needs Linux"):
    ProcessEngine("containers")
with pytest.raises(CompassError, match="the Podman engine needs Linux"):
    PodmanEngine("containers", "image")
"""


@pytest.mark.slow
def test_workspaces_work_and_engines_refuse_with_linux_calls_hidden(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_LINUX], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("make", [ProcessEngine, lambda root: PodmanEngine(root, "image")])
def test_an_engine_is_refused_on_another_system(make, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CompassError, match="needs Linux") as raised:
        patch.setattr(sys, "platform", "darwin")
        make(tmp_path)
    assert raised.value.code == Code.FAILED_PRECONDITION
