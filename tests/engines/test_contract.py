"""What every engine must do, seen only through the interface."""

from contextlib import closing

import pytest
import trio

from compass_runner.protocol.bundle import File
from compass_runner.protocol.errors import CompassError

from .support import IDLE, read_all, sh, start


async def test_environment_is_an_allow_list_and_what_was_passed(make_engine, monkeypatch):
    monkeypatch.setenv("COMPASS_TOKEN", "private")
    monkeypatch.setenv("CLOUD_KEY", "private")
    box = await make_engine().create("a")
    output = await sh(box, "env; pwd", {"MINE": "a $b"})
    assert "private" not in output
    expected = {"MINE=a $b", "COMPASS_CONTAINER=a", f"HOME={box.paths.home}"}
    assert expected | {str(box.paths.workspace)} <= set(output.splitlines())
    await box.destroy()


@pytest.mark.parametrize(
    "script",
    [
        "trap '' TERM; echo up; sleep 60",
        "setsid sh -c 'echo up; sleep 60' &",
        "env -i setsid sh -c 'trap \"\" TERM; echo up; sleep 60' &",
        "trap '' TERM; echo up; for i in $(seq 200); do setsid sleep 60 & done",
    ],
)
async def test_ending_reaches_every_descendant(container, script):
    with closing(await start(container, script)) as process:
        with trio.fail_after(20):
            await container.end_processes(0.05)
        assert await read_all(process.stdout) == b""
    assert await sh(container, "echo usable") == "usable\n"


async def test_the_grace_is_for_cleaning_up(container):
    script = f"trap 'echo a; sleep 0.1 && echo b; exit 3' TERM; {IDLE}"
    with closing(await start(container, script)) as process:
        await process.end(30)
        assert (await process.wait(), await read_all(process.stdout)) == (3, b"a\nb\n")


async def test_a_stopped_process_is_woken_for_its_term(container):
    script = "trap 'exit 3' TERM; (until grep -q stopped /proc/$$/status; do :; done; echo up) &"
    with closing(await start(container, f"{script} kill -STOP $$")) as process:
        await process.end(5)
        assert await process.wait() == 3


async def test_ending_spares_other_spawns_and_containers(container, make_engine):
    other = await make_engine().create("other")
    with (
        closing(await start(container, "echo up; read a; echo $a")) as spared,
        closing(await start(container, "echo up; sleep 60")) as ended,
    ):
        await sh(other, "true")
        await other.destroy()
        await ended.end(30)
        await spared.stdin.send_all(b"alive\n")
        assert (await ended.wait(), await spared.wait()) == (-15, 0)
        assert await read_all(spared.stdout) == b"alive\n"


async def test_put_replaces_and_append_adds(container):
    await container.put("f", b"old")
    await container.put("f", b"a")
    await container.append("f", b"b")
    assert await sh(container, f"cd {container.paths.files}; ls -A; cat f") == "f\nab"


async def test_put_tree_replaces_the_whole_tree_or_nothing(container):
    await container.put_tree("t", {"old": File(b"")})
    await container.put_tree("t", {"bin/x": File(b"echo new", executable=True)})
    with pytest.raises(CompassError, match="plain relative path"):
        await container.put_tree("t", {"a": File(b""), "../b": File(b"")})
    script = f"cd {container.paths.files}; ls t/; t/bin/x; ls -A | wc -l"
    assert (await sh(container, script)).split() == ["bin", "new", "2"]


async def test_destroy_kills_a_writer_then_deletes_only_what_is_inside(container, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/keep").touch()
    script = f"""trap '' TERM; ln -s {tmp_path}/outside link; mkdir -p a/b; touch a/b/c
        chmod 0 a/b; chmod 500 a; echo up; for i in $(seq 9999); do mkdir -p $PWD/$i; done"""
    with closing(await start(container, script)) as process:
        await container.destroy()
        assert await process.wait() == -9
    assert list((tmp_path / "root").iterdir()) == []
    assert (tmp_path / "outside/keep").exists()


async def test_recover_keeps_committed_containers_and_deletes_the_rest(make_engine, tmp_path):
    assert await make_engine().recover() == []
    whole, half = await make_engine().create("whole"), await make_engine().create("half")
    await sh(whole, "echo work > f")
    await whole.commit()
    with closing(await start(half, "echo up; sleep 60")) as setup:
        [found] = await make_engine().recover()
        await read_all(setup.stdout)
        await half.end_processes(0)
    assert await sh(found, "cat f") == "work\n"
    assert [path.name for path in (tmp_path / "root").iterdir()] == ["whole"]


async def test_a_bad_name_is_refused(make_engine):
    with pytest.raises(CompassError, match="INVALID_ARGUMENT"):
        await make_engine().create("../up")


async def test_a_cancelled_create_leaves_nothing(make_engine, tmp_path):
    with trio.CancelScope() as scope:
        scope.cancel()
        await make_engine().create("a")
    assert not (tmp_path / "root/a").exists()
