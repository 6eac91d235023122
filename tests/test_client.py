"""The client, and how it finds a server, on real sockets."""

import os
import shutil
from contextlib import asynccontextmanager
from functools import partial
from importlib import resources

import pytest
import trio

import compass_runner
from compass_runner import open_client
from compass_runner.agents.shell import ShellAgent
from compass_runner.client import client_over
from compass_runner.config_folder import read_folder
from compass_runner.engines.process import ProcessEngine
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link import discovery
from compass_runner.link.dial import dial
from compass_runner.link.errors import DialFailed, Replaced
from compass_runner.link.memory import memory_pair
from compass_runner.link.redial import redial
from compass_runner.local import open_local
from compass_runner.runner.options import RunnerOptions
from compass_runner.runner.runner import assemble_runner
from compass_runner.store import presence
from compass_runner.store.store import open_store

from .store.support import empty_database, refused  # noqa: F401


@pytest.fixture
def state(tmp_path, empty_database):  # noqa: F811
    shutil.copy(empty_database, tmp_path)
    return tmp_path


async def output(client, session, turn):
    entries = [each.data async for each in client.transcript(session, follow=True, turn=turn)]
    return "".join(each["text"] for each in entries if each["type"] == "output")


async def serve_until_cancelled(state, port, task_status):
    with trio.CancelScope() as scope:
        async with host_server(ServerOptions(state_dir=state, port=port)) as hosted:
            task_status.started((hosted.url, partial(shut_down, scope, gone := trio.Event())))
            await trio.sleep_forever()
    gone.set()


async def shut_down(scope, gone):
    scope.cancel()
    await gone.wait()


def test_only_the_public_names_are_offered():
    assert not hasattr(compass_runner, "Server")
    assert dir(compass_runner) == sorted(compass_runner.__all__)


def test_the_package_is_marked_as_typed():
    assert resources.files(compass_runner).joinpath("py.typed").is_file()


async def test_a_sessions_whole_life(state):
    async with open_local(state) as local:
        client = local.client
        await client.provision("a")
        session = await client.start("a", env={"WHO": "world"})
        turn = await client.prompt(session, "echo hello $WHO; exit 3")
        assert await output(client, session, turn) == "hello world\n"
        assert (await client.wait(session, turn)).exit_code == 3
        await client.reload(session)
        await client.remove("a")
        assert await output(client, session, await client.prompt(session, "echo $WHO")) == "world\n"
        await client.stop(session)
        entries = [each async for each in client.transcript(session, follow=True)]
        assert [each.seq for each in entries] == list(range(1, len(entries) + 1))
        assert [each.data["type"] for each in entries].count("lifetime_end") == 3
        assert [each.state for each in await client.status()] == ["STOPPED"]
        assert await client.prune(0) == 1
    with refused("UNAVAILABLE", "closed"):
        await client.status()


async def test_services_last_a_local_stack_works_until_its_block_has_ended(state, caplog):
    tasks = trio.lowlevel.current_statistics().tasks_living
    with trio.CancelScope() as outer:
        async with open_local(state) as local:
            await local.client.provision("a")
            session = await local.client.start("a")
            outer.cancel()
            with trio.fail_after(30, shield=True):
                await local.client.stop(session)
                last = [each async for each in local.client.transcript(session, follow=True)][-1]
            await trio.sleep_forever()
    assert last.data["type"] == "lifetime_end"
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert not [each for each in caplog.records if each.levelname == "ERROR"]
    assert not discovery.running_servers(state)
    async with open_store(state / "compass.db") as store:
        [runner], servers = await store.read(presence.survey)
    assert (runner.server_id, servers) == (None, {}), "the server's last write was lost"


async def test_two_local_servers_share_a_state_folder(state):
    async with open_local(state) as one, open_local(state) as two:
        assert (one.runner_id, two.runner_id) == ("run-1", "run-2")
        await two.client.provision("a")
        session = await two.client.start("a")
        assert [each.session_id for each in await one.client.status()] == [session]


async def test_a_turn_runs_once_across_a_server_restart(state, nursery):
    url, stop = await nursery.start(serve_until_cancelled, state, 0)
    secret = discovery.read_token(state / "runner.token")
    parts = ProcessEngine(state / "containers"), {"shell": ShellAgent()}, state / "spool"
    async with (
        assemble_runner(RunnerOptions(), *parts) as runner,
        open_client(state_dir=state) as client,
        trio.open_nursery() as links,
    ):
        links.start_soon(runner.connect, partial(dial, url, "/v1/runner", secret))
        await client.provision("a")
        session = await client.start("a")
        script = f"echo x >> runs; until [ -e '{state}/go' ]; do sleep 0.02; done; cat runs"
        turn = await client.prompt(session, script, request_id="id")
        await stop()
        (state / "go").touch()
        await nursery.start(serve_until_cancelled, state, int(url.rpartition(":")[2]))
        assert await client.prompt(session, script, request_id="id") == turn
        assert await output(client, session, turn) == "x\n"
        assert await output(client, session, await client.prompt(session, "cat runs")) == "x\n"
        links.cancel_scope.cancel()


async def test_a_client_follows_its_server_to_a_new_port(state, nursery):
    _, stop = await nursery.start(serve_until_cancelled, state, 0)
    async with open_client(state_dir=state) as client:
        await client.set_secret("KEY", "value")
        await nursery.start(serve_until_cancelled, state, 0)
        await stop()
        with trio.fail_after(10):
            assert await client.secret_names() == ["KEY"]


async def test_bad_input_is_refused_and_the_link_lives(state):
    async with host_server(ServerOptions(state_dir=state)), open_client(state_dir=state) as client:
        for attempt in (
            partial(client.provision, "../up"),
            partial(client.start, "a", env={"1": "x"}),
            partial(client.prompt, "s", "\ud800"),
            partial(client.prompt, "s", "hi", request_id="x" * 129),
            partial(client.prompt, "s", "hi", request_id=""),
            partial(client.prune, -1),
            partial(client.set_secret, "KEY", " "),
        ):
            with refused("INVALID_ARGUMENT"), trio.fail_after(10):
                await attempt()
        with refused("NOT_FOUND", "no session s"):
            await client.status("s")


async def test_a_wrong_token_is_permission_denied(state):
    async with host_server(ServerOptions(state_dir=state)) as hosted:
        with refused("PERMISSION_DENIED", "token create"):
            async with open_client(hosted.url, "wrong"):
                pass


async def test_a_dead_servers_address_is_ignored(tmp_path):
    (tmp_path / "servers").mkdir()
    (tmp_path / "servers/0-dead.json").write_text('{"version": 1, "url": "ws://dead.invalid"}')
    assert discovery.running_servers(tmp_path) == []
    with refused("UNAVAILABLE", "compass-runner serve"):
        async with open_client(state_dir=tmp_path):
            pass


@pytest.mark.parametrize("token", [None, ""])
def test_the_folders_token_is_only_for_the_folders_servers(tmp_path, token):
    (tmp_path / "client.token").write_text("secret")
    with refused("INVALID_ARGUMENT", "no token for"):
        discovery.complete(tmp_path, "ws://elsewhere.invalid", token, "client.token")


async def test_requests_fail_once_the_server_has_been_gone_for_a_minute(autojump_clock):
    ends = [memory_pair()[0]]

    @asynccontextmanager
    async def only_once():
        if not ends:
            raise DialFailed("gone")
        ends[0].cut()
        yield ends.pop()

    async with client_over(only_once) as client:
        with refused("UNAVAILABLE", "gone for 60 s"):
            await client.status()
    assert trio.current_time() == 60


async def test_redial_backs_off_until_a_link_has_been_stable(autojump_clock):
    lives, pauses, ended = [0] * 10 + [6, None], [], [0]

    @asynccontextmanager
    async def accept():
        pauses.append(trio.current_time() - ended[-1])
        yield None

    async def serve(_):
        if (life := lives.pop(0)) is None:
            raise Replaced("enough")
        await trio.sleep(life)
        ended.append(trio.current_time())

    with pytest.raises(Replaced):
        await redial(accept, serve)
    assert pauses[1] <= 0.1 and 5 <= pauses[10] <= 10 and pauses[11] <= 0.1


def test_a_config_folder_is_read_without_its_git_folder(tmp_path):
    for name in (".git/config", "deep/a"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("deep/a")
    assert read_folder(tmp_path).keys() == {"deep/a", "link"}


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("../outside")])
def test_a_config_folder_holds_only_its_own_plain_files(tmp_path, make):
    (tmp_path / "outside").write_text("private")
    (tmp_path / "config").mkdir()
    make(tmp_path / "config/odd")
    with refused("INVALID_ARGUMENT", "odd is not a plain file"):
        read_folder(tmp_path / "config")
