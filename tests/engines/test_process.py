"""What is particular to the process engine: tags, /proc and the folder's record."""

import os
import sys
from contextlib import closing
from pathlib import Path

import attrs
import pytest
import trio

from compass_runner.engines import tags
from compass_runner.engines.process import ProcessEngine
from compass_runner.protocol.errors import CompassError

from .support import read_all, sh, start

RUNNER = """
import ctypes, os, pathlib, resource, sys, trio
from compass_runner.engines.process import ProcessEngine
{before}
async def main():
    box = await ProcessEngine(pathlib.Path(sys.argv[1])).create("box")
    await box.commit()
    process = await box.spawn(["sh", "-c", "setsid sleep 60 & echo $!"], dict())
    pid = int(await process.stdout.receive_some(99))
    await process.wait()
    print(pid, flush=True)
    {after}
trio.run(main)
"""


@pytest.fixture
def make_engine(tmp_path):
    return lambda: ProcessEngine(tmp_path / "root")


async def run_runner(tmp_path, before, after):
    argv = [sys.executable, "-c", RUNNER.format(before=before, after=after), tmp_path / "root"]
    done = await trio.run_process(argv, capture_stdout=True, check=False)
    return done.returncode, int(done.stdout)


def alive(pid):
    entry = tags._entry(pid)
    return entry is not None and not entry.dead


@pytest.mark.parametrize("before", ["", "resource.setrlimit(10, (99, 99))"], ids=["free", "capped"])
async def test_recover_ends_a_killed_runners_orphans_only(make_engine, tmp_path, before):
    code, orphan = await run_runner(tmp_path, before, "os.kill(os.getpid(), 9)")
    assert code == -9 and alive(orphan)
    unrelated = await trio.lowlevel.open_process(
        ["sleep", "60"], cwd=tmp_path / "root/box/workspace"
    )
    try:
        assert [box.name for box in await make_engine().recover()] == ["box"]
        assert not alive(orphan) and alive(unrelated.pid)
    finally:
        unrelated.kill()
        await unrelated.wait()


async def test_a_reused_pid_gets_no_signal():
    unrelated = await trio.lowlevel.open_process(["sleep", "60"])
    tags._signal([attrs.evolve(tags._entry(unrelated.pid), started=0)], 9)
    unrelated.terminate()
    assert await unrelated.wait() == -15


async def test_adopted_orphans_are_reaped(tmp_path):
    become_subreaper = "ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
    after = "await box.end_processes(30); assert not os.path.exists(f'/proc/{pid}')"
    code, _ = await run_runner(tmp_path, become_subreaper, after)
    assert code == 0


async def test_a_process_that_resets_its_limits_is_still_ended(container):
    code = "import resource as r, os; r.setrlimit(10, (9, 9)); os.system('echo up; sleep 60')"
    with closing(await start(container, f'exec {sys.executable} -c "{code}"')) as process:
        await container.end_processes(30)
        assert await read_all(process.stdout) == b""


async def test_children_are_off_the_runners_terminal(container):
    assert int(await sh(container, "cut -d' ' -f6 /proc/$$/stat")) != os.getsid(0)


async def test_nothing_runs_untagged(container, monkeypatch):
    def refuse(pid, tag):
        raise PermissionError

    monkeypatch.setattr(tags, "attach", refuse)
    with pytest.raises(PermissionError):
        await container.spawn(["touch", "ran"], {})
    assert os.listdir(container.paths.workspace) == []


async def test_a_deleted_workspace_is_named(container):
    await sh(container, "rmdir $PWD")
    with pytest.raises(CompassError, match="workspace is gone"):
        await container.spawn(["true"], {})


async def test_a_very_deep_tree_is_deleted(container):
    code = "import os\nfor _ in range(2500): os.mkdir('deep'); os.chdir('deep')"
    await sh(container, f'{sys.executable} -c "{code}"')
    await container.destroy()
    assert not os.access(container.paths.workspace.parent, os.F_OK)


async def test_locked_folders_are_deleted_without_privileges(tmp_path):
    code = """
import ctypes, os, pathlib
from compass_runner.engines.deletion import delete
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
os.makedirs("a/b/c"); os.chmod("a/b", 0); os.chmod("a", 0o500)
assert not os.access("a", os.W_OK, effective_ids=True)
delete(pathlib.Path("a"))
"""
    await trio.run_process([sys.executable, "-c", code], cwd=tmp_path)
    assert os.listdir(tmp_path) == []


async def committed(engine, name):
    box = await engine.create(name)
    await box.commit()
    return Path(box.paths.workspace.parent)


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "ta', b"[]", None])
async def test_a_damaged_record_keeps_the_workspace(make_engine, caplog, content):
    folder = await committed(make_engine(), "a")
    await committed(make_engine(), "b")
    (folder / "workspace/work").touch()
    (folder / "container.json").unlink()
    if content is not None:
        (folder / "container.json").write_bytes(content)
    assert [box.name for box in await make_engine().recover()] == ["a", "b"]
    assert (folder / "workspace/work").exists()
    assert "damaged" in caplog.text


async def test_a_newer_record_is_refused_untouched(make_engine, caplog):
    folder = await committed(make_engine(), "a")
    (folder / "container.json").write_text('{"version": 2}')
    assert await make_engine().recover() == []
    assert "upgrade" in caplog.text
    with pytest.raises(CompassError, match="FAILED_PRECONDITION"):
        await make_engine().create("a")
    assert (folder / "container.json").read_text() == '{"version": 2}'


async def test_the_root_may_be_a_relative_string_that_does_not_exist_yet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = ProcessEngine("new/containers")
    monkeypatch.chdir("/")
    assert await engine.recover() == []
    container = await engine.create("web")
    assert container.workspace == tmp_path / "new/containers/web/workspace"
    await container.destroy()
